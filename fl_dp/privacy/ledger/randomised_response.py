"""k-ary randomised response: pure ε-DP for one value out of k, and its frequency estimator."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fl_dp.base.errors import InputError
from fl_dp.privacy.ledger.store import checked_cell, checked_count, checked_number

# Beyond this, e^ε overflows. Using less ε than was asked for is safe.
_LARGEST_EPSILON = 700.0
_WEIGHT = 2**64


@dataclass(frozen=True)
class RandomisedResponse:
    """Reports a cell in `range(categories)`; the truth is e^ε times as likely as any other cell.

    It draws one integer from the operating system, so the odds are exact at any ε.
    """

    categories: int
    epsilon: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "categories", checked_count(self.categories, "categories", 2))
        object.__setattr__(self, "epsilon", checked_number(self.epsilon, "epsilon"))
        if self._extra_weight() == 0:
            raise InputError(f"epsilon={self.epsilon} leaves nothing to estimate. Raise it.")

    def __call__(self, cell: int) -> int:
        cell = self._in_range(cell)
        draw = secrets.randbelow(self.categories * _WEIGHT + self._extra_weight())
        return draw // _WEIGHT if draw < self.categories * _WEIGHT else cell

    def estimate(self, reports: Iterable[int]) -> list[float]:
        """Each cell's share, from one report a device. Unbiased, so a share can be negative."""
        counts = Counter(map(self._in_range, reports))
        if not counts:
            raise InputError("There are no reports to estimate from. Give at least one.")
        total, other = counts.total(), _WEIGHT / self._extra_weight()
        return [
            counts[cell] / total + other * (self.categories * counts[cell] / total - 1)
            for cell in range(self.categories)
        ]

    def _extra_weight(self) -> int:
        """What the true cell weighs beyond the `_WEIGHT` of every cell, rounded down."""
        excess = math.nextafter(math.expm1(min(self.epsilon, _LARGEST_EPSILON)), 0)
        numerator, denominator = excess.as_integer_ratio()
        return numerator * _WEIGHT // denominator

    def _in_range(self, cell: int) -> int:
        cell = checked_cell(cell)
        if not 0 <= cell < self.categories:
            raise InputError(f"A cell must be from 0 to {self.categories - 1}. Check `categories`.")
        return cell
