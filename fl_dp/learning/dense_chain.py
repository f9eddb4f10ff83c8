"""Gradients of a chain of linear layers and ReLUs, to the same bits as autograd's.

On a small batch, recording and replaying the graph takes longer than the products do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fl_dp.data.examples import Examples
from fl_dp.learning.chain import chain_of
from fl_dp.learning.network import Network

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
