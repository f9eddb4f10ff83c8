"""Clipping: bounding one contribution by the rule of a `Clipper`.

Whatever goes in, what comes out is within the bound: one with NaN or infinity becomes zero.
Norms are bounded from above and factors are rounded down, so that rounding cannot pass the bound.
Both are NumPy arrays: they are few, and torch takes longer to begin than NumPy takes to end.
"""

import math
import sys
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from fl_dp.privacy.randomness import Floats
from fl_dp.privacy.sensitivity import Clipper

# In float64: the least normal number, and the least of all.
_TINY, _LEAST = sys.float_info.min, math.ulp(0.0)
_EPSILON = sys.float_info.epsilon
_MOST_TERMS = 64


@dataclass(frozen=True)
class Clipped:
    """The factors that clip some contributions, with a row for each. All of it is private."""

    # A column for each part that is clipped by itself. A contribution that is not finite has zeros.
    factors: Floats
    norms: Floats

    @property
    def finite(self) -> NDArray[np.bool_]:
        return np.isfinite(self.norms)

    @cached_property
    def within_bound(self) -> NDArray[np.bool_]:
        return np.asarray((self.factors == 1).all(axis=1))


@np.errstate(all="ignore")
def scaling(clipper: Clipper, tensor_norms: Floats) -> Clipped:
    """Find the factors from upper bounds on the norms, with a column a tensor."""
    wholes, tensors = tensor_norms, tensor_norms.shape[1]
    if tensors > 1:
        # Unlike a sum of squares, hypot does not overflow on the way.
        joined = np.hypot if clipper.order == 2 else np.add
        wholes = joined.reduce(wholes, axis=1, keepdims=True) * (1 + tensors * _EPSILON)
    bounded = tensor_norms if clipper.scope == "per_layer" else wholes
    factors = np.where(bounded > clipper.bound, 1 / bounded * clipper.bound, 1.0)
    if not factors.min(initial=1) >= _TINY or not math.isfinite(wholes.max(initial=0)):
        # A subnormal factor has few digits, and could have been rounded up.
        factors = np.where(factors < _TINY, np.maximum(factors - _LEAST, 0), factors)
        factors = np.where(np.isfinite(wholes), factors, 0.0)
    return Clipped(factors, wholes[:, 0])


def clip(clipper: Clipper, vector: Tensor, *, spare: bool = False) -> tuple[Tensor, Clipped]:
    """Clip one flat contribution, in float64. A `spare` one may be written over."""
    vector = vector.to(torch.float64, copy=not spare)
    parts = vector.split(clipper.sizes) if clipper.scope == "per_layer" else (vector,)
    clipped = scaling(clipper, np.array([[_norm_bound(part, clipper.order) for part in parts]]))
    factors = clipped.factors[0].tolist()
    if not any(factors):
        return vector.zero_(), clipped
    for part, factor in zip(parts, factors, strict=True):
        if factor != 1:
            part.mul_(factor)
    return vector, clipped


def _norm_bound(part: Tensor, order: int) -> float:
    # A dot product is the quickest way, where it does not overflow.
    if order == 2 and math.isfinite(norm := math.sqrt(part.dot(part))):
        return norm * _allowance(len(part), 2, part.dtype)
    return float(norm_bounds(part[None], order)[0])


@np.errstate(all="ignore")
def norm_bounds(rows: Tensor, order: int) -> Floats:
    """Bound the norm of each of `rows` from above, to 5e-6 in float32 however long they are."""
    length, measured = rows.shape[1], rows
    # A CPU is slow to convert long rows, so it first takes short sums in their own precision.
    if rows.is_cpu and length > _MOST_TERMS:
        whole = length - length % _MOST_TERMS
        measured = vector_norm(rows.unfold(1, _MOST_TERMS, _MOST_TERMS), order, 2)
        if whole < length:
            measured = torch.cat([measured, rows[:, whole:]], dim=1)
    norms = to_host(vector_norm(measured, order, 1, dtype=torch.float64))
    if (overflowed := np.isinf(norms)).any():
        # Finite values can overflow when squared, so measure those against their largest.
        large = rows[torch.from_numpy(overflowed)].double()
        largest = large.abs().amax(1, keepdim=True)
        norms[overflowed] = to_host(vector_norm(large / largest, order, 1) * largest[:, 0])
    short = _allowance(min(length, _MOST_TERMS), order, rows.dtype)
    return norms * (short * _allowance(length, order, torch.float64))


def to_host(values: Tensor) -> Floats:
    return values.detach().cpu().double().numpy()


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
        self.clipped += len(finite) - int(np.count_nonzero(clipped.within_bound))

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
