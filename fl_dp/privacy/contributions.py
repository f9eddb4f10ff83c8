"""Clipping and summing many contributions at once: clients' updates, or examples' gradients.

One tensor's contributions are stacked along the first dimension, in one of five forms. Each form
bounds their `norms` from above, and gives their `weighted_sum` under some `Factors`. A contribution
never touches another before that sum, and how it is measured follows from its own values and shape
alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.privacy.clipping import Clipped, norm_bounds, rounded_inwards, scaling, to_host
from fl_dp.privacy.products import summed_outer_products
from fl_dp.privacy.randomness import Floats
from fl_dp.privacy.sensitivity import Clipper

# How much of a squared norm may be allowance for rounding before the product is formed instead.
_MOST_SLACK = 0.02
# Beside a larger factor, the other one could be subnormal when scaled, and so be rounded up.
_GREATEST_FACTOR = 1e12
# An example whose products cancel further, or whose factors are larger, is summed in float64.
_MOST_CANCELLING, _GREATEST_SEQUENCE_FACTOR = 64, 1e12
_COLUMNS_AT_ONCE = 4096
_FLOAT64 = torch.finfo(torch.float64)


def clip_and_sum(
    clipper: Clipper,
    tensors: Sequence["Contributions"],
    weights: Floats | None = None,
    onto: Tensor | None = None,
) -> tuple[Tensor, Clipped]:
    """Clip the contributions, given tensor by tensor, and return their flat float64 sum.

    It is added `onto` an earlier sum in place, which spares a large model two copies.
    """
    clipped = scaling(clipper, np.array([t.norms(clipper.order) for t in tensors]).T)
    with np.errstate(under="ignore"):
        columns = clipped.factors.T if weights is None else clipped.factors.T * weights
    sums = (
        t.weighted_sum(factors, clipper.order).reshape(-1)
        for t, factors in zip(tensors, cycle(map(Factors, columns)))
    )
    if onto is None:
        return torch.cat(list(sums)).double(), clipped
    for earlier, total in zip(onto.split(clipper.sizes), sums, strict=True):
        earlier += total
    return onto, clipped


class Factors:
    """A factor for each of a stack's contributions. Tensors that share them convert them once."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self._converted: dict[Any, tuple[Tensor, Tensor | None]] = {}

    def for_rows(self, dtype: torch.dtype, *stacks: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return them in `dtype` and the `stacks`, less rows with a factor of 0: 0·NaN is NaN."""
        device = stacks[0].device
        if (dtype, device) not in self._converted:
            narrow = rounded_inwards(torch.from_numpy(self.values.copy()), dtype)
            kept = None if narrow.all() else narrow.nonzero()[:, 0].to(device)
            weights = narrow.to(device)
            self._converted[dtype, device] = weights if kept is None else weights[kept], kept
        weights, kept = self._converted[dtype, device]
        return weights, stacks if kept is None else [stack[kept] for stack in stacks]


@dataclass(frozen=True)
class Dense:
    """Contributions that are held whole."""

    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def norms(self, order: int) -> Floats:
        return norm_bounds(self._flat, order)

    def weighted_sum(self, factors: Factors, order: int) -> Tensor:
        weights, (flat,) = factors.for_rows(self.values.dtype, self._flat)
        if self.values.dim() == 2:
            return weights @ flat
        total = (weights @ flat).view([self.values.shape[axis] for axis in self._axes])
        return total.permute([self._axes.index(axis) for axis in sorted(self._axes)])

    @cached_property
    def _axes(self) -> list[int]:
        return sorted(range(1, self.values.dim()), key=self.values.stride, reverse=True)

    @cached_property
    def _flat(self) -> Tensor:
        """In memory order, which spares a copy of a channels-last or transposed stack."""
        if self.values.dim() == 2:
            return self.values
        return self.values.permute(0, *self._axes).reshape(len(self.values), -1)


@dataclass(frozen=True)
class Ghost:
    """Contributions that are each a matrix leftᵀ·right, held as the two factors. Made by `product`.

    This is ghost clipping (Goodfellow 2015; Li, Tramèr, Liang and Hashimoto 2022). Only the
    `unsafe` ones are multiplied out, since their factors do not bound them tightly.
    """

    left: Tensor
    right: Tensor
    l2_bounds: Floats
    unsafe: NDArray[np.bool_]

    def dense(self) -> Tensor:
        return self.left.mT @ self.right

    def norms(self, order: int) -> Floats:
        if order != 2:
            return self._whole.norms(order)
        bounds = self.l2_bounds.copy()
        if self._any_unsafe:
            bounds[self.unsafe] = self._unsafe_ones.norms(2)
        return bounds

    def weighted_sum(self, factors: Factors, order: int) -> Tensor:
        """Sums what `norms(order)` measured: where rows cancel, two ways of rounding differ."""
        if order != 2:
            return self._whole.weighted_sum(factors, order)
        of_safe = Factors(factors.values * ~self.unsafe) if self._any_unsafe else factors
        weights, (left, right) = of_safe.for_rows(self.left.dtype, self.left, self.right)
        scaled = left * weights.view(-1, 1, 1)
        total = summed_outer_products(scaled.flatten(0, 1), right.flatten(0, 1))
        if self._any_unsafe:
            total += self._unsafe_ones.weighted_sum(Factors(factors.values[self.unsafe]), order)
        return total

    @cached_property
    def _any_unsafe(self) -> bool:
        return bool(self.unsafe.any())

    @cached_property
    def _whole(self) -> Dense:
        return Dense(self.dense())

    @cached_property
    def _unsafe_ones(self) -> Dense:
        unsafe = torch.from_numpy(self.unsafe)
        return Dense(self.left[unsafe].mT @ self.right[unsafe])


@np.errstate(all="ignore")
def product(left: Tensor, right: Tensor, right_gram: Tensor | None = None) -> Ghost:
    """Stack the products leftᵀ·right, with bounds on their norms from the factors' Gram matrices.

    `right_gram` is right·rightᵀ, if the caller has it.
    """
    if left.shape[1] == 1:
        lefts, rights = _factor_norms(left), _factor_norms(right)
        return Ghost(left, right, lefts * rights, ~(lefts + rights <= _GREATEST_FACTOR))
    if right_gram is None:
        right_gram = right @ right.mT
    grams = left @ left.mT, right_gram
    terms = grams[0] * grams[1]
    diagonals = (each.diagonal(dim1=1, dim2=2) for each in (terms, *grams))
    by_row = to_host(torch.stack([terms.sum(dim=2), *diagonals]))
    squares, (mass, *sides) = by_row[0].sum(axis=1), np.sqrt(by_row[1:]).sum(axis=2)
    length = left.shape[2] + right.shape[2] + 3 * left.shape[1] + 8
    # Rows can cancel, so the error scales with the sum of their norms and not with the result.
    slack = mass**2 * (length * torch.finfo(left.dtype).eps / 2)
    # Tiny rows on one side can underflow to nothing, and hide large ones on the other.
    row_norms = sum(sides)
    hidden = (row_norms + left.shape[1]) * math.sqrt(length * torch.finfo(left.dtype).tiny)
    # Written so that an overflow, which gives NaN or infinity here, is unsafe too.
    safe = (slack <= _MOST_SLACK * squares) & np.isfinite(squares) & (row_norms <= _GREATEST_FACTOR)
    return Ghost(left, right, np.sqrt(squares + slack) + hidden, ~safe)


class Use(NamedTuple):
    """The gradient leftᵀ·right, by (example, position). Whole numbers stand for one-hot rows."""

    left: Tensor
    right: Tensor


class SequenceGhost:
    """Gradients that are sums of outer products, one for each position of each use of a weight.

    Their norms follow from Gram matrices (Li, Tramèr, Liang and Hashimoto 2022), whose cross terms
    cover tied embeddings. Those are taken in float64, so the bound is tight for long sequences too.
    """

    def __init__(self, uses: Sequence[Use], rows: int) -> None:
        self._uses, self._rows = uses, rows

    def dense(self) -> Tensor:
        right = self._uses[0].right
        return torch.stack([self._sum(alone, right.dtype) for alone in np.eye(len(right))])

    def norms(self, order: int) -> Floats:
        if order != 2:
            raise ValueError("Gram matrices give only the L2 norm.")
        return self._measures[0]

    def weighted_sum(self, factors: Factors, order: int) -> Tensor:
        narrow = self._measures[1]
        total = self._sum(factors.values * narrow, self._uses[0].right.dtype)
        if (wide := factors.values * ~narrow).any():
            return total + self._sum(wide, torch.float64)
        return total

    @cached_property
    @np.errstate(all="ignore")
    def _measures(self) -> tuple[Floats, NDArray[np.bool_]]:
        """A bound on each norm, and whether the example is summed in its own precision."""
        right = self._uses[0].right
        squares, mass, factors = np.zeros((3, len(right)))
        for place, one in enumerate(self._uses):
            for other in self._uses[place:]:
                lefts, rights = _gram(one.left, other.left), _gram(one.right, other.right)
                squares += to_host((lefts * rights).sum(dim=(1, 2))) * (1 if other is one else 2)
                if other is one:
                    norms = [np.sqrt(to_host(g.diagonal(dim1=1, dim2=2))) for g in (lefts, rights)]
                    mass += (norms[0] * norms[1]).sum(axis=1)
                    factors += (norms[0] + norms[1]).sum(axis=1)
        positions = sum(use.right.shape[1] for use in self._uses)
        terms = self._rows + right.shape[2] + positions**2 + 8
        # Products can cancel, so each error scales with the sum of their norms, the mass.
        roots = np.sqrt(squares + mass**2 * (terms * _FLOAT64.eps))
        narrow = (mass <= _MOST_CANCELLING * roots) & (factors <= _GREATEST_SEQUENCE_FACTOR)
        unit = np.where(narrow, torch.finfo(right.dtype).eps, _FLOAT64.eps) / 2
        # Tiny rows on one side can underflow to nothing, and hide large ones on the other.
        hidden = (factors + positions) * math.sqrt(terms * _FLOAT64.tiny)
        # The rounding of a sum grows as the root of its terms (Higham and Mary 2019).
        return roots + (math.sqrt(positions) + 2) * unit * mass + hidden, narrow

    def _sum(self, values: Floats, dtype: torch.dtype) -> Tensor:
        factors, like = Factors(values), self._uses[0].right
        total = like.new_zeros(self._rows, like.shape[2], dtype=dtype)
        for use in self._uses:
            weights, (left, right) = factors.for_rows(dtype, *use)
            scaled = (right.to(dtype) * weights.view(-1, 1, 1)).flatten(0, 1)
            if left.is_floating_point():
                total += summed_outer_products(left.flatten(0, 1).to(dtype), scaled)
            else:
                total.index_add_(0, left.flatten(), scaled)
        return total


@dataclass(frozen=True)
class Sparse:
    """Contributions that are mostly zeros, as the rows of a SciPy array. Made by `of`."""

    values: Any

    @classmethod
    def of(cls, values: Any) -> "Sparse":
        # Two entries at one place would be measured apart, and summed together.
        values.sum_duplicates()
        return cls(values)

    def dense(self) -> Tensor:
        return torch.from_numpy(self.values.toarray())

    def norms(self, order: int) -> Floats:
        if order != 2:
            raise ValueError("Sparse contributions have only the L2 norm.")
        return self._l2_bounds

    def weighted_sum(self, factors: Factors, order: int) -> Tensor:
        # 0·NaN is NaN, so a row without weight is left out.
        kept = factors.values != 0
        rows = self.values if kept.all() else self.values[kept]
        return torch.from_numpy(factors.values[kept] @ rows)

    @cached_property
    def _l2_bounds(self) -> Floats:
        values, terms = self.values, np.diff(self.values.indptr)
        squares = np.bincount(np.arange(len(terms)).repeat(terms), values.data**2, len(terms))
        return np.asarray(np.sqrt(squares) * (1 + (terms + 4) * _FLOAT64.eps))


@dataclass(frozen=True)
class Placed:
    """Contributions that fill the `place` of one among several `parts`, and are 0 elsewhere."""

    within: "Contributions"
    place: int
    parts: int

    def dense(self) -> Tensor:
        return self._padded(self.within.dense().flatten(1))

    def norms(self, order: int) -> Floats:
        return self.within.norms(order)

    def weighted_sum(self, factors: Factors, order: int) -> Tensor:
        return self._padded(self.within.weighted_sum(factors, order).flatten())

    def _padded(self, values: Tensor) -> Tensor:
        width, after = values.shape[-1], self.parts - 1 - self.place
        return torch.nn.functional.pad(values, (width * self.place, width * after))


Contributions = Dense | Ghost | SequenceGhost | Sparse | Placed


class Weighted(list[Contributions]):
    """Examples' gradients, tensor by tensor, of which each counts by a share once it is clipped.

    An example's share must follow from its own unit and public values alone.
    """

    def __init__(self, tensors: Sequence[Contributions], shares: Tensor) -> None:
        super().__init__(tensors)
        # Whatever they were, none takes a gradient beyond the bound.
        self.shares = to_host(shares.double().nan_to_num(0).clamp(0, 1))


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


def _factor_norms(factor: Tensor) -> Floats:
    """Tiny values vanish when squared, which matters when the other factor is huge."""
    vanished = math.sqrt(factor.shape[2] * torch.finfo(factor.dtype).tiny)
    return norm_bounds(factor[:, 0], 2) + vanished
