"""Models that are a plain chain of known layers, for which training has faster ways.

Such a model treats each row of a batch apart by construction, so no trial has to show that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fl_dp.data.examples import Examples
from fl_dp.training.network import Network
from fl_dp.training.tasks.supervised import Supervised

# None of these has weights or mixes examples.
_ACTIVATIONS = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
# torch's code for reduction="mean", and its default `ignore_index`.
_MEAN, _IGNORED_LABEL = 1, -100
_aten = torch.ops.aten


def chain_of(network: Network, examples: Examples) -> list[nn.Module] | None:
    """Return the layers in order, or None unless each is known to treat `examples` row by row.

    In a chain all weights train, none is tied, and the loss is plain cross-entropy.
    """
    # Walking the model at each step would cost a tenth of a small one.
    form = (examples.inputs.dim(), examples.targets.shape[1:], examples.targets.dtype)
    chains = network.fast_paths.chains
    if form not in chains:
        chains[form] = _find_chain(network, examples)
    return chains[form]


def _find_chain(network: Network, examples: Examples) -> list[nn.Module] | None:
    if network.is_copied or network.mixed or not isinstance(network.task, Supervised):
        return None
    layers = list(layers_of(network.module))
    # The fast paths give gradients in this order, which pruning can leave reversed.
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
    has_plain_loss = network.task.is_cross_entropy(examples.targets, len(last.weight))
    return layers if dimensions == 2 and has_plain_loss else None


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers of nested `nn.Sequential`s."""
    if type(module) is nn.Sequential:
        for child in module:
            yield from layers_of(child)
    else:
        yield module


def _is_known(layer: nn.Module, dimensions: int) -> bool:
    if type(layer) is nn.Linear:
        return dimensions == 2
    if is_plain_convolution(layer) or type(layer) in _POOLS:
        return dimensions == 4
    return type(layer) in _ACTIVATIONS and not getattr(layer, "inplace", False)


def is_plain_convolution(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or isinstance(layer.padding, str):
        return False
    return layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"


class _Tensor(NamedTuple):
    values: Tensor
    gradient: Tensor


class _Stage(NamedTuple):
    weight: _Tensor
    bias: _Tensor | None
    is_rectified: bool


class DenseChain:
    """The gradients of linear layers and ReLUs, by hand and bit for bit as autograd gives them.

    On a small batch, recording and replaying the graph takes longer than the products do.
    """

    def __init__(self, network: Network, layers: Sequence[nn.Module]) -> None:
        # Both are flat. Each client writes over all that the last one left in them.
        self.weights, self._gradient = (network.vector() for _ in range(2))
        split = network.layout.split
        pairs = map(_Tensor, split(self.weights), split(self._gradient))
        self._stages = [
            _Stage(next(pairs), None if layer.bias is None else next(pairs), type(after) is nn.ReLU)
            for layer, after in zip(layers, [*layers[1:], None], strict=True)
            if type(layer) is nn.Linear
        ]

    @classmethod
    def of(cls, network: Network, examples: Examples) -> "DenseChain | None":
        layers = chain_of(network, examples)
        # A layer whose forward has been patched since must go on using the patch.
        if not layers or any("forward" in vars(layer) for layer in layers):
            return None
        if not network.current.dense and _is_dense(layers):
            network.current.dense = cls(network, layers)
        return network.current.dense if examples.targets.dtype == torch.int64 else None

    def gradient(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the flat gradient at `weights`. It lasts until the next call."""
        seen = [inputs.flatten(1)]
        for weight, bias, is_rectified in self._stages:
            outputs = linear(seen[-1], weight.values, bias and bias.values)
            seen.append(outputs.relu_() if is_rectified else outputs)
        of_outputs = _cross_entropy_gradient(seen[-1], targets)
        for weight, bias, is_rectified in reversed(self._stages):
            outputs = seen.pop()
            if is_rectified:
                of_outputs = _aten.threshold_backward.default(of_outputs, outputs, 0)
            if bias:
                torch.sum(of_outputs, 0, out=bias.gradient)
            torch.mm(of_outputs.t(), seen[-1], out=weight.gradient)
            if len(seen) > 1:
                of_outputs = of_outputs.mm(weight.values)
        return self._gradient


def _is_dense(layers: Sequence[nn.Module]) -> bool:
    # At a width of 1, autograd multiplies the other way round, which rounds differently.
    if any(1 in layer.weight.shape for layer in layers if isinstance(layer, nn.Linear)):
        return False
    kinds = [type(layer) for layer in layers]
    pairs = zip([None, *kinds], kinds, strict=False)
    return all(k in (nn.Flatten, nn.Linear) or (b, k) == (nn.Linear, nn.ReLU) for b, k in pairs)


def _cross_entropy_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    logs = logits.log_softmax(1)
    settings = logs, targets, None, _MEAN, _IGNORED_LABEL
    loss, counted = _aten.nll_loss_forward.default(*settings)
    of_logs = _aten.nll_loss_backward.default(loss.fill_(1), *settings, counted)
    return torch._log_softmax_backward_data(of_logs, logs, 1, logs.dtype)
