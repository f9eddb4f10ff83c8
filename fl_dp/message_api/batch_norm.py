"""BatchNorm's running statistics, released as steps that take a fixed share of the bound.

A variance can change by thousands where a weight changes by a hundredth, so clipped as they are,
statistics leave the weights nothing. Each one's change is instead measured against the server's
value, and these steps are bounded apart. They then pass through the clip and the noise with the
weights, so the ε rests on nothing here.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fl_dp.learning.layout import Arrays, Layout
from fl_dp.privacy.clipping import Clipper
from fl_dp.privacy.plan import PrivacyPlan

# The greatest norm of all the steps together, in clipping bounds.
_SHARE = 0.5
# In one round a variance grows at most fourfold, and keeps at least a tenth.
_GREATEST_LIMIT, _LEAST_KEPT = 3.0, 0.1
# The noise that a statistic bears, in its units: in a round's mean, and in one of its releases.
_NOISE_IN_MEAN, _NOISE_IN_RELEASE = 0.1, 0.3
# How far the steps' squared norm must lie above that of noise alone, in standard deviations.
_DEVIATIONS = 2
_LEAST_VARIANCE = 1e-8


@dataclass(frozen=True)
class Statistics:
    """Which of a model's arrays are running statistics. Only public values decide that."""

    layout: Layout
    plan: PrivacyPlan
    # By place: the place of its layer's variance, which for a variance is its own.
    variances: dict[int, int]

    @classmethod
    def of(cls, layout: Layout, arrays: Arrays, plan: PrivacyPlan) -> "Statistics":
        """There are none where no update is clipped."""
        clips_updates = plan.private and not plan.mechanism.clips_weights
        pairs = _pairs(layout.names, arrays) if clips_updates else []
        released = {slot.entries[0] for slot in layout.slots}
        return cls(layout, plan, {at: pair[1] for pair in pairs for at in pair if at in released})

    @property
    def layout_of_steps(self) -> Layout:
        """For the server, which must neither optimise a step nor keep it positive."""
        slots = (
            replace(slot, name=f"{slot.name} (step)", is_buffer=True)
            if slot.entries[0] in self.variances
            else slot
            for slot in self.layout.slots
        )
        return replace(self.layout, slots=tuple(slots))

    def steps(
        self, start: Arrays, bound: float | None, *, averaged: bool, limit: float | None = None
    ) -> "Steps":
        """Steps are applied once `averaged` over a cohort, or else in each client's own release.

        A lower `limit` scales them up against their noise, and they need more rounds.
        """
        plan = self.plan
        clipper = plan.clipper if bound is None else replace(plan.clipper, bound=bound)
        values = sum(start[place].size for place in self.variances)
        full = _SHARE * clipper.bound / max(values, 1) ** (1 / clipper.order)
        cohort = plan.sampler.per_round if averaged else 1
        noise = plan.sum_noise_std(cohort, clipper.bound) / cohort if values else 0.0
        if math.isnan(noise):
            # A user's own noise need not state its std.
            noise = plan.noise * clipper.bound
        if limit is None:
            borne = _NOISE_IN_MEAN if averaged else _NOISE_IN_RELEASE
            limit = min(borne * full / noise, _GREATEST_LIMIT) if noise else _GREATEST_LIMIT
        return Steps(self, start, clipper, limit, full / limit, noise)


