"""Batches of any size in bounded memory, with little padding. Not for DP-SGD: see `bucketed`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fl_dp.data.examples import Records
from fl_dp.training.network import Network
from fl_dp.training.tasks.feeds import Encoded, FedTask
from fl_dp.training.tasks.language_model import LanguageModel

_POSITIONS = {"cpu": 1024, "cuda": 8192}
_LOGITS_PER_POSITION = 2**15
# A pass reads all the weights once, which takes about as long as so many more positions.
_PASS_COST = 48


def most_positions(network: Network) -> int:
    """In one pass. It follows from the model and the device alone."""
    positions = _POSITIONS[network.device.type]
    if isinstance(network.task, LanguageModel) and (vocabulary := network.task.feed.vocabulary):
        return min(positions, positions * _LOGITS_PER_POSITION // vocabulary)
    return positions


def micro_batches(network: Network, task: FedTask, examples: Records) -> Iterator[Any]:
    """All of `examples`, in another order."""
    for start in range(0, len(examples), task.feed.at_once):
        encoded = [*map(task.encoded, examples[start : start + task.feed.at_once].read())]
        for rows in alike_in_length(encoded, most_positions(network)):
            group = [encoded[row] for row in rows]
            yield network.moved(task.stacked(group, group[0].length))


def alike_in_length(examples: Sequence[Encoded], positions: int) -> Iterator[list[int]]:
    """The places of `examples` in groups, each with its longest first."""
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


def accumulated_gradients(network: Network, task: FedTask, examples: Records) -> list[Tensor]:
    """Those of the loss on all `examples` as one batch."""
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
