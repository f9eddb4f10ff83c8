"""One client's ordinary local training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.config.schema import TrainConfig
from fl_dp.data.examples import AnyExamples, Examples, Records, opened
from fl_dp.privacy.copying.generators import torch_seeded
from fl_dp.privacy.randomness import SecureStream
from fl_dp.training.chain import DenseChain
from fl_dp.training.layout import Arrays
from fl_dp.training.micro_batches import accumulated_gradients
from fl_dp.training.network import Network
from fl_dp.training.optimizer import LocalOptimizer

_BATCHES_GATHERED_AT_ONCE = 16


class Steps(NamedTuple):
    """A round's gradients. Each is taken when it is asked for, at the weights of that moment."""

    total: int
    gradients: Iterator[Sequence[Tensor]]


def examples_used(held: Any, settings: TrainConfig) -> Any:
    """How many examples a client, or each of an array of them, trains on in a round."""
    return held if settings.max_examples is None else np.minimum(held, settings.max_examples)


def epoch_orders(
    examples: int, settings: TrainConfig, generator: np.random.Generator
) -> NDArray[np.int64]:
    """The order of the examples, an epoch a row. Every engine trains in this order."""
    used = examples_used(examples, settings)
    rows = examples if used == examples else generator.choice(examples, used, replace=False)
    return np.array([generator.permutation(rows) for _ in range(settings.epochs)])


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
    """`generator` orders the examples. Unless they are `secret`, it seeds all other draws too."""
    orders = torch.from_numpy(epoch_orders(len(examples), settings, generator))
    count = settings.epochs * -(-orders.shape[1] // settings.batch_size)
    only_torch = network.is_stock and isinstance(examples, Examples) and not own_algorithm
    if only_torch and (dense := DenseChain.of(network, cast(Examples, examples))):
        batches = _batches(network, examples, orders, settings.batch_size)
        yield Steps(count, (dense.gradients(*batch) for batch, _ in batches))
        return
    seeding = torch_seeded if only_torch else network.seeded
    with network.keyed(SecureStream()) if secret else seeding(int(generator.integers(2**32))):
        yield Steps(count, _gradients(network, opened(examples), orders, settings.batch_size))


def descend(network: Network, steps: Steps, settings: TrainConfig) -> Tensor:
    """Take all `steps` with the configured optimiser, and return the flat weights."""
    optimizer = LocalOptimizer(network.trainable, settings, steps.total)
    for gradients in steps.gradients:
        optimizer.step(gradients)
    return network.vector()


def train(
    network: Network,
    start: Arrays,
    examples: AnyExamples,
    settings: TrainConfig,
    generator: np.random.Generator,
    *,
    secret: bool = False,
) -> Tensor:
    """The flat weights after training from `start`."""
    network.load(start, training=True)
    with ordinary_steps(network, examples, settings, generator, secret=secret) as steps:
        return descend(network, steps, settings)


def _gradients(
    network: Network, examples: AnyExamples, orders: Tensor, size: int
) -> Iterator[Sequence[Tensor]]:
    updating_norms = [layer for layer in network.running_norms if layer.training]
    # Batch statistics need the batch whole.
    if (task := network.fed_task) and isinstance(examples, Records) and not updating_norms:
        for rows in (rows for order in orders if len(order) for rows in order.split(size)):
            yield accumulated_gradients(network, task, examples[rows])
        return
    for batch, count in _batches(network, examples, orders, size):
        # One example has no variance, so it is normalised by the running statistics.
        for layer in updating_norms:
            layer.train(count > 1)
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
        for rows in order.split(size * _BATCHES_GATHERED_AT_ONCE):
            some = network.on_device(examples[rows])
            # Each batch gets its own version counter, so that a layer may work in place on it.
            for pair in zip(some.inputs.unsafe_split(size), some.targets.split(size), strict=True):
                yield list(pair), len(pair[1])
