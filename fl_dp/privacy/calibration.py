"""From an ε to the noise, or the number of releases, that meets it."""

import math
from bisect import bisect_right
from collections.abc import Callable

from scipy.optimize import brentq

from fl_dp.base.errors import InputError

_LEAST_NOISE = 1e-6
_MOST_NOISE = 1e9
# Five digits give up at most 0.02% of ε, and can be typed back in.
_DIGITS = 5


def least_noise(epsilon_at: Callable[[float], float], target: float) -> float:
    """Nearly the least noise with `epsilon_at(noise) <= target`; always one that meets it."""

    def excess(log_noise: float) -> float:
        epsilon = epsilon_at(math.exp(log_noise))
        return math.log(min(max(epsilon, 1e-300), 1e300) / target)

    high, step = 0.0, math.log(4)
    while excess(high) > 0:
        high += step
        if high > math.log(_MOST_NOISE):
            raise InputError(
                f"dp.target_epsilon={target:g} cannot be met with any noise up to "
                f"{_MOST_NOISE:g} times the bound. Raise it or dp.delta, or lower rounds."
            )
    low = high - step
    while excess(low) <= 0:
        high, low = low, low - step
        if low < math.log(_LEAST_NOISE):
            return _rounded_up(math.exp(high))
    noise = _rounded_up(math.exp(brentq(excess, low, high, xtol=2e-5)))
    nudge = 5e-5
    while epsilon_at(noise) > target:
        noise, nudge = _rounded_up(noise * (1 + nudge)), 2 * nudge
    return noise


def most_within(epsilon_after: Callable[[int], float], cap: float, most: int) -> int:
    """The greatest count up to `most` with `epsilon_after(count) <= cap`, which may be 0."""
    if not most or epsilon_after(1) > cap:
        return 0
    # Each figure may take a second, and ε is nearly a power of the count: interpolate in logs.
    within, beyond = 1, most + 1

    def excess(log_count: float) -> float:
        nonlocal within, beyond
        count = round(math.exp(log_count))
        epsilon = epsilon_after(count)
        if epsilon <= cap:
            within = max(within, count)
        else:
            beyond = min(beyond, count)
        return 0.0 if beyond - within <= 1 else math.log(min(max(epsilon, 1e-300), 1e300) / cap)

    if excess(math.log(most)) > 0:
        brentq(excess, 0.0, math.log(most), xtol=0.5 / most, disp=False)
    return within + bisect_right(range(within + 1, beyond), cap, key=epsilon_after)


def _rounded_up(noise: float) -> float:
    exponent = math.floor(math.log10(noise)) - _DIGITS + 1
    return float(f"{math.ceil(noise / 10.0**exponent)}e{exponent}")
