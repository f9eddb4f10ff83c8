"""Clipping and summing many contributions at once: clients' updates, or examples' gradients.

A contribution is stacked along the first dimension, and never touches another before the sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_dp.privacy.clipping import Clipped, Clipper, norm_bounds

# How much of a squared norm may be allowance for rounding before the product is formed instead.
_MOST_SLACK = 0.02


@dataclass(frozen=True)
class Dense:
    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def norms(self, order: int) -> Tensor:
        return norm_bounds(self.values, order)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        weights, (values,) = _weighted_rows(factors, self.values)
        if values.dim() > 2 and not values.is_contiguous():
            # Sum in memory order, which spares a copy of a channels-last stack.
            order = sorted(range(1, values.dim()), key=values.stride, reverse=True)
            total = torch.tensordot(weights, values.permute(0, *order), dims=1)
            return total.permute(*map(order.index, sorted(order)))
        return torch.tensordot(weights, values, dims=1)


@dataclass(frozen=True)
class Factored:
    """Each contribution is the matrix leftᵀ·right, which is never formed. Made by `product`."""

    left: Tensor
    right: Tensor
    l2_bounds: Tensor

    def dense(self) -> Tensor:
        return self.left.mT @ self.right

    def norms(self, order: int) -> Tensor:
        return self.l2_bounds if order == 2 else norm_bounds(self.dense(), order)

    def weighted_sum(self, factors: Tensor) -> Tensor:
        weights, (left, right) = _weighted_rows(factors, self.left, self.right)
        return (left * weights[:, None, None]).flatten(0, 1).T @ right.flatten(0, 1)


Contributions = Dense | Factored


def product(left: Tensor, right: Tensor, right_gram: Tensor | None = None) -> Contributions:
    """The stack of leftᵀ·right, kept as factors when these give a tight bound on its norm.

    `right_gram` is right·rightᵀ, if the caller has it.
    """
    if left.shape[1] == 1:
        return Factored(left, right, _factor_norms(left) * _factor_norms(right))
    if right_gram is None:
        right_gram = right @ right.mT
    grams = left @ left.mT, right_gram
    terms = grams[0] * grams[1]
    squares = terms.sum(dim=2).double().sum(dim=1)
    # Rows can cancel, so the error scales with the sum of their norms and not with the result.
    mass = terms.diagonal(dim1=1, dim2=2).double().sqrt().sum(dim=1)
    length = left.shape[2] + right.shape[2] + 3 * left.shape[1] + 8
    slack = mass.square() * (length * torch.finfo(left.dtype).eps / 2)
    # Written so that an overflow, which gives NaN here, also takes the safe path.
    if not (slack <= _MOST_SLACK * squares).all() or not squares.isfinite().all():
        return Dense(left.mT @ right)
    # Tiny rows on one side can underflow to nothing, and hide huge ones on the other.
    row_norms = sum(gram.diagonal(dim1=1, dim2=2).double().sqrt().sum(dim=1) for gram in grams)
    hidden = (row_norms + left.shape[1]) * math.sqrt(length * torch.finfo(left.dtype).tiny)
    return Factored(left, right, (squares + slack).sqrt() + hidden)


def clip_and_sum(
    clipper: Clipper, tensors: Sequence[Contributions], weights: Tensor | None = None
) -> tuple[Tensor, Clipped]:
    """The flat float64 sum of the clipped contributions, given tensor by tensor."""
    clipped = clipper.scaling(torch.stack([t.norms(clipper.order) for t in tensors], dim=1))
    factors = clipped.factors if weights is None else clipped.factors * weights[:, None]
    sums = [t.weighted_sum(column) for t, column in zip(tensors, factors.T, strict=True)]
    return torch.cat([total.reshape(-1) for total in sums]).double(), clipped


def _factor_norms(factor: Tensor) -> Tensor:
    """Tiny values vanish when squared, which matters when the other factor is huge."""
    return norm_bounds(factor) + (factor.shape[2] * torch.finfo(factor.dtype).tiny) ** 0.5


def _weighted_rows(factors: Tensor, *stacks: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The factors in the stacks' precision, less the rows with a factor of 0: 0·NaN is NaN."""
    weights = factors.to(stacks[0].dtype)
    # A subnormal factor could round up by half.
    weights = torch.where(weights > factors, weights.nextafter(torch.zeros_like(weights)), weights)
    if weights.all():
        return weights, stacks
    kept = weights != 0
    return weights[kept], tuple(stack[kept] for stack in stacks)
