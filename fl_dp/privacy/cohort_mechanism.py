"""The mechanism of `privatise`, for a whole cohort of which only the sum is ever seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.privacy.contributions import Contributions, Dense, clip_and_sum
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import draw_noise
from fl_dp.privacy.plan import PrivacyPlan


class CohortMechanism:
    """Takes updates chunk by chunk. The result is distributed as the sum of the replies."""

    def __init__(
        self,
        plan: PrivacyPlan,
        start: Sequence[Tensor],
        bound: float | None,
        diagnostics: Diagnostics,
    ) -> None:
        self._plan, self._diagnostics = plan, diagnostics
        self._clipper = plan.clipper if bound is None else replace(plan.clipper, bound=bound)
        self._start = [tensor.detach() for tensor in start]
        self._signal = self._start[0].new_zeros(sum(plan.clipper.sizes), dtype=torch.float64)
        self.weight = 0
        self.within_bound = 0

    def add(self, updates: Sequence[Contributions], examples: NDArray[np.int64]) -> None:
        """Some clients' updates, tensor by tensor. Only `dp=none` weights them by `examples`."""
        if self._plan.clips_weights:
            updates = self._as_weights(updates)
        weights = None if self._plan.private else torch.from_numpy(examples).to(self._signal)
        total, clipped = clip_and_sum(self._clipper, updates, weights)
        self._signal += total
        self.weight += len(examples) if weights is None else int(examples.sum())
        self.within_bound += int(clipped.within_bound.sum())
        self._diagnostics.observe(clipped)

    def release(self, clients: Sequence[int], round_number: int) -> Tensor:
        """The sum of the noised updates of `clients`, who must be those that were added."""
        plan, total = self._plan, self._signal
        self._diagnostics.add_signal(total)
        if plan.client_noise and plan.laplace:
            for client in clients:
                stream = plan.stream("noise", client, round_number)
                total += draw_noise(stream, plan.client_noise, total, laplace=True)
        elif plan.client_noise:
            # A sum of Gaussians is one Gaussian, and drawing each would cost more than training.
            stream = plan.stream("summed noise", 0, round_number)
            total += draw_noise(stream, plan.summed_client_noise(len(clients)), total)
        if plan.clips_weights:
            total -= len(clients) * torch.cat([t.reshape(-1) for t in self._start]).double()
        return total

    def _as_weights(self, updates: Sequence[Contributions]) -> list[Contributions]:
        stacks = [
            update.dense() + start for update, start in zip(updates, self._start, strict=True)
        ]
        finite = [stack.reshape(len(stack), -1).isfinite().all(dim=1) for stack in stacks]
        broken = ~torch.stack(finite).all(dim=0)
        self._diagnostics.non_finite += int(broken.sum())
        for stack, start in zip(stacks, self._start, strict=True):
            stack[broken] = start
        return [Dense(stack) for stack in stacks]
