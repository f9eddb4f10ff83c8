"""Models that are a plain chain of known layers, which have faster ways to be trained."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fl_dp.data.examples import Examples
from fl_dp.learning.network import Network
from fl_dp.tasks.supervised import Supervised

# None of these has weights or mixes examples.
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


def chain_of(network: Network, examples: Examples) -> list[nn.Module] | None:
    """The layers in order, or None unless each is known to treat `examples` row by row.

    All weights train, none is tied, and the loss is the default one.
    """
    # Walking the model at each step would cost a tenth of a small one.
    form = (examples.inputs.dim(), examples.targets.shape[1:], examples.targets.dtype)
    if form not in network.chains:
        network.chains[form] = _walked(network, examples)
    return network.chains[form]


def _walked(network: Network, examples: Examples) -> list[nn.Module] | None:
    if network.copies_model or network.mixed or not isinstance(network.task, Supervised):
        return None
    layers = list(_leaves(network.module))
    # In the order in which the fast paths give them, which pruning can leave reversed.
    named = (layer._parameters.get(name) for layer in layers for name in ("weight", "bias"))
    weights = [id(weight) for weight in named if weight is not None]
    if weights != [id(weight) for weight in network.trainable]:
        return None
    if len(weights) != len(network.whole_layout.names):
        return None
    dimensions = examples.inputs.dim()
    for layer in layers:
        if type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            dimensions = 2
        elif not _is_known(layer, dimensions):
            return None
    last = next(layer for layer in reversed(layers) if isinstance(layer, nn.Linear | nn.Conv2d))
    width = len(last.weight)
    return (
        layers
        if dimensions == 2 and network.task.is_cross_entropy(examples.targets, width)
        else None
    )


def patches(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """What the kernel sees, as (image, position, value), with values in channels-last order."""
    (height, width), (down, across) = layer.kernel_size, layer.stride
    above, beside = map(int, layer.padding)
    pixels = images.permute(0, 2, 3, 1)
    if above or beside:
        pixels = pad(pixels, (0, 0, beside, beside, above, above))
    channels = pixels.shape[3]
    rows = pixels.contiguous().flatten(2)
    windows = rows.unfold(1, height, down).unfold(2, width * channels, across * channels)
    return windows.reshape(len(images), -1, height * width * channels)


def as_matrix(layer: nn.Conv2d) -> Tensor:
    """The weight as (output channel, patch value)."""
    return layer.weight.permute(0, 2, 3, 1).flatten(1)


def as_images(layer: nn.Conv2d, outputs: Tensor, input_shape: torch.Size) -> Tensor:
    """Outputs by (image, position, channel), viewed as the channels-last images that they are."""
    height = (input_shape[2] + 2 * int(layer.padding[0]) - layer.kernel_size[0]) // layer.stride[
        0
    ] + 1
    return outputs.view(input_shape[0], height, -1, layer.out_channels).permute(0, 3, 1, 2)


def as_kernels(layer: nn.Conv2d, matrices: Tensor) -> Tensor:
    """A stack of (output channel, patch value) matrices, viewed in the shape of the weight."""
    return matrices.unflatten(2, (*layer.kernel_size, layer.in_channels)).permute(0, 1, 4, 2, 3)


def through(layers: Iterable[nn.Module], activations: Tensor) -> Tensor:
    for layer in layers:
        activations = _Tanh.apply(activations) if type(layer) is nn.Tanh else layer(activations)
    return activations


class _Tanh(torch.autograd.Function):
    """2σ(2x) − 1, which on a CPU takes a third of the time of torch's own tanh."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        outputs = (inputs * 2).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(*slopes, *context.saved_tensors)


def channels_last(activations: Tensor) -> Tensor:
    """Pooling is several times faster in this layout."""
    if activations.dim() != 4:
        return activations
    return activations.contiguous(memory_format=torch.channels_last)


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _leaves(child)
    else:
        yield module


def _is_known(layer: nn.Module, dimensions: int) -> bool:
    if type(layer) is nn.Conv2d:
        plain = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        return dimensions == 4 and plain and not isinstance(layer.padding, str)
    if type(layer) is nn.Linear:
        return dimensions == 2
    if type(layer) in POOLS:
        return dimensions == 4
    return type(layer) in ACTIVATIONS and not getattr(layer, "inplace", False)
