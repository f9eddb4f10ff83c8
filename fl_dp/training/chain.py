"""Models that are a plain chain of known layers, which have faster ways to be trained.

On a small batch, recording and replaying the graph takes longer than the products do.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from fl_dp.data.examples import Examples
from fl_dp.training.network import Network
from fl_dp.training.tasks.supervised import Supervised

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


_MEAN, _IGNORED_LABEL = 1, -100
_aten = torch.ops.aten


@dataclass(frozen=True)
class _Stage:
    weight: Tensor
    bias: Tensor | None
    is_rectified: bool


class DenseChain:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._stages = [
            _Stage(
                layer.weight.detach(),
                None if layer.bias is None else layer.bias.detach(),
                type(following) is nn.ReLU,
            )
            for layer, following in zip(layers, [*layers[1:], None], strict=True)
            if isinstance(layer, nn.Linear)
        ]

    @classmethod
    def of(cls, network: Network, examples: Examples) -> "DenseChain | None":
        layers = chain_of(network, examples)
        if not (layers and examples.targets.dtype == torch.int64 and _is_dense(layers)):
            return None
        # A layer that runs by another function for now must go on doing so.
        return None if any("forward" in vars(layer) for layer in layers) else cls(layers)

    def gradients(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        seen = [inputs.flatten(1)]
        for stage in self._stages:
            outputs = linear(seen[-1], stage.weight, stage.bias)
            seen.append(outputs.relu_() if stage.is_rectified else outputs)
        slopes, gradients = _cross_entropy_slopes(seen[-1], targets), []
        for stage in reversed(self._stages):
            outputs = seen.pop()
            if stage.is_rectified:
                slopes = _aten.threshold_backward.default(slopes, outputs, 0)
            if stage.bias is not None:
                gradients.append(slopes.sum(0))
            gradients.append(slopes.t().mm(seen[-1]))
            if len(seen) > 1:
                slopes = slopes.mm(stage.weight)
        return gradients[::-1]


def _is_dense(layers: Sequence[nn.Module]) -> bool:
    # At a width of 1, autograd multiplies the other way round, which rounds differently.
    if any(1 in layer.weight.shape for layer in layers if isinstance(layer, nn.Linear)):
        return False
    kinds = [type(layer) for layer in layers]
    pairs = zip([None, *kinds], kinds, strict=False)
    return all(k in (nn.Flatten, nn.Linear) or (b, k) == (nn.Linear, nn.ReLU) for b, k in pairs)


def _cross_entropy_slopes(logits: Tensor, targets: Tensor) -> Tensor:
    logs = logits.log_softmax(1)
    settings = logs, targets, None, _MEAN, _IGNORED_LABEL
    loss, counted = _aten.nll_loss_forward.default(*settings)
    slopes = _aten.nll_loss_backward.default(loss.fill_(1), *settings, counted)
    return torch._log_softmax_backward_data(slopes, logs, 1, logs.dtype)
