"""Scores with 95% intervals, for sets too small to trust a single figure.

They allow for which examples were held out, and not for the noise or the seed of training.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from fl_dp.data.examples import AnyExamples
from fl_dp.learning.evaluation import Scores, scores_on
from fl_dp.learning.layout import Arrays
from fl_dp.learning.network import Network
from fl_dp.privacy.randomness import seeded_generator

_UPPER_QUANTILE = 0.975
# The jackknife leaves out each part in turn, so it suits any task at the cost of so many passes.
_PARTS = 20
_LEAST_EXAMPLES = 10
# The limits of the built-in scores.
_RANGES = dict.fromkeys(("accuracy", "balanced_accuracy", "auc", "f1"), (0.0, 1.0))
_RANGES |= {"rmse": (0.0, math.inf), "mae": (0.0, math.inf), "r2": (-math.inf, 1.0)}

Interval = list[float] | None


@dataclass(frozen=True)
class Estimate:
    """One model's scores on some examples."""

    scores: Scores
    # The scores without each part. Any model has the same parts of the same examples.
    without_parts: list[Scores]
    # The number of examples, if the accuracy is a share of those.
    trials: int | None

    def as_json(self) -> dict[str, Any]:
        return {**self.scores, "intervals": {name: self.interval(name) for name in self.scores}}

    def interval(self, name: str) -> Interval:
        value = self.scores[name]
        if name == "accuracy" and self.trials and value is not None:
            return wilson(value, self.trials)
        found = _jackknife(value, self._partial(name))
        low, high = _RANGES.get(name, (-math.inf, math.inf))
        # A user's own score may have one of those names, and other limits.
        if found is None or value is None or not low <= value <= high:
            return found
        return [max(found[0], low), min(found[1], high)]

    def lead_over(self, other: "Estimate", name: str) -> tuple[float | None, Interval]:
        """This score less the other's. Both met the same examples, which narrows the interval."""
        own, others = self.scores.get(name), other.scores.get(name)
        if own is None or others is None:
            return None, None
        found = _jackknife(own - others, self._partial(name) - other._partial(name))
        if found and name == "accuracy" and self.trials:
            # A continuity correction, or a handful of examples would settle it too readily.
            found = [found[0] - 1 / self.trials, found[1] + 1 / self.trials]
        return own - others, found

    def _partial(self, name: str) -> NDArray[np.float64]:
        return np.array([scores.get(name) for scores in self.without_parts], dtype=float)


def estimate(network: Network, arrays: Arrays, examples: AnyExamples, batch_size: int) -> Estimate:
    count = len(examples)
    scores, per_class = scores_on(network, arrays, examples, batch_size)
    parts = seeded_generator(0, "intervals").permutation(count) % _PARTS
    without_parts = [
        scores_on(network, arrays, examples[np.flatnonzero(parts != part)], batch_size)[0]
        for part in range(min(count, _PARTS) if count >= _LEAST_EXAMPLES else 0)
    ]
    one_label_each = sum(entry["examples"] for entry in per_class) == count
    return Estimate(scores, without_parts, count if one_label_each else None)


def wilson(share: float, trials: int) -> list[float]:
    """Wilson's (1927) interval, which holds up at few trials and near 0 or 1."""
    weight = float(ndtri(_UPPER_QUANTILE)) ** 2 / trials
    centre, reach = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return [max((centre - reach) / (1 + weight), 0.0), min((centre + reach) / (1 + weight), 1.0)]


def _jackknife(value: float | None, partial: NDArray[np.float64]) -> Interval:
    """None where the parts show no spread, or one of them takes the score with it."""
    if value is None or not len(partial) or not np.isfinite(partial).all():
        return None
    freedom = len(partial) - 1
    reach = float(stdtrit(freedom, _UPPER_QUANTILE) * math.sqrt(freedom) * partial.std())
    return [value - reach, value + reach] if 1e-12 * abs(value) < reach < math.inf else None
