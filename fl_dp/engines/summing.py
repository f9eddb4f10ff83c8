"""A round in which clients are clipped part by part, and only their noised sum is formed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fl_dp.core.account import client_budget
from fl_dp.core.aggregator import Aggregator
from fl_dp.core.protocol import Request
from fl_dp.core.simulated import Disks, SimulatedClients
from fl_dp.learning.layout import Arrays
from fl_dp.machine import strict_float32
from fl_dp.privacy.cohort_mechanism import ClippedSum, CohortMechanism
from fl_dp.privacy.diagnostics import Diagnostics

Asked = tuple[Arrays, Request]
# Gives the result of each job of a round, in order.
Spread = Callable[[Asked, Sequence[Any]], Iterable[Any]]


class Parts(Protocol):
    """A way to train a cohort. No part may depend on another, or on the order of the parts."""

    def divided(self, present: list[int]) -> Sequence[Any]: ...

    def __call__(self, asked: Asked, part: Any, /) -> ClippedSum: ...


def in_turn(parts: Parts) -> Spread:
    return lambda asked, jobs: (parts(asked, job) for job in jobs)


@dataclass
class SummingEngine:
    clients: SimulatedClients
    parts: Parts
    spread: Spread
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        plan, network = self.clients.recipe.plan, self.clients.recipe.network
        request = strategy.open_round.request
        if client_budget(plan):
            present = [client for client in present if self._pays(client, strategy, disks)]
        if not present:
            return Diagnostics()
        mechanism = CohortMechanism(plan, request.clipping_norm, network.device)
        with strict_float32(network.device):
            for part in self.spread((strategy.arrays, request), self.parts.divided(present)):
                mechanism.add(part)
        total = mechanism.release(present, request.round, strategy.weights)
        strategy.receive_sum(present, total, mechanism.weight, mechanism.within_bound)
        return mechanism.diagnostics

    def _pays(self, client: int, strategy: Aggregator, disks: Disks) -> bool:
        refusal = self.clients.charge(client, strategy.arrays, strategy.open_round.request, disks)
        if refusal is not None:
            strategy.receive(client, refusal)
        return refusal is None
