"""The trusted server's part under central trust: clip again, add noise, adapt the bound."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fl_dp.privacy.clipping import Clipper
from fl_dp.privacy.combinations import GREATEST_SCALE, LEAST_BOUND
from fl_dp.privacy.mechanism import NoisySum, noised
from fl_dp.privacy.noise import Gaussian
from fl_dp.privacy.plan import PrivacyPlan


class Curator:
    def __init__(self, plan: PrivacyPlan) -> None:
        self._plan = plan
        self.clipper: Clipper = plan.clipper
        # What correlated noise keeps from earlier rounds. It is secret.
        self._noise_state: list[Tensor] = []

    def noised_mean(self, total: Tensor, round_number: int) -> Tensor:
        """`total` is the sum of clipped updates. The divisor is fixed, so it reveals no count."""
        plan = self._plan
        scale = plan.server_noise(self.clipper.bound)
        stream = plan.stream("server noise", 0, round_number)
        # A checkpoint's is on the CPU.
        self._noise_state = [vector.to(total.device) for vector in self._noise_state]
        total = NoisySum(plan, total=total).release(scale, [stream], self._noise_state)
        return total / self._plan.sampler.per_round

    def adapt(self, within_bound: float, replies: int, round_number: int) -> None:
        """Move the bound towards the target quantile of norms, after the round's noise is drawn.

        The geometric update of Andrew, Thakkar, McMahan and Ramaswamy 2021.
        """
        settings = self._plan.dp.adaptive
        if not settings.enabled:
            return
        # Centred bits: each client adds ½ or -½, and one that is absent 0.
        exact = torch.tensor([within_bound - replies / 2], dtype=torch.float64)
        stream = self._plan.stream("count", 0, round_number)
        count = float(noised(Gaussian(), stream, self._plan.count_noise, exact))
        fraction = min(max(0.5 + count / self._plan.sampler.per_round, -1.0), 2.0)
        bound = self.clipper.bound * math.exp(-settings.lr * (fraction - settings.quantile))
        self.clipper = replace(self.clipper, bound=min(max(bound, LEAST_BOUND), GREATEST_SCALE))

    def state(self) -> dict[str, Any]:
        return {"bound": self.clipper.bound, "history": list(self._noise_state)}

    def restore(self, state: dict[str, Any]) -> None:
        self.clipper = replace(self.clipper, bound=state["bound"])
        self._noise_state = list(state["history"])
