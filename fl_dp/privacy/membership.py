"""What a guarantee allows an attack that tells members from others of the same distribution."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fl_dp.privacy.guarantee import Guarantee, Unit

_NESTED: tuple[Unit, ...] = ("example", "person", "client")


def is_inside(part: Unit, whole: Unit) -> bool:
    """Whether one `whole` may hold several of `part`. A person is taken to be at one client."""
    return _NESTED.index(part) < _NESTED.index(whole)


def most_found(
    guarantee: Guarantee, attacked: Unit, false_positive_rates: ArrayLike
) -> NDArray[np.float64] | None:
    """Return the greatest share of members that an attack can find, or None if nothing bounds it.

    Another draw could stand in a member's place, so the two cases differ by a replacement. Under
    `zero_out` that is two steps, from the member to a zero and on to the other, and so the curve
    applies twice (group privacy; Dong, Roth and Su 2022). To replace a part of a unit is to replace
    the unit. A group of any size has no bound.
    """
    if math.isinf(guarantee.epsilon) or is_inside(guarantee.unit, attacked):
        return None
    assert guarantee.loss is not None
    curves = []
    for loss in guarantee.clients.bounds() if guarantee.clients else [guarantee.loss]:
        curve = loss.true_positive_rate(false_positive_rates)
        if guarantee.relation == "zero_out":
            curve = loss.true_positive_rate(curve)
        curves.append(curve)
    return np.asarray(np.max(curves, axis=0))
