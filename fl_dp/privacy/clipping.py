"""Clipping: bounding one contribution by the rule of a `Clipper`.

Whatever goes in, what comes out is within the bound: one with NaN or infinity becomes zero.
Norms are bounded from above and factors are rounded down, so that rounding cannot pass the bound.
"""

import math
import sys
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fl_dp.privacy.sensitivity import Clipper

# In float64: the least normal number, and the least of all.
_TINY, _LEAST = sys.float_info.min, math.ulp(0.0)
_MOST_TERMS = 64


@dataclass(frozen=True)
class Clipped:
    """The factors that clip some contributions, with a row for each. All of it is private."""

    # A column for each tensor. A contribution that is not finite has zeros.
    factors: Tensor
    norms: Tensor

    @property
    def finite(self) -> Tensor:
        return self.norms.isfinite()

    @cached_property
    def within_bound(self) -> Tensor:
        return (self.factors == 1).all(dim=-1)


def scaling(clipper: Clipper, tensor_norms: Tensor) -> Clipped:
    """Find the factors from float64 upper bounds on the norms, with a column a tensor."""
    single = tensor_norms.shape[1] == 1
    totals = tensor_norms if single else _norms(tensor_norms, clipper.order, (1,))[:, None]
    # In NumPy, since there are few and torch takes longer to begin than this takes to end.
    wholes = totals.cpu().numpy()
    bounded = tensor_norms.cpu().numpy() if clipper.scope == "per_layer" else wholes
    with np.errstate(all="ignore"):
        factors = np.where(bounded > clipper.bound, 1 / bounded * clipper.bound, 1.0)
        # A subnormal factor has few digits, and could have been rounded up.
        factors = np.where(factors < _TINY, np.maximum(factors - _LEAST, 0), factors)
    kept = torch.from_numpy(np.where(np.isfinite(wholes), factors, 0.0)).to(totals.device)
    return Clipped(kept.expand_as(tensor_norms), totals[:, 0])


def clip(clipper: Clipper, vector: Tensor, *, spare: bool = False) -> tuple[Tensor, Clipped]:
    """Clip one flat contribution, in float64. A `spare` one may be written over."""
    vector = vector.to(torch.float64, copy=not spare)
    parts = vector.split(clipper.sizes) if clipper.scope == "per_layer" else (vector,)
    clipped = scaling(
        clipper, vector.new_tensor([[_norm_bound(part, clipper.order) for part in parts]])
    )
    factors = clipped.factors[0].tolist()
    if not any(factors):
        return vector.zero_(), clipped
    for part, factor in zip(parts, factors, strict=True):
        if factor != 1:
            part.mul_(factor)
    return vector, clipped


def _norm_bound(part: Tensor, order: int) -> float:
    # A dot product is the quickest way, where it does not overflow.
    if order == 2 and math.isfinite(norm := math.sqrt(part @ part)):
        return norm * _allowance(len(part), 2, part.dtype)
    return float(norm_bounds(part[None], order))


def norm_bounds(stacked: Tensor, order: int = 2) -> Tensor:
    """Bound the norm of each of `stacked` from above, in float64, allowing for rounding."""
    if stacked.dim() == 1:
        stacked = stacked[:, None]
    # Short sums in the tensor's own precision are fast, and their error is small and known.
    inner = tuple(range(min(2, stacked.dim() - 1), stacked.dim()))
    norms = _norms(stacked, order, inner)
    if norms.dim() > 1:
        norms = _norms(norms, order, (1,))
    terms = math.prod(stacked.shape[dim] for dim in inner)
    return norms * _allowance(terms, order, stacked.dtype)


def tight_bounds(rows: Tensor, order: int) -> Tensor:
    """Do as `norm_bounds` for a matrix, to 5e-6 in float32 however long its rows are."""
    # The allowance grows with the terms of a sum, so a long one is cut up.
    length = rows.shape[1]
    whole, short = length - length % _MOST_TERMS, []
    if whole:
        short.append(torch.linalg.vector_norm(rows.unfold(1, _MOST_TERMS, _MOST_TERMS), order, 2))
    if whole < length:
        short.append(torch.linalg.vector_norm(rows[:, whole:], order, 1, keepdim=True))
    joined = short[0] if len(short) == 1 else torch.cat(short, dim=1)
    norms = torch.linalg.vector_norm(joined, order, 1, dtype=torch.float64)
    allowance = _allowance(min(length, _MOST_TERMS), order, rows.dtype)
    bounds = norms.mul_(allowance * _allowance(joined.shape[1], order, norms.dtype))
    if math.isfinite(bounds.sum()):
        return bounds
    return torch.where(bounds.isinf(), norm_bounds(rows, order), bounds)


def rounded_inwards(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to a narrower type, rounding towards 0. A subnormal could otherwise nearly double."""
    if values.dtype == dtype:
        return values
    narrow = values.to(dtype)
    inner = narrow.nextafter(torch.zeros_like(narrow))
    return torch.where(narrow.to(values.dtype).abs() > values.abs(), inner, narrow)


def _allowance(terms: int, order: int, dtype: torch.dtype) -> float:
    """The factor that covers the rounding in a norm of so many terms."""
    return 1 + (terms / order + 4) * torch.finfo(dtype).eps


def _norms(values: Tensor, order: int, dims: tuple[int, ...]) -> Tensor:
    norms = torch.linalg.vector_norm(values, order, dims).double()
    if (overflowed := norms.isinf()).any():
        # Finite values can overflow when squared, so measure those against their largest.
        largest = values.abs().amax(dims, keepdim=True).double().clamp(min=1)
        scaled = torch.linalg.vector_norm(values / largest, order, dims) * largest.view_as(norms)
        norms = torch.where(overflowed, scaled, norms)
    return norms


@dataclass
class Diagnostics:
    """What a simulation notes about one round's clipping and noise. It is outside the guarantee.

    The norms are those of updates or, under `dp_sgd`, of examples' gradients.
    """

    norms: list[float] = field(default_factory=list)
    clipped: int = 0
    non_finite: int = 0
    # The sum of all that was clipped, before noise.
    signal: Tensor | None = None
    # Under `dp_sgd`, how many draws of noise went with it.
    steps: int = 0
    # Why an example's gradient was counted as zero.
    example_error: str = ""

    def observe(self, clipped: Clipped) -> None:
        norms = clipped.norms.tolist()
        finite = [norm for norm in norms if math.isfinite(norm)]
        self.norms += finite
        self.non_finite += len(norms) - len(finite)
        self.clipped += len(finite) - int(clipped.within_bound.sum())

    def add_signal(self, signal: Tensor) -> None:
        if self.signal is None:
            self.signal = signal.clone()
        else:
            self.signal += signal.to(self.signal.device)

    def merge(self, other: "Diagnostics") -> None:
        self.norms += other.norms
        self.clipped += other.clipped
        self.non_finite += other.non_finite
        self.steps += other.steps
        self.example_error = self.example_error or other.example_error
        if other.signal is not None:
            self.add_signal(other.signal)

    def columns(self, noise_std: float) -> dict[str, float | None]:
        """Summarise the round. `noise_std` is that of each value in the noised `signal`."""
        ratio = None
        if self.signal is not None and noise_std > 0:
            ratio = float(self.signal.double().norm()) / (noise_std * math.sqrt(len(self.signal)))
        return {
            "clipped_fraction": self.clipped / len(self.norms) if self.norms else None,
            "median_update_norm": float(np.median(self.norms)) if self.norms else None,
            "signal_to_noise": ratio,
        }
