"""Each example's gradient from one backward pass, by layers' activations and output gradients.

It holds only for a model that treats a batch row by row, which `bucketed` tries beforehand.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import functional_call, vjp, vmap
from torch.nn.functional import layer_norm

from fl_dp.learning.network import Network
from fl_dp.pretrained.libraries import is_conv1d
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.sequence_ghost import SequenceGhost, Use
from fl_dp.tasks.feeds import FedTask

# A layer of no known kind has its gradient formed for every example, so it must be small.
_MOST_FORMED = 2**20
# A norm's allowance for rounding grows with the length of a row.
_ROW_LENGTH = 32


class _Call(NamedTuple):
    layer: nn.Module
    activations: Tensor
    output: GradientEdge


def layer_gradients(
    network: Network, task: FedTask, batch: Any, examples: int
) -> list[Contributions]:
    """Those of the first `examples` of `batch`, for each trainable tensor."""
    network = network.fork()
    losses, calls = _recorded(network, task, batch)
    outputs = [call.output for call in calls]
    found = torch.autograd.grad(losses.sum(), outputs, allow_unused=True)
    uses: dict[int, list[Use | Tensor]] = defaultdict(list)
    with torch.no_grad():
        for (layer, activations, _), output_gradients in zip(calls, found, strict=True):
            if output_gradients is not None:
                pair = network.moved([activations[:examples], output_gradients[:examples]])
                for weight, use in _uses(layer, *pair):
                    uses[id(weight)].append(use)
        return [_combined(weight, uses[id(weight)], examples) for weight in network.trainable]


def _recorded(network: Network, task: FedTask, batch: Any) -> tuple[Tensor, list[_Call]]:
    calls: list[_Call] = []
    rows = len(batch[1])

    def record(layer: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        (activations,) = given
        output = output.requires_grad_()
        if len(activations) == len(output) == 1:
            # Such as the positions' embeddings, which all examples share.
            activations, output = (t.expand(rows, *t.shape[1:]) for t in (activations, output))
        if not len(activations) == len(output) == rows:
            raise ValueError(f"{type(layer).__name__} does not get an example a row.")
        calls.append(_Call(layer, activations.detach(), get_gradient_edge(output)))
        return output

    with ExitStack() as stack:
        for layer in network.trainable_layers:
            stack.enter_context(layer.register_forward_hook(record))
        stack.enter_context(network.kernels.in_use(weight_gradients=False))
        stack.enter_context(network.arithmetic())
        return task.example_losses(network.module, batch), calls


def _uses(
    layer: Any, activations: Tensor, output_gradients: Tensor
) -> Iterator[tuple[Tensor, Use | Tensor]]:
    """For each trainable tensor of `layer`, its examples' gradients or their factors."""
    own = {name: w for name, w in layer.named_parameters(recurse=False) if w.requires_grad}
    examples = len(activations)
    found: dict[str, Any]
    if type(layer) is nn.Linear or is_conv1d(layer):
        pair = [t.reshape(examples, -1, t.shape[-1]) for t in (output_gradients, activations)]
        found = {"weight": Use(*pair) if type(layer) is nn.Linear else Use(*pair[::-1])}
        found |= {"bias": pair[0].sum(dim=1)} if "bias" in own else {}
    elif type(layer) is nn.Embedding:
        tokens = activations.reshape(examples, -1).long()
        rows = output_gradients.reshape(examples, -1, layer.embedding_dim)
        if layer.padding_idx is not None:
            rows = rows.masked_fill((tokens == layer.padding_idx)[:, :, None], 0)
        found = {"weight": Use(tokens, rows)}
    elif type(layer) is nn.LayerNorm:
        shape = (examples, -1, *layer.normalized_shape)
        normalised = layer_norm(activations, layer.normalized_shape, eps=layer.eps)
        found = {
            "weight": (output_gradients * normalised).reshape(shape).sum(dim=1),
            "bias": output_gradients.reshape(shape).sum(dim=1),
        }
    else:
        found = _by_running_again(layer, own, activations, output_gradients)
    return ((weight, found[name]) for name, weight in own.items())


def _by_running_again(
    layer: nn.Module, weights: dict[str, Tensor], activations: Tensor, output_gradients: Tensor
) -> dict[str, Tensor]:
    if list(layer.children()) or sum(map(Tensor.numel, weights.values())) > _MOST_FORMED:
        raise ValueError(f"{type(layer).__name__} has no rule for its examples' gradients.")

    def of_one(inputs: Tensor, gradients: Tensor) -> dict[str, Tensor]:
        plain = {name: weight.detach() for name, weight in weights.items()}
        pull_back = vjp(lambda own: functional_call(layer, own, (inputs[None],)), plain)[1]
        found: dict[str, Tensor] = pull_back(gradients[None])[0]
        return found

    return vmap(of_one)(activations, output_gradients)


def _combined(weight: Tensor, uses: list[Use | Tensor], examples: int) -> Contributions:
    """Ghost clipping where the factors are smaller than the gradient. Their shapes alone decide."""
    factored = [use for use in uses if isinstance(use, Use)]
    if len(factored) == len(uses) and weight.dim() == 2:
        positions = sum(use.right.shape[1] for use in factored)
        looks_up = not all(use.left.is_floating_point() for use in factored)
        if uses and (looks_up or 2 * positions * sum(weight.shape) < weight.numel()):
            return SequenceGhost(factored, len(weight))
    formed = [use.left.mT @ use.right if isinstance(use, Use) else use for use in uses]
    total = sum(formed[1:], formed[0]) if formed else weight.new_zeros(examples, *weight.shape)
    return Dense(total.reshape(examples, -1, math.gcd(weight.numel(), _ROW_LENGTH)))
