"""A row that `data.missing` drops keeps its slot, so that its values move no other row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Slots:
    """One for each row before any was dropped."""

    filled: NDArray[np.bool_]
    # Each slot's client, where the data names clients.
    owners: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.filled)

    def __getitem__(self, chosen: NDArray[np.int64]) -> "Slots":
        return Slots(self.filled[chosen], None if self.owners is None else self.owners[chosen])

    def rows(self, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
        """The rows in those of the `chosen` slots that have one."""
        return self.rows_or_blank(chosen[self.filled[chosen]])

    def rows_or_blank(self, chosen: NDArray[np.int64]) -> NDArray[np.int64]:
        """An empty slot gets the number after the last row's."""
        return np.where(self.filled, np.cumsum(self.filled) - 1, self.filled.sum())[chosen]
