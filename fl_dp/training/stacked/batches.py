"""The batches of many clients, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.config.schema import TrainConfig


@dataclass(frozen=True)
class Step:
    """One step of the leading clients, or of all."""

    # Rows of the training set, a client a row. A short batch is padded with its own last example.
    rows: Tensor
    lengths: Tensor


def padded_sizes(sizes: NDArray[np.int64], batch_size: int) -> NDArray[np.int64]:
    """Each size rounded up to one of a few, so that clients of like size can share their shapes."""
    in_batches = _rounded_up(-(-sizes // batch_size)) * batch_size
    few = sizes < 2 * batch_size
    return np.where(few, np.minimum(_rounded_up(sizes), in_batches), in_batches)


def _rounded_up(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """To two significant bits. More sizes would cost more in steps than they save in padding."""
    unit = 2 ** np.maximum(np.frexp(counts)[1] - 2, 0)
    return np.asarray(-(-counts // unit) * unit)


def padded_steps(orders: Sequence[NDArray[np.int64]], size: int, batch_size: int) -> list[Step]:
    """The steps of a client of `size`, for clients of at most that size. All take every step."""
    sizes = np.array([order.shape[1] for order in orders])
    places = (np.cumsum(sizes) - sizes)[:, None] + np.minimum(np.arange(size), sizes[:, None] - 1)
    return [
        Step(
            torch.from_numpy(np.ascontiguousarray(epoch[:, first : first + batch_size])),
            torch.from_numpy(np.clip(sizes - first, 0, batch_size)),
        )
        for epoch in np.concatenate(orders, axis=1)[:, places]
        for first in range(0, size, batch_size)
    ]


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
