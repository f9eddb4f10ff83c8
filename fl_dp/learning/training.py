"""One client's ordinary local training."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.config.schema import TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.learning.layout import Arrays
from fl_dp.learning.network import Network
from fl_dp.learning.optimizer import LocalOptimizer

_BATCHES_GATHERED_AT_ONCE = 16


def epoch_orders(
    examples: int, settings: TrainConfig, generator: np.random.Generator
) -> NDArray[np.int64]:
    """The order of the examples, an epoch a row. Every engine trains in this order."""
    return np.array([generator.permutation(examples) for _ in range(settings.epochs)])


def train(
    network: Network,
    start: Arrays,
    examples: Examples,
    settings: TrainConfig,
    generator: np.random.Generator,
) -> Tensor:
    """The flat weights after training from `start`."""
    network.load(start, training=True)
    examples = network.on_device(examples)
    optimizer = LocalOptimizer(network.trainable, settings)
    orders = torch.from_numpy(epoch_orders(len(examples), settings, generator))
    updating_norms = [layer for layer in network.running_norms if layer.training]
    with network.seeded(int(generator.integers(2**32))), torch.enable_grad():
        for inputs, targets in _batches(examples, orders, settings.batch_size):
            # One example has no variance, so it is normalised by the running statistics.
            for layer in updating_norms:
                layer.train(len(targets) > 1)
            loss = network.loss(network.module(inputs), targets)
            optimizer.step(torch.autograd.grad(loss, network.trainable, materialize_grads=True))
    return network.vector()


def _batches(examples: Examples, orders: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    for order in orders if len(examples) else ():
        for rows in order.split(size * _BATCHES_GATHERED_AT_ONCE):
            some = examples[rows]
            # Each batch gets its own version counter, so that a layer may work in place on it.
            yield from zip(some.inputs.unsafe_split(size), some.targets.split(size), strict=True)
