"""The mechanism of `privatise`, for a whole cohort of which only the sum is ever seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.privacy.clipping import Clipped
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import NoisySum, clipped_contribution
from fl_dp.privacy.plan import PrivacyPlan


@dataclass(frozen=True)
class ClippedSum:
    """Some clients' contributions, each clipped, and not yet noised. It is private."""

    total: Tensor
    weight: int
    within_bound: float
    diagnostics: Diagnostics


def forms_updates(plan: PrivacyPlan) -> bool:
    """Whether to allow memory for each whole update, where ghost clipping may not serve."""
    return plan.clipper.order != 2 or plan.mechanism.clips_weights


def clip_stack(
    plan: PrivacyPlan,
    start: Sequence[Tensor],
    updates: Sequence[Contributions],
    examples: NDArray[np.int64],
    bound: float | None,
) -> ClippedSum:
    """Some clients' updates, tensor by tensor. Only `dp=none` weights them by `examples`."""
    diagnostics, total = Diagnostics(), NoisySum(plan, bound)
    if plan.mechanism.clips_weights:
        updates = _as_weights(start, updates, diagnostics)
    weights = None if plan.private else torch.tensor(examples).to(start[0].device, torch.float64)
    clipped = total.add_many(updates, weights)
    diagnostics.observe(clipped)
    weight = len(examples) if plan.private else int(examples.sum())
    return ClippedSum(total.signal, weight, _count(plan, clipped), diagnostics)


def clip_one(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, examples: int, bound: float | None
) -> ClippedSum:
    """One client's flat weights, clipped just as it would clip them itself."""
    contribution, clipped = clipped_contribution(plan, start, trained, bound)
    diagnostics, weight = Diagnostics(), 1 if plan.private else examples
    diagnostics.observe(clipped)
    total = contribution.signal if weight == 1 else contribution.signal * weight
    return ClippedSum(total, weight, _count(plan, clipped), diagnostics)


def _count(plan: PrivacyPlan, clipped: Clipped) -> float:
    """How many updates adaptive clipping takes to be within the bound."""
    if not plan.zero_updates_abstain:
        return int(clipped.within_bound.sum())
    is_zero = (clipped.norms == 0) | ~clipped.finite
    return float(torch.where(is_zero, 0.5, clipped.within_bound.double()).sum())


class CohortMechanism:
    """Takes clipped sums one by one. The result is distributed as the sum of the replies."""

    def __init__(self, plan: PrivacyPlan, bound: float | None, device: torch.device) -> None:
        self._plan = plan
        self._sum = NoisySum.empty(plan, device, bound)
        self.diagnostics = Diagnostics()
        self.weight = 0
        self.within_bound = 0.0

    def add(self, part: ClippedSum) -> None:
        self._sum.add_clipped(part.total)
        self.weight += part.weight
        self.within_bound += part.within_bound
        self.diagnostics.merge(part.diagnostics)

    def release(self, clients: Sequence[int], round_number: int, start: Tensor) -> Tensor:
        """The sum of the noised updates of `clients`, who must be those that were added."""
        plan = self._plan
        self.diagnostics.add_signal(self._sum.signal)
        if plan.noise_adds_up:
            # A sum of Gaussians is one Gaussian, and drawing each would cost more than training.
            scale = plan.client_noise * math.sqrt(len(clients))
            total = self._sum.release(scale, [plan.stream("summed noise", 0, round_number)])
        else:
            streams = (plan.stream("noise", client, round_number) for client in clients)
            total = self._sum.release(plan.client_noise, streams)
        if plan.mechanism.clips_weights:
            total -= len(clients) * start.to(total)
        return total


def _as_weights(
    start: Sequence[Tensor], updates: Sequence[Contributions], diagnostics: Diagnostics
) -> list[Contributions]:
    stacks = [update.dense() + first for update, first in zip(updates, start, strict=True)]
    finite = [stack.reshape(len(stack), -1).isfinite().all(dim=1) for stack in stacks]
    broken = ~torch.stack(finite).all(dim=0)
    diagnostics.non_finite += int(broken.sum())
    for stack, first in zip(stacks, start, strict=True):
        stack[broken] = first
    return [Dense(stack) for stack in stacks]
