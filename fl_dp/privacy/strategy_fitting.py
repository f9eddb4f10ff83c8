"""The strategy matrix that leaves the least noise in what the server's optimiser accumulates.

It follows from the config alone. No guarantee depends on how good the fit is.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.optimize import minimize
from scipy.signal import fftconvolve, lfilter
from scipy.special import expit, softmax

from fl_dp.config.schedules import rate_left
from fl_dp.config.schema import Schedule
from fl_dp.privacy.correlated import buffered_column, square_root_column, squared_sensitivity
from fl_dp.privacy.randomness import Floats

_BUFFERS = 4
# A longer run is fitted by its beginning, and beyond the second as if its rate were constant.
_MOST_ROUNDS, _MOST_SCHEDULED_ROUNDS = 10_000, 500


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
        steps, count = lfilter(*momentum, inverse), len(inverse)
        if self._overlaps is None:
            sums, models = steps.cumsum(), np.arange(count, 0, -1)
            error, slopes = models @ sums**2, 2 * (models * sums)[::-1].cumsum()[::-1]
        else:
            slopes = 2 * self._overlaps @ steps
            error = steps @ slopes / 2
        return float(error) / count, lfilter(*momentum, slopes[::-1])[::-1] / count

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
    return np.asarray(lfilter([1.0], column, np.arange(rounds) == 0))


@lru_cache(maxsize=8)
def optimised_bands(workload: Workload, bands: int) -> tuple[float, ...]:
    """Of any norm: `Banded` scales it to 1."""
    rounds = workload.horizon
    start = square_root_column(min(bands, rounds))

    def log_error(tail: Floats) -> tuple[float, Floats]:
        column = np.concatenate([[1.0], tail])
        with np.errstate(all="ignore"):
            inverse = inverse_of(column, rounds)
            error, slopes = workload.error(inverse)
        if not error < 1e100:
            # An unstable inverse. The search steps back.
            return 1e3, tail - start[1:]
        # The inverse moves with a coefficient as minus its own square, shifted by that lag.
        by_lag = -fftconvolve(slopes, lfilter([1.0], column, inverse)[::-1])[rounds:][: len(tail)]
        squared_norm = column @ column
        return np.log(error * squared_norm), by_lag / error + 2 * tail / squared_norm

    options = {"maxiter": 500, "ftol": 1e-12}
    found = minimize(log_error, start[1:], jac=True, method="L-BFGS-B", options=options)
    return (1.0, *found.x.tolist())


@lru_cache(maxsize=8)
def fitted_buffers(workload: Workload, releases: int, gap: int) -> tuple[float, ...]:
    """BLT's decays and then its scales, for so many releases of one client."""
    rounds = workload.horizon

    def parts(free: Floats) -> tuple[Floats, Floats]:
        # The scales add up to less than 1, so the column never rises.
        return expit(free[:_BUFFERS]), softmax([*free[_BUFFERS:], 0])[:-1]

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
    found = minimize(log_error, start, method="L-BFGS-B", bounds=[(-20, 20)] * len(start))
    return tuple(np.concatenate(parts(found.x)).tolist())
