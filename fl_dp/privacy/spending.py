"""The log of releases from which ε follows: as it really happened, and as it is planned."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fl_dp.privacy.calibration import most_within

if TYPE_CHECKING:
    from fl_dp.privacy.plan import PrivacyPlan


@dataclass
class SpendingLog:
    # For each client: the releases that the server saw, alone or in a sum.
    releases: NDArray[np.int64]
    # For each client: the sum of 1/m over the published aggregates of m replies that it was in.
    inverse_replies: NDArray[np.float64]
    # How many aggregates were published.
    aggregates: int = 0
    # By its index in the plan, the log of each query that was asked.
    queries: dict[int, "SpendingLog"] = field(default_factory=dict)

    @classmethod
    def empty(cls, population: int) -> "SpendingLog":
        return cls(np.zeros(population, np.int64), np.zeros(population))

    def record_releases(self, clients: Sequence[int]) -> None:
        self.releases[list(clients)] += 1

    def record_aggregate(self, clients: Sequence[int], replies: int) -> None:
        """An aggregate that `clients` may be in, and that holds the noise of `replies` of them."""
        self.inverse_replies[list(clients)] += 1 / max(replies, 1)
        self.aggregates += 1


def planned_log(plan: "PrivacyPlan") -> SpendingLog:
    rounds, sampler, budget = plan.rounds, plan.sampler, plan.budget
    is_listed = len(plan.client_sizes) == sampler.population
    turns = sampler.turns(rounds) if is_listed else np.array([sampler.most_turns(rounds)])
    if budget.max_releases:
        periods = math.ceil(rounds / budget.period_rounds) if budget.period_rounds else 1
        turns = np.minimum(turns, budget.max_releases * periods)
    if budget.max_epsilon and plan.server_adds_noise:
        rounds, most = _within_servers_cap(plan, int(turns.max()))
        turns = np.minimum(turns, most)
    elif budget.max_epsilon:
        firsts, kinds = plan.kinds_of_client(np.zeros_like(turns))
        turns = np.minimum(turns, np.array([_within_own_cap(plan, c) for c in firsts])[kinds])
    once = np.ones_like(turns)
    queries = dict.fromkeys(
        range(len(plan.queries)), SpendingLog(once, once / plan.planned_replies, 1)
    )
    return SpendingLog(turns, turns / plan.planned_replies, rounds, queries)


def _within_servers_cap(plan: "PrivacyPlan", turns: int) -> tuple[int, int]:
    """The rounds, and one client's releases, of the costliest run that the cap lets through."""

    def epsilon(rounds: int, releases: int) -> float:
        return plan.central_guarantee(rounds, releases).epsilon

    whole, gap = plan.rounds, plan.sampler.gap
    if plan.sampler.poisson:
        most = _affordable(plan, lambda count: epsilon(count, count), whole)
        return most, most

    def longest_with(releases: int) -> tuple[int, int]:
        before = (releases - 1) * gap
        more = _affordable(plan, lambda count: epsilon(before + count, releases), whole - before)
        return before + more, releases

    # Under correlated noise a release goes on costing, so a shorter run may afford more of them.
    to_the_end = _affordable(plan, lambda count: epsilon(whole, count), turns)
    at_all = _affordable(plan, lambda count: epsilon((count - 1) * gap + 1, count), turns)
    runs = [(whole, to_the_end), *map(longest_with, range(to_the_end + 1, at_all + 1))]
    return max(runs, key=lambda run: epsilon(*run))


def _within_own_cap(plan: "PrivacyPlan", client: int) -> int:
    return _affordable(
        plan,
        lambda count: plan.loss_of(client, count).epsilon(plan.delta),
        math.ceil(plan.rounds * plan.sampler.rate),
    )


def _affordable(plan: "PrivacyPlan", epsilon_after: Callable[[int], float], most: int) -> int:
    return most_within(epsilon_after, plan.budget.max_epsilon or 0, most)
