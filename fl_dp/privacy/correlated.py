"""Gaussian noise that a trusted server correlates across rounds, as in DP-FTRL.

The noise is S⁻¹Z, for independent normals Z and a lower-triangular Toeplitz strategy matrix S. The
whole run is then one Gaussian release of S times the rounds' sums, and its sensitivity follows from
S and from the rounds in which one client can take part. S is chosen from the config alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import scipy

from fl_dp.base.config.schema import Schedule, rate_left
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.noise import Gaussian, Participation, Sensitivity
from fl_dp.privacy.randomness import Floats

if TYPE_CHECKING:
    from torch import Tensor

_BUFFERS = 4
# A longer run is fitted by its beginning, and beyond the second as if its rate were constant.
_MOST_ROUNDS, _MOST_SCHEDULED_ROUNDS = 10_000, 500


@dataclass(frozen=True)
class Banded(Gaussian):
    """Correlated noise whose S has `bands` diagonals (Choquette-Choo et al. 2023).

    S has columns of norm at most 1. One client's never overlap while its rounds are at least
    `bands` apart, so the loss is that of independent noise. Unless `fitted`, S is the banded square
    root of the prefix sums (Kalinin and Lampert 2024).
    """

    bands: int
    fitted: tuple[float, ...] = ()

    def correlate(self, fresh: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Solve by forward substitution. The state is the last `bands` - 1 rows, newest first."""
        diagonal, *earlier = self.strategy_column.tolist()
        for weight, past in zip(earlier, state, strict=False):
            fresh.sub_(past, alpha=weight)
        noise = fresh / diagonal
        return noise, [noise, *state][: len(earlier)]

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        if participation.gap < self.bands:
            # Only a projection's simulation comes here. Overlapping columns add up at the worst.
            together = min(participation.releases, math.ceil(self.bands / participation.gap) * 2)
            participation = participation._replace(releases=participation.releases * together)
        return super().total_loss(multiplier, sensitivity, participation)

    @cached_property
    def strategy_column(self) -> Floats:
        weights = np.array(self.fitted) if self.fitted else square_root_column(self.bands)
        return np.asarray(weights / np.linalg.norm(weights))

    def vectors_kept(self, rounds: int) -> int:
        return min((len(self.fitted) or self.bands) - 1, rounds)


