"""The batches of many clients, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.config.schema import TrainConfig


@dataclass(frozen=True)
class Step:
    """One step of the leading clients. The others have finished."""

    # Rows of the training set, a client a row. A short batch is padded with its own last example.
    rows: Tensor
    lengths: Tensor


def side_by_side(orders: Sequence[NDArray[np.int64]], settings: TrainConfig) -> list[Step]:
    """`orders` holds each client's rows, an epoch a row, and starts with the largest client."""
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


def every_row(steps: Sequence[Step]) -> Tensor:
    """All steps' rows, a client a row. One that has finished repeats its own first example."""
    firsts = steps[0].rows[:, :1]
    blocks = [
        torch.cat([step.rows, firsts[len(step.rows) :].expand(-1, step.rows.shape[1])])
        for step in steps
    ]
    return torch.cat(blocks, dim=1)
