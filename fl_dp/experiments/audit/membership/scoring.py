"""From the models' losses to each candidate's score, and from those to rates with intervals."""

import math
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from fl_dp.data.splits import Mask, Rows

Values = NDArray[np.float64]

RATES = (0.001, 0.01, 0.1)
_TINY = 1e-12


@dataclass(frozen=True)
class Guesses:
    """Which members, and which non-members, are taken for members at one false-positive rate."""

    rate: float
    members: Mask
    others: Mask


def evidence(target: Values, references: Values) -> Values:
    """Return the logarithm of RMIA's ratio for each row (Zarifzadeh et al. 2024).

    That is its likelihood in the attacked model over its mean one in the `references`, of which
    half have trained on it. Both are given as losses, and a likelihood is e to the minus loss,
    which for a classifier is the true class's chance. A row with a loss that is not finite gets 0.
    """
    with np.errstate(all="ignore"):
        ratios = math.log(len(references)) - target - scipy.special.logsumexp(-references, axis=0)
    return np.where(np.isfinite([target, *references]).all(axis=0), ratios, 0.0)


def fewest_pairs(rate: float) -> int:
    """Each half needs so many non-members that its highest score is that rare."""
    return 2 * (math.ceil(1 / rate) - 1)


def guesses_at(rate: float, scores: Values, halves: Mask) -> Guesses:
    """Judge each half of the pairs by a threshold from the other half's non-members alone."""
    members, others = scores.reshape(2, -1)
    thresholds = np.empty(len(halves))
    for half in (halves, ~halves):
        known = np.sort(others[~half])
        # A new score passes the k-th highest of n with a chance of at most k/(n + 1).
        thresholds[half] = known[-int(rate * (len(known) + 1))]
    return Guesses(rate, members > thresholds, others > thresholds)


def interval(hits: Mask, groups: Rows, confidence: float) -> tuple[float, float]:
    """Return Clopper and Pearson's interval for the share of `hits`.

    Those of one group may rise and fall together. They then count as so many independent ones as
    would give the variance between the groups (Korn and Graubard 1998).
    """
    share, size, tail = float(hits.mean()), float(len(hits)), (1 - confidence) / 2
    codes = np.unique(groups, return_inverse=True)[1]
    if (count := int(codes.max()) + 1) < 2:
        return 0.0, 1.0
    if count < len(hits):
        residuals = np.bincount(codes, hits - share) / size
        variance = float(np.square(residuals).sum()) * count / (count - 1)
        if variance > _TINY:
            size = min(size, share * (1 - share) / variance)
        size *= (scipy.stats.t.isf(tail, len(hits) - 1) / scipy.stats.t.isf(tail, count - 1)) ** 2
    found, missed = share * size, (1 - share) * size
    low = scipy.stats.beta.ppf(tail, found, missed + 1) if found else 0.0
    high = scipy.stats.beta.isf(tail, found + 1, missed) if missed else 1.0
    return float(low), float(high)


def likeness(references: Values, included: Mask, of_rows: Rows) -> float:
    """Return the p-value of members and non-members coming from one distribution.

    Kolmogorov and Smirnov's test compares their losses in the models that never saw them.
    """
    unseen = np.nan_to_num(references.mean(axis=0, where=~included), posinf=0, neginf=0)
    members, others = (np.bincount(of_rows, unseen) / np.bincount(of_rows)).reshape(2, -1)
    return float(scipy.stats.ks_2samp(members, others, method="asymp").pvalue)