@dataclass(frozen=True)
class Steps:
    """One round's way from statistics to steps, and back. Other arrays pass as they are."""

    statistics: Statistics
    start: Arrays
    clipper: Clipper
    # The change, in their units, by which all the statistics together fill their share.
    limit: float
    # The step for a change of one unit, and the std of the noise on it when it is applied.
    scale: float
    noise: float

    @property
    def origin(self) -> Arrays:
        """`start`, with no step taken."""
        return self._without_steps(self.start)

    @property
    def terms(self) -> list[float]:
        """What a mod and a strategy must agree on. Nothing, without statistics."""
        variances = self.statistics.variances
        return [self.limit, *sorted(variances)] if variances else []

    def taken(self, trained: Arrays) -> Arrays:
        """`trained`, with steps in place of its statistics. It has yet to be clipped."""
        layout, arrays = self.statistics.layout, self._without_steps(trained)
        if not (places := self.statistics.variances):
            return arrays
        update = layout.flatten(arrays).double() - layout.flatten(self.origin)
        factors = self.clipper.clip(update, spare=True)[1].factors[0].expand(len(layout.slots))
        for place in places:
            change = (trained[place].astype(np.float64) - self.start[place]) / self._unit(place)
            arrays[place] = change.clip(-_GREATEST_LIMIT, _GREATEST_LIMIT) * self.scale
        steps = np.concatenate([arrays[place].ravel() for place in places])
        excess = np.linalg.norm(steps, self.clipper.order) / (_SHARE * self.clipper.bound)
        for slot, factor in zip(layout.slots, factors.tolist(), strict=True):
            if slot.entries[0] in places and factor:
                # A large update must not crowd out the steps either, so allow for its clip.
                arrays[slot.entries[0]] /= np.maximum(excess, 1) * factor
        return arrays

    def applied(self, released: Arrays) -> Arrays:
        """The reverse, for noised steps."""
        arrays, variances = list(released), self.statistics.variances
        steps = {place: released[place].astype(np.float64) for place in variances}
        moved = not self._look_like_noise(list(steps.values()))
        for place, step in steps.items():
            if not moved:
                arrays[place] = self.start[place]
            elif variances[place] == place:
                arrays[place] = self._unit(place) * np.maximum(1 + step / self.scale, _LEAST_KEPT)
            else:
                arrays[place] = self.start[place] + self._unit(place) * step / self.scale
        return arrays

    def _look_like_noise(self, steps: Arrays) -> bool:
        """Nothing would pull back the statistics of layers in eval mode, were noise to move them.

        Where even steps of half the limit would not stand out, none are taken for noise.
        """
        values = sum(step.size for step in steps)
        margin = _DEVIATIONS * math.sqrt(2 * values) * self.noise**2
        excess = sum(np.square(step).sum() for step in steps) - values * self.noise**2
        return bool(excess <= margin <= values * (self.limit * self.scale / 2) ** 2)

    def _unit(self, place: int) -> NDArray:
        """A variance is measured against itself, and a mean against its standard deviation."""
        at = self.statistics.variances[place]
        variance = np.maximum(self.start[at].astype(np.float64), _LEAST_VARIANCE)
        return variance if at == place else np.sqrt(variance)

    def _without_steps(self, arrays: Arrays) -> Arrays:
        places = self.statistics.variances
        return [np.zeros_like(a) if at in places else a for at, a in enumerate(arrays)]


def _pairs(names: tuple[str, ...], arrays: Arrays) -> list[tuple[int, int]]:
    """The places of each layer's mean and variance."""
    if all(name.isdecimal() for name in names):
        return [(at - 2, at - 1) for at in range(2, len(arrays)) if _is_counter(arrays, at)]
    places = {name: place for place, name in enumerate(names)}
    pairs = (
        (places.get(name.removesuffix("var") + "mean", place), place)
        for name, place in places.items()
        if name.endswith("running_var")
    )
    return [(mean, var) for mean, var in pairs if arrays[mean].shape == arrays[var].shape]


def _is_counter(arrays: Arrays, place: int) -> bool:
    """In a list, torch's BatchNorm is a scale and a shift, a mean, a variance and a counter.

    The first two may be absent. A server's arithmetic may have made a float of the last.
    """
    counter, variance = arrays[place], arrays[place - 1]
    vectors = 2 if counter.dtype.kind == "i" else 4
    if counter.shape or variance.ndim != 1 or place < vectors:
        return False
    before = arrays[place - vectors : place]
    alike = all(a.shape == variance.shape and a.dtype.kind == "f" for a in before)
    return alike and bool((variance > 0).all())
