"""Trains any model that `torch.func.vmap` can run, with a copy of the weights for each client."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.base.config.schema import TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.copying.generators import drawing_nothing
from fl_dp.training.dp_sgd import batch_loss, stacked_gradients
from fl_dp.training.local import LocalOptimizer
from fl_dp.training.network import Network
from fl_dp.training.stacked.chained import Step

# Weights, gradients and the optimiser's state; and a guess at activations for each input value.
_COPIES_OF_WEIGHTS = 3
_ACTIVATIONS_PER_INPUT = 24
# For each kind of dropout, how many of the last dimensions share one draw.
_SHARED_DIMENSIONS: dict[Callable[..., Tensor], int] = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
_ARGUMENTS = signature(functional.dropout)
# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
_STRIDE, _FIRST, _SECOND = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@dataclass(frozen=True)
class VectorisedTrainer:
    network: Network
    examples: Examples
    settings: TrainConfig
    allows_dropout: bool = True
    # The key of each client's dropout in this round. Without them nothing is dropped.
    keys: Tensor | None = None
    ignores_order = False

    def padded(self, sizes: NDArray[np.int64], *, even: bool) -> NDArray[np.int64]:
        """Give all clients with examples one size, so that they go together. None is padded."""
        return np.where(sizes > 0, min(self.settings.batch_size, sizes.max()), 0)

    def values_held(self, examples: int) -> int:
        """Estimate the memory, in values, of one client with so many examples."""
        inputs = min(examples, self.settings.batch_size) * self.examples.inputs[0].numel()
        return _COPIES_OF_WEIGHTS * sum(self.network.layout.sizes) + _ACTIVATIONS_PER_INPUT * inputs

    def updates(self, orders: list[NDArray[np.int64]], size: int) -> list[Contributions]:
        clients, steps = len(orders), _side_by_side(orders, self.settings)
        start = [weight.detach() for weight in self.network.trainable]
        weights = [weight.expand(clients, *weight.shape).clone() for weight in start]
        optimizer = LocalOptimizer(weights, self.settings)
        keys = torch.zeros(clients, dtype=torch.int64) if self.keys is None else self.keys
        keys = keys.to(self.network.device)
        for number, step in enumerate(steps):
            active = len(step.rows)
            stacks = [stack[:active] for stack in weights]
            optimizer.step(self._gradients(stacks, keys[:active] + number, step), active)
        return [Dense(stack.sub_(weight)) for stack, weight in zip(weights, start, strict=True)]

    def _gradients(self, weights: list[Tensor], keys: Tensor, step: Step) -> list[Tensor]:
        # Padding would change any loss or layer that looks across a batch, so go by length.
        lengths = step.lengths.unique().tolist()
        if len(lengths) == 1:
            return self._of_equal_batches(weights, keys, step.rows)
        gradients = [torch.empty_like(stack) for stack in weights]
        for length in lengths:
            alike = (step.lengths == length).nonzero()[:, 0]
            stacks, rows = [stack[alike] for stack in weights], step.rows[alike, :length]
            parts = self._of_equal_batches(stacks, keys[alike], rows)
            for stack, part in zip(gradients, parts, strict=True):
                stack[alike] = part
            # A layer may write to its weights. That must last whatever lengths the others have.
            for stack, written in zip(weights, stacks, strict=True):
                stack[alike] = written
        return gradients

    def _of_equal_batches(self, weights: list[Tensor], keys: Tensor, rows: Tensor) -> list[Tensor]:
        # A stack of one takes other kernels, whose rounding unstable training would magnify.
        if len(rows) == 1:
            doubled = [torch.cat([stack, stack]) for stack in weights]
            pairs = self._of_equal_batches(doubled, keys.repeat(2), rows.repeat(2, 1))
            for stack, written in zip(weights, doubled, strict=True):
                stack.copy_(written[:1])
            return [pair[:1] for pair in pairs]
        if not self.network.is_copied:
            # The stack shares its frozen tensors, which must not count the calls for other lengths.
            self.network.resident.load_into(self.network.tensors())
        batches, loss = self.network.on_device(self.examples[rows]), batch_loss(self.network)

        def dropping(own_weights: list[Tensor], batch: list[Tensor], key: Tensor) -> Tensor:
            masks = KeyedDropout(None if self.keys is None else key)
            with masks if self.allows_dropout else nullcontext():
                return loss(own_weights, batch)

        stacks = weights, [batches.inputs, batches.targets], keys
        with nullcontext() if self.network.is_stock else drawing_nothing():
            gradients, _ = stacked_gradients(dropping, *stacks, randomness="error")
        return list(gradients)


def _side_by_side(orders: Sequence[NDArray[np.int64]], settings: TrainConfig) -> list[Step]:
    """Return the steps. `orders` has each client's rows, an epoch a row, largest client first."""
    sizes = np.array([order.shape[1] for order in orders])
    rows = np.concatenate(orders, axis=None)
    starts = (np.cumsum(sizes) - sizes) * settings.epochs
    per_epoch = -(-sizes // settings.batch_size)
    steps = []
    for number in range(per_epoch[0] * settings.epochs):
        active = np.count_nonzero(per_epoch * settings.epochs > number)
        epoch, batch = np.divmod(number, per_epoch[:active])
        lengths = np.minimum(sizes[:active] - batch * settings.batch_size, settings.batch_size)
        first = starts[:active] + epoch * sizes[:active] + batch * settings.batch_size
        places = first[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        steps.append(Step(torch.from_numpy(rows[places]), torch.from_numpy(lengths)))
    return steps


class KeyedDropout(TorchFunctionMode):
    """Draws the masks of one forward pass from a client's key. Without a key, nothing is dropped.

    vmap's own draws would follow a client's place in the stack, which other clients' sizes decide.
    """

    def __init__(self, key: Tensor | None) -> None:
        self._key, self._drawn = key, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _SHARED_DIMENSIONS:
            return function(*args, **kwargs)
        call, shared = _ARGUMENTS.bind(*args, **kwargs), _SHARED_DIMENSIONS[function]
        call.apply_defaults()
        inputs, chance, training, inplace = call.args
        if not (training and 0 < chance < 1) or (shared and inputs.dim() != shared + 2):
            return function(*args, **kwargs)
        shape = torch.Size((*inputs.shape[: inputs.dim() - shared], *[1] * shared))
        scales = inputs.new_ones(())
        if self._key is not None:
            kept = self._draws(self._key, shape.numel()) >= int(chance * 2**64) - 2**63
            scales = kept.view(shape).to(inputs.dtype) / (1 - chance)
        return inputs.mul_(scales) if inplace else inputs * scales

    def _draws(self, key: Tensor, count: int) -> Tensor:
        """Return draws that are uniform over all signed 64-bit integers."""
        places = torch.arange(self._drawn, self._drawn + count, device=key.device)
        self._drawn += count
        return _mixed(_mixed(key) + places * _STRIDE)


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        words = (words ^ ((words >> shift) & (2 ** (64 - shift) - 1))) * factor
    return words
