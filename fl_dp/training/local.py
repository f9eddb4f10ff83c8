"""One client's ordinary training: its batches, their gradients, and the optimiser."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, repeat
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.config.schema import TrainConfig, rate_left
from fl_dp.data.examples import AnyExamples, Examples, Records, opened
from fl_dp.privacy.copying.generators import torch_seeded
from fl_dp.privacy.randomness import SecureStream
from fl_dp.training.chain import DenseChain
from fl_dp.training.layout import Arrays
from fl_dp.training.network import Network
from fl_dp.training.tasks.feeds import Encoded, FedTask
from fl_dp.training.tasks.language import Generative

_BATCHES_GATHERED_AT_ONCE = 16
# Examples times `weights_used`. Below it, threads cost more than they save.
TINY_STEP = 2**22
# These use each weight at many places of an example, so theirs count several times.
_REUSING_LAYERS, _REUSES = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention), 7


def weights_used(network: Network) -> int:
    """Estimate the work for one example."""
    count = sum(map(math.prod, network.whole_layout.shapes))
    reusing = (m for m in network.module.modules() if isinstance(m, _REUSING_LAYERS))
    reused = sum(weight.numel() for layer in reusing for weight in layer.parameters())
    return count + _REUSES * reused


_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-8
_ADAMW_DECAY = 0.01
# The most positions in one of a transformer's passes.
_POSITIONS = {"cpu": 1024, "cuda": 8192}
_LOGITS_PER_POSITION = 2**15
# A pass reads all the weights once, which takes about as long as so many more positions.
_PASS_COST = 48


class Steps(NamedTuple):
    """A round's gradients. Each is taken when it is asked for, at the weights of that moment."""

    total: int
    gradients: Iterator[Sequence[Tensor]]
    # As many more as an algorithm may ask for.
    further: Iterable[Sequence[Tensor]] = ()


def train(
    network: Network,
    start: Arrays,
    examples: AnyExamples,
    settings: TrainConfig,
    generator: np.random.Generator,
    *,
    secret: bool = False,
) -> Tensor:
    """Train from the weights `start`, and return the flat result."""
    network.load(start, training=True)
    with ordinary_steps(network, examples, settings, generator, secret=secret) as steps:
        return descend(network, steps, settings)


@contextmanager
def ordinary_steps(
    network: Network,
    examples: AnyExamples,
    settings: TrainConfig,
    generator: np.random.Generator,
    *,
    own_algorithm: bool = False,
    secret: bool = False,
) -> Iterator[Steps]:
    """Yield the steps of a round.

    `generator` orders the examples. It also seeds all other draws, unless those must be `secret`.
    """
    orders, count = _orders_and_steps(examples, settings, generator)
    is_plain = network.is_stock and isinstance(examples, Examples) and not own_algorithm
    # Stock layers draw from torch's generator alone, and seeding the others takes time.
    seeding = torch_seeded if is_plain else network.seeded
    with network.keyed(SecureStream()) if secret else seeding(int(generator.integers(2**32))):
        readable = opened(examples)

        def endless() -> Iterator[Sequence[Tensor]]:
            epochs = orders
            while len(examples):
                yield from _gradients(network, readable, epochs, settings.batch_size)
                epochs = torch.from_numpy(generator.permutation(orders[0].numpy()))[None]
            yield from repeat([torch.zeros_like(weight) for weight in network.trainable])

        gradients = endless()
        yield Steps(count, islice(gradients, count), gradients)


def train_dense(
    network: Network,
    start: Tensor,
    examples: AnyExamples,
    settings: TrainConfig,
    generator: np.random.Generator,
) -> Tensor | None:
    """Train a `DenseChain` from the flat `start`, or return None for any other model.

    Loading a small model and reading it out would take as long as a step does.
    """
    is_plain = network.is_stock and isinstance(examples, Examples)
    if not (is_plain and (dense := DenseChain.of(network, cast(Examples, examples)))):
        return None
    dense.weights.copy_(start)
    orders, count = _orders_and_steps(examples, settings, generator)
    optimizer = LocalOptimizer([dense.weights], settings, count)
    for batch, _ in islice(_batches(network, examples, orders, settings.batch_size), count):
        optimizer.step([dense.gradient(*batch)])
    return dense.weights.clone()


