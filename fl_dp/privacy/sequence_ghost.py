"""Ghost clipping for a matrix that a sequence uses at many positions, and in several layers.

Each example's gradient is a sum of outer products, one for each position of each use. Its norm
follows from their Gram matrices (Li, Tramèr, Liang and Hashimoto 2022), whose cross terms cover
tied embeddings. They are taken in float64, so that the bound is tight for long sequences too.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fl_dp.privacy.clipping import rounded_inwards

_FLOAT64 = torch.finfo(torch.float64)
# An example whose products cancel further, or whose factors are larger, is summed in float64.
_MOST_CANCELLING, _GREATEST_FACTOR = 64, 1e12
_COLUMNS_AT_ONCE = 4096


class Use(NamedTuple):
    """The gradient leftᵀ·right, by (example, position). Whole numbers stand for one-hot rows."""

    left: Tensor
    right: Tensor


class SequenceGhost:
    def __init__(self, uses: Sequence[Use], rows: int) -> None:
        self._uses, self._rows = uses, rows

    def dense(self) -> Tensor:
        everyone = torch.eye(len(self._uses[0].right)).to(self._uses[0].right)
        return torch.stack([self._sum(alone, alone.dtype) for alone in everyone])

    def norms(self, order: int) -> Tensor:
        if order != 2:
            raise ValueError("Gram matrices give only the L2 norm.")
        return self._measures[0]

    def weighted_sum(self, factors: Tensor, order: int) -> Tensor:
        narrow = self._measures[1]
        total = self._sum(factors * narrow, self._uses[0].right.dtype)
        if (wide := factors * ~narrow).any():
            return total + self._sum(wide, torch.float64)
        return total

    @cached_property
    def _measures(self) -> tuple[Tensor, Tensor]:
        """A bound on each norm, and whether the example is summed in its own precision."""
        right = self._uses[0].right
        squares, mass, factors = right.new_zeros(3, len(right), dtype=torch.float64)
        for place, one in enumerate(self._uses):
            for other in self._uses[place:]:
                lefts, rights = _gram(one.left, other.left), _gram(one.right, other.right)
                squares += (lefts * rights).sum(dim=(1, 2)) * (1 if other is one else 2)
                if other is one:
                    norms = [gram.diagonal(dim1=1, dim2=2).sqrt() for gram in (lefts, rights)]
                    mass += (norms[0] * norms[1]).sum(dim=1)
                    factors += (norms[0] + norms[1]).sum(dim=1)
        positions = sum(use.right.shape[1] for use in self._uses)
        terms = self._rows + right.shape[2] + positions**2 + 8
        # Products can cancel, so each error scales with the sum of their norms, the mass.
        norms = (squares + mass.square() * (terms * _FLOAT64.eps)).sqrt()
        narrow = (mass <= _MOST_CANCELLING * norms) & (factors <= _GREATEST_FACTOR)
        unit = torch.where(narrow, torch.finfo(right.dtype).eps, _FLOAT64.eps) / 2
        # Tiny rows on one side can underflow to nothing, and hide large ones on the other.
        hidden = (factors + positions) * math.sqrt(terms * _FLOAT64.tiny)
        # The rounding of a sum grows as the root of its terms (Higham and Mary 2019).
        return norms + (math.sqrt(positions) + 2) * unit * mass + hidden, narrow

    def _sum(self, factors: Tensor, dtype: torch.dtype) -> Tensor:
        weights = rounded_inwards(factors, dtype)
        # 0·NaN is NaN, so an example without weight is left out.
        kept = slice(None) if weights.all() else weights != 0
        total = weights.new_zeros(self._rows, self._uses[0].right.shape[2])
        for left, right in self._uses:
            scaled = (right[kept].to(dtype) * weights[kept, None, None]).flatten(0, 1)
            if left.is_floating_point():
                total.addmm_(left[kept].flatten(0, 1).T.to(dtype), scaled)
            else:
                total.index_add_(0, left[kept].flatten(), scaled)
        return total


def _gram(one: Tensor, other: Tensor) -> Tensor:
    """For each example, the products of the positions of `one` with those of `other`."""
    if not other.is_floating_point():
        if not one.is_floating_point():
            return (one[:, :, None] == other[:, None, :]).double()
        return one.gather(2, other[:, None, :].expand(-1, one.shape[1], -1)).double()
    if not one.is_floating_point():
        return _gram(other, one).mT
    total = one.new_zeros(len(one), one.shape[1], other.shape[1], dtype=torch.float64)
    for start in range(0, one.shape[2], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        ones = one[:, :, columns].double()
        total.baddbmm_(ones, (ones if other is one else other[:, :, columns].double()).mT)
    return total
