"""Buffers that share the clipping bound with the weights, such as BatchNorm's statistics.

A variance can change by hundreds where a weight changes by a hundredth. So a client gives buffers
only a share of the bound, and the server makes up for their short steps. The first comes before the
clip and the second after the noise, so the ε rests on neither.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.layout import MEAN, VARIANCE, Arrays, Layout

# The norm that buffers may always have, beside 1 for the weights.
_SHARE = 0.5
# Rounding must not take a reply that just fills the bound beyond it.
_NEARLY = 1 - 1e-5
# Statistics whose mean step is less of the bound than this were not held back by it.
_HELD_BACK = 0.1
# In standard deviations of the noise: a step that is no chance, and the least variance.
_DEVIATIONS = 2
_GREATEST_GAIN, _GREATEST_NORM = 2.0**30, 1e100
# Of a variance, what a gain must leave; and what one becomes that is not positive.
_KEPT, _LEAST_VARIANCE = 0.7, 1e-3


def weights_first(
    plan: PrivacyPlan, layout: Layout, start: Tensor, trained: Tensor, bound: float | None = None
) -> Tensor:
    """Return `trained`, with its buffers' change cut to what the weights leave, or their share."""
    weights, clipper = layout.parameter_places, plan.clipper
    if isinstance(weights, slice) or not _clips_updates(plan) or clipper.scope == "per_layer":
        return trained
    start, weights = start.to(trained.device, torch.float64), weights.to(trained.device)
    change, bound, order = trained - start, bound or clipper.bound, clipper.order
    of_weights = float(change[weights].norm(order))
    change[weights] = 0
    of_buffers = float(change.norm(order))
    left = bound * (1 - min(of_weights / bound, 1) ** order) ** (1 / order)
    allowed = max(_NEARLY * left, _SHARE * of_weights)
    if not allowed < of_buffers < math.inf or not allowed < _GREATEST_NORM:
        return trained
    # Cut value by value. Scaled together, one huge variance would leave the others nothing.
    powers = change[change != 0].abs().pow(order).sort().values
    below = torch.cat([powers.new_zeros(1), powers[:-1].cumsum(0)])
    counts = torch.arange(len(powers), 0, -1, device=powers.device)
    most = float(((allowed**order - below) / counts).max()) ** (1 / order)
    cut = (start + change.clamp(-most, most)).to(trained.dtype)
    cut[weights] = trained[weights]
    return cut


def with_positive_variances(layout: Layout, noised: Arrays) -> Arrays:
    """Return `noised` with its running variances above zero, for a server that only averages."""
    mended = list(noised)
    for slot in layout.slots:
        for entry in slot.entries if slot.statistic == VARIANCE else ():
            mended[entry] = _above(torch.tensor(noised[entry]), 0).numpy()
    return mended


class RunningStatistics:
    """Speeds up the server's steps of running statistics, which clipping holds back.

    Each value has a gain, which doubles while its steps keep their sign, as in Rprop.
    """

    def __init__(self, plan: PrivacyPlan, layout: Layout) -> None:
        self._plan = plan
        self._places = layout.places_of(MEAN, VARIANCE)
        self._is_variance = torch.isin(self._places, layout.places_of(VARIANCE))
        # Each has the sign of its latest step.
        self._gains = torch.zeros(len(self._places), dtype=torch.float64)

    def settle(self, stepped: Tensor, update: Tensor, bound: float, noise: float) -> None:
        """Amend `stepped`, to which `update` has been added once. `noise` is the std in that."""
        if not len(self._places):
            return
        plain, step = stepped[self._places].cpu(), update[self._places].cpu()
        noise = _DEVIATIONS * noise if math.isfinite(noise) else 0
        lags = step.norm(self._plan.clipper.order) > _HELD_BACK * bound
        goes_on = (step * self._gains > 0) & (step.abs() > noise) & lags
        doubled = (2 * self._gains.abs()).clamp(max=_GREATEST_GAIN)
        gains = doubled.where(goes_on & _clips_updates(self._plan), 1)
        self._gains = gains * step.sign()
        values = plain + (gains - 1) * step
        variances = _above(values.maximum(_KEPT * plain), noise)
        stepped[self._places] = variances.where(self._is_variance, values).to(stepped)

    def state(self) -> dict[str, Any]:
        return {"gains": self._gains} if len(self._places) else {}

    def restore(self, state: dict[str, Any]) -> None:
        self._gains = state.get("gains", torch.zeros_like(self._gains))


def _above(variances: Tensor, least: float) -> Tensor:
    """Raise `variances` to `least`. One near zero would scale its channel by pure noise."""
    variances = variances.clamp(min=least)
    return variances.where(variances > 0, _LEAST_VARIANCE)


def _clips_updates(plan: PrivacyPlan) -> bool:
    return plan.private and not plan.mechanism.clips_weights