def descend(network: Network, steps: Steps, settings: TrainConfig) -> Tensor:
    """Take all `steps` with the configured optimiser, and return the flat weights."""
    optimizer = LocalOptimizer(network.trainable, settings, steps.total)
    for gradients in steps.gradients:
        optimizer.step(gradients)
    return network.vector()


def examples_used(held: Any, settings: TrainConfig) -> Any:
    """Return how many examples a client, or each of an array of them, trains on in a round."""
    return held if settings.max_examples is None else np.minimum(held, settings.max_examples)


def steps_taken(used: Any, settings: TrainConfig) -> Any:
    """Return the steps in a round of a client, or each of an array, that uses so many examples."""
    if settings.steps is None:
        return settings.epochs * -(-used // settings.batch_size)
    return settings.steps * (used > 0)


def weight_decay(settings: TrainConfig) -> float:
    default = _ADAMW_DECAY if settings.optimizer == "adamw" else 0.0
    return default if settings.weight_decay is None else settings.weight_decay


def at_share(settings: TrainConfig, share: float) -> TrainConfig:
    """Return the settings of a round that has this `share` of the learning rate."""
    return settings if share == 1 else replace(settings, lr=settings.lr * share)


def epoch_orders(
    examples: int, settings: TrainConfig, generator: np.random.Generator
) -> NDArray[np.int64]:
    """Return the order of the examples, an epoch a row. Every engine trains in this order.

    `train.steps` may end before the last epoch does.
    """
    used = examples_used(examples, settings)
    rows = examples if used == examples else generator.choice(examples, used, replace=False)
    per_epoch = max(1, -(-int(used) // settings.batch_size))
    epochs = settings.epochs if settings.steps is None else -(-settings.steps // per_epoch)
    return np.array([generator.permutation(rows) for _ in range(epochs)])


def _orders_and_steps(
    examples: AnyExamples, settings: TrainConfig, generator: np.random.Generator
) -> tuple[Tensor, int]:
    orders = epoch_orders(len(examples), settings, generator)
    return torch.from_numpy(orders), steps_taken(orders.shape[1], settings)


def _gradients(
    network: Network, examples: AnyExamples, orders: Tensor, size: int
) -> Iterator[Sequence[Tensor]]:
    # Batch statistics need the batch whole.
    task = None if network.current.uses_batch_statistics else network.fed_task
    if task and isinstance(examples, Records):
        for rows in (rows for order in orders if len(order) for rows in order.split(size)):
            yield accumulated_gradients(network, task, examples[rows])
        return
    for batch, count in _batches(network, examples, orders, size):
        network.expect(count)
        with torch.enable_grad():
            loss = network.loss(batch)
        yield network.gradients(loss)


def _batches(
    network: Network, examples: AnyExamples, orders: Tensor, size: int
) -> Iterator[tuple[Any, int]]:
    for order in orders if len(examples) else ():
        if not isinstance(examples, Examples):
            yield from ((network.batch(examples[rows]), len(rows)) for rows in order.split(size))
            continue
        if len(order) <= size:
            some = network.on_device(examples[order])
            yield [some.inputs, some.targets], len(some)
            continue
        for rows in order.split(size * _BATCHES_GATHERED_AT_ONCE):
            some = network.on_device(examples[rows])
            # Each batch gets its own version counter, so that a layer may work in place on it.
            for pair in zip(some.inputs.unsafe_split(size), some.targets.split(size), strict=True):
                yield list(pair), len(pair[1])


class LocalOptimizer:
    """torch.optim's SGD, Adam and AdamW with FedProx, for a model or a stack, for one round.

    A client takes only a few steps, so torch.optim's set-up would cost more than they do.
    """

    def __init__(self, weights: Sequence[Tensor], settings: TrainConfig, steps: int = 0) -> None:
        """A schedule runs over so many `steps`."""
        self._weights = [w.detach() if w.requires_grad else w for w in weights]
        self._settings = settings
        self._steps, self._total = 0, steps
        self._decay, adam = weight_decay(settings), settings.optimizer != "sgd"
        self._anchors = [w.clone() for w in self._weights] if settings.proximal_mu else []
        self._means = self._zeros() if adam or settings.momentum else []
        self._squares = self._zeros() if adam else []

    def step(self, gradients: Sequence[Tensor], leading: int | None = None) -> None:
        """Take one step. In a stack, only the `leading` models step: the others have finished."""
        settings = self._settings
        rate = settings.lr * rate_left(settings.schedule, self._steps, self._total)
        self._steps += 1
        part = slice(leading) if leading is not None else ...
        for index, direction in enumerate(gradients):
            weight = self._weights[index] if leading is None else self._weights[index][part]
            if self._anchors:
                drift = weight - self._anchors[index][part]
                direction = direction.add(drift, alpha=settings.proximal_mu)
            if self._decay and settings.optimizer == "adamw":
                weight.mul_(1 - rate * self._decay)
            elif self._decay:
                direction = direction.add(weight, alpha=self._decay)
            if self._squares:
                direction = self._adam(
                    direction, self._means[index][part], self._squares[index][part]
                )
            elif self._means:
                direction = self._means[index][part].mul_(settings.momentum).add_(direction)
            weight.sub_(direction, alpha=rate)

    def _adam(self, gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        spread = square.sqrt().div_(math.sqrt(1 - _BETAS[1] ** self._steps)).add_(_ADAM_EPSILON)
        return mean / spread.mul_(1 - _BETAS[0] ** self._steps)

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(weight) for weight in self._weights]


# A transformer's batches, in bounded memory and with little padding. DP-SGD has `Buckets` instead.


def accumulated_gradients(network: Network, task: FedTask, examples: Records) -> list[Tensor]:
    """Return the gradients of the loss on all `examples`, as if they were one batch."""
    totals: list[Tensor] = []
    count = 0
    for batch in micro_batches(network, task, examples):
        weight = task.weight(batch)
        # Gradient checkpointing runs layers again in the backward pass, with the same kernels.
        with torch.enable_grad(), network.kernels.in_use():
            loss = network.loss(batch) * weight
            gradients = network.gradients(loss)
        totals = [*map(torch.add, totals, gradients)] if totals else [*gradients]
        count += weight
    return [total / max(count, 1) for total in totals]


def micro_batches(network: Network, task: FedTask, examples: Records) -> Iterator[Any]:
    """Yield all of `examples`, in batches of like length."""
    for start in range(0, len(examples), task.feed.at_once):
        encoded = [*map(task.encoded, examples[start : start + task.feed.at_once].read())]
        for rows in alike_in_length(encoded, most_positions(network)):
            group = [encoded[row] for row in rows]
            yield network.moved(task.stacked(group, group[0].length))


def alike_in_length(examples: Sequence[Encoded], positions: int) -> Iterator[list[int]]:
    """Yield the places of `examples` in groups of like length, each with its longest first."""
    group: list[int] = []
    width = padding = 0
    for row in sorted(range(len(examples)), key=lambda row: -examples[row].length):
        padding += width - examples[row].length
        if group and ((len(group) + 1) * width > positions or padding > _PASS_COST):
            yield group
            group = []
        if not group:
            width, padding = examples[row].length, 0
        group.append(row)
    if group:
        yield group


def most_positions(network: Network) -> int:
    """Return how many positions one pass may hold, by the model and the device alone."""
    positions = _POSITIONS[network.device.type]
    if isinstance(network.task, Generative) and (vocabulary := network.task.feed.vocabulary):
        return min(positions, positions * _LOGITS_PER_POSITION // vocabulary)
    return positions
