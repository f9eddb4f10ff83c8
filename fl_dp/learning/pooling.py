"""Max pooling that is several times faster on a CPU, and gives the same bits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.learning.forwards import Forward, Forwards, is_compiled
from fl_dp.learning.network import Network

# Fewer do not fill a vector register.
_LEAST_CHANNELS = 8


def quick_pooling(network: Network) -> AbstractContextManager[None]:
    if network.device.type != "cpu" or network.by_example or is_compiled(network.module):
        return nullcontext()
    if not Forwards(network.module, _replacement):
        return nullcontext()
    return network.patched(lambda model: Forwards(model, _replacement).in_use())


def _replacement(layer: Any) -> Forward | None:
    return _pooled if type(layer) is nn.MaxPool2d and not layer.return_indices else None


def _pooled(layer: nn.MaxPool2d, images: Tensor) -> Tensor:
    """torch vectorises the search only where channels come last, so that alone is done there."""
    is_plain = type(images) is Tensor and not torch._C._are_functorch_transforms_active()
    suits = is_plain and images.dim() == 4 and images.shape[1] >= _LEAST_CHANNELS
    # A single pixel is in both orders at once, and gets other strides from torch.
    suits = suits and images.is_contiguous() and images.shape[2:] != (1, 1)
    if not (suits and images.dtype in (torch.float32, torch.float64)):
        return nn.MaxPool2d.forward(layer, images)
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    return _MaxPool.apply(images, window)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, window: tuple[Any, ...]) -> Tensor:
        reordered = images.contiguous(memory_format=torch.channels_last)
        largest, places = torch.ops.aten.max_pool2d_with_indices(reordered, *window)
        context.save_for_backward(images, places.contiguous())
        context.window = window
        return largest.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        images, places = context.saved_tensors
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(gradients[0], images, *context.window, places), None