@dataclass(frozen=True)
class Buffered(Gaussian):
    """Buffered linear Toeplitz noise, or BLT (McMahan, Xu and Zhang 2024).

    S has the column c₀ = 1 and cₜ = Σᵢ ωᵢθᵢ^(t−1), and the state is a buffer for each i. One
    client's columns overlap, so μ is the norm of their sum over the multiplier, which is more than
    for as many independent releases.
    """

    # The decays θ, followed by as many scales ω.
    fitted: tuple[float, ...]
    rounds: int

    def __post_init__(self) -> None:
        decays, scales = self._parts
        # The sensitivity is proved for a column that is non-negative and never rises.
        if not (all(0 <= value <= 1 for value in self.fitted) and math.fsum(scales) <= 1):
            raise ValueError(f"Not a BLT whose column falls: θ={decays}, ω={scales}.")

    def correlate(self, fresh: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        decays, scales = self._parts
        buffers = state or [fresh.new_zeros(fresh.shape) for _ in decays]
        for scale, buffer in zip(scales, buffers, strict=True):
            fresh.sub_(buffer, alpha=scale)
        return fresh, [fresh.add(b, alpha=decay) for decay, b in zip(decays, buffers, strict=True)]

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        squared = _squared_sensitivity(self.fitted, participation)
        return PrivacyLoss(mu_squared=squared * (sensitivity.l2 / multiplier) ** 2)

    @property
    def releases_add_up(self) -> bool:
        return False

    @cached_property
    def strategy_column(self) -> Floats:
        return buffered_column(*self._parts, max(1, self.rounds))

    def vectors_kept(self, rounds: int) -> int:
        return len(self.fitted) // 2

    @property
    def _parts(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.fitted[: len(self.fitted) // 2], self.fitted[len(self.fitted) // 2 :]


def square_root_column(bands: int) -> Floats:
    steps = np.arange(1, bands)
    return np.cumprod(np.concatenate([[1.0], (2 * steps - 1) / (2 * steps)]))


def buffered_column(
    decays: Floats | tuple[float, ...], scales: Floats | tuple[float, ...], rounds: int
) -> Floats:
    return np.concatenate([[1.0], np.power(decays, np.arange(rounds - 1)[:, None]) @ scales])


def squared_sensitivity(column: Floats, releases: int, gap: int) -> float:
    """Return the squared norm of the sum of the worst client's columns of S.

    `column` has an entry a round, and must be non-negative and never rise. The worst client then
    takes part as early as it can: in rounds 0, gap, 2·gap and so on.
    """
    laps = np.concatenate([column, np.zeros(-len(column) % gap)]).reshape(-1, gap).cumsum(axis=0)
    if releases < len(laps):
        laps[releases:] -= laps[: len(laps) - releases].copy()
    return float(np.square(laps.reshape(-1)[: len(column)]).sum())


@lru_cache(maxsize=256)
def _squared_sensitivity(fitted: tuple[float, ...], participation: Participation) -> float:
    releases, rounds, gap = participation
    # A count of rounds that could not hold so many releases is not believed.
    rounds = max(rounds, releases)
    column, gap = Buffered(fitted, rounds).strategy_column, min(gap, rounds)
    if (releases - 1) * gap >= rounds:
        gap = max(1, (rounds - 1) // (releases - 1))
    return squared_sensitivity(column, releases, gap) * (1 + 1e-12)


# Fitting S. No guarantee depends on how good the fit is.


@dataclass(frozen=True)
class Workload:
    """The map from the rounds' sums to the models. Adam counts as momentum at its β₁."""

    rounds: int
    momentum: float
    schedule: Schedule = "constant"

    @property
    def horizon(self) -> int:
        return min(max(self.rounds, 2), _MOST_ROUNDS)

    def error(self, inverse: Floats) -> tuple[float, Floats]:
        """The models' mean variance if S⁻¹ has the column `inverse`, and its gradient by that."""
        momentum = ([1.0], [1.0, -self.momentum])
        steps, count = scipy.signal.lfilter(*momentum, inverse), len(inverse)
        if self._overlaps is None:
            sums, models = steps.cumsum(), np.arange(count, 0, -1)
            error, gradient = models @ sums**2, 2 * (models * sums)[::-1].cumsum()[::-1]
        else:
            gradient = 2 * self._overlaps @ steps
            error = steps @ gradient / 2
        return float(error) / count, scipy.signal.lfilter(*momentum, gradient[::-1])[::-1] / count

    @cached_property
    def _overlaps(self) -> Floats | None:
        """For two lags after a draw, how much of both steps later models hold, over all draws."""
        count = self.horizon
        if self.schedule == "constant" or count > _MOST_SCHEDULED_ROUNDS:
            return None
        rates = np.array([rate_left(self.schedule, done, count) for done in range(count)])
        later_models = count - np.maximum.outer(np.arange(count), np.arange(count))
        overlaps = np.outer(rates, rates) * later_models
        for lag in reversed(range(count - 1)):
            overlaps[lag, :-1] += overlaps[lag + 1, 1:]
        return overlaps


def inverse_of(column: Floats, rounds: int) -> Floats:
    return np.asarray(scipy.signal.lfilter([1.0], column, np.arange(rounds) == 0))


@lru_cache(maxsize=8)
def optimised_bands(workload: Workload, bands: int) -> tuple[float, ...]:
    """Fit the banded column with the least error. `Banded` scales it to a norm of 1."""
    rounds = workload.horizon
    start = square_root_column(min(bands, rounds))

    def log_error(tail: Floats) -> tuple[float, Floats]:
        column = np.concatenate([[1.0], tail])
        with np.errstate(all="ignore"):
            inverse = inverse_of(column, rounds)
            error, gradient = workload.error(inverse)
        if not error < 1e100:
            # An unstable inverse. The search steps back.
            return 1e3, tail - start[1:]
        # The inverse moves with a coefficient as minus its own square, shifted by that lag.
        by_lag = -scipy.signal.fftconvolve(
            gradient, scipy.signal.lfilter([1.0], column, inverse)[::-1]
        )[rounds:][: len(tail)]
        squared_norm = column @ column
        return np.log(error * squared_norm), by_lag / error + 2 * tail / squared_norm

    options = {"maxiter": 500, "ftol": 1e-12}
    found = scipy.optimize.minimize(
        log_error, start[1:], jac=True, method="L-BFGS-B", options=options
    )
    return (1.0, *found.x.tolist())


@lru_cache(maxsize=8)
def fitted_buffers(workload: Workload, releases: int, gap: int) -> tuple[float, ...]:
    """Fit BLT's decays and then its scales, for so many releases of one client."""
    rounds = workload.horizon

    def parts(free: Floats) -> tuple[Floats, Floats]:
        # The scales add up to less than 1, so the column never rises.
        return scipy.special.expit(free[:_BUFFERS]), scipy.special.softmax([*free[_BUFFERS:], 0])[
            :-1
        ]

    def log_error(free: Floats) -> float:
        decays, scales = parts(free)
        # The inverse is a BLT too, whose decays are these eigenvalues.
        roots = np.sqrt(scales)
        values, vectors = np.linalg.eigh(np.diag(decays) - np.outer(roots, roots))
        error, _ = workload.error(buffered_column(values, -np.square(roots @ vectors), rounds))
        column = buffered_column(decays, scales, rounds)
        return float(np.log(error * squared_sensitivity(column, releases, min(gap, rounds))))

    memories = np.log(np.geomspace(min(gap, rounds) + 1, 0.5, _BUFFERS))
    start = np.concatenate([memories, -memories / 2 - 1])
    found = scipy.optimize.minimize(
        log_error, start, method="L-BFGS-B", bounds=[(-20, 20)] * len(start)
    )
    return tuple(np.concatenate(parts(found.x)).tolist())
