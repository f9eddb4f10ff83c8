"""From the guesses that were right to a lower bound on ε.

Both tests need the canaries' coins to be fair and independent, and the number of guesses to be
fixed beforehand. Neither assumes that the guesses are independent.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc, expit, ndtr, ndtri

from fl_dp.privacy.accounting import PrivacyLoss

# No number of canaries that can be run rules out an ε or a μ this large.
_BEYOND_REACH = 32.0
_HALVINGS = 25


@dataclass(frozen=True)
class Tally:
    canaries: int
    guesses: int
    correct: int


# From a tally, δ and the allowed chance of a false alarm to a lower bound on ε.
LowerBound = Callable[[Tally, float, float], float]


def steinke_bound(tally: Tally, delta: float, significance: float) -> float:
    """The test of Steinke, Nasr and Jagielski (2023), which holds for any mechanism."""
    # bdtrc(k, ...) is the chance of more than k: here of `correct` or more, then one fewer, ...
    thresholds = np.arange(tally.correct - 1, -2, -1)
    shortfalls = np.arange(1, tally.correct + 1)

    def ruled_out(epsilon: float) -> bool:
        # Pure ε allows no more than independent guesses, each right with odds e^ε.
        tails = bdtrc(thresholds, tally.guesses, expit(epsilon))
        # δ lets a few more be right, wherever that adds the most.
        gain = ((tails[1:] - tails[0]) / shortfalls).max(initial=0.0)
        return bool(tails[0] + 2 * tally.canaries * delta * gain <= significance)

    return _greatest(ruled_out)


def gaussian_bound(tally: Tally, delta: float, significance: float) -> float:
    """The f-DP test of Mahloujifar, Melis and Chaudhuri (2024), on Gaussian curves.

    It gives the ε of the weakest curve that it rules out. So it exceeds a claimed curve's ε just
    when that curve is refuted, but it bounds the true ε only if the true curve is Gaussian.
    """
    mu = _greatest(lambda mu: _rules_out_curve(tally, mu, significance))
    return PrivacyLoss(mu_squared=mu * mu).epsilon(delta)


def _rules_out_curve(tally: Tally, mu: float, significance: float) -> bool:
    """Suppose that so good a tally had the chance `significance`, and look for a contradiction.

    Flipping one coin turns a right guess into a wrong one, and the curve limits how much rarer
    that outcome can be. So each score forces some chance onto the score below it. The curve is
    ruled out if these chances add up to more than 1.
    """
    canaries, guesses = tally.canaries, tally.guesses
    # The least chance that a given canary is guessed right, or wrong, at the scores so far.
    right = significance * tally.correct / canaries
    wrong = significance * (guesses - tally.correct) / canaries
    for score in range(tally.correct - 1, -1, -1):
        forced = float(ndtr(ndtri(right) - mu)) - wrong
        if forced <= 0:
            return False
        right += forced * score / (guesses - score)
        wrong += forced
        if right + wrong > guesses / canaries:
            return True
    return False


def _greatest(ruled_out: Callable[[float], bool]) -> float:
    """The greatest value that is ruled out, rounded down, or 0."""
    low, high = 0.0, _BEYOND_REACH
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if ruled_out(middle) else (low, middle)
    return low
