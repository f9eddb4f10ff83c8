"""The accounts: from a log of releases, real or planned, to the worst client's guarantee."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fl_dp.privacy.accounting import PrivacyLoss, most_within
from fl_dp.privacy.guarantee import Clients, Guarantee, Guarantees

if TYPE_CHECKING:
    from fl_dp.privacy.plan import PrivacyPlan

_MOST_BOUNDS = 50


@dataclass
class SpendingLog:
    """What the server has seen and published. The ε spent follows from this and the plan."""

    # For each client: the releases that the server saw, alone or in a sum.
    releases: NDArray[np.int64]
    # For each client: the sum of 1/m over the aggregates of m honest replies that it was in.
    inverse_replies: NDArray[np.float64]
    # How many aggregates were published.
    aggregates: int = 0
    # How many of the plan's queries were begun. Each is charged in full, before it is asked.
    queries: int = 0

    @classmethod
    def empty(cls, population: int) -> "SpendingLog":
        return cls(np.zeros(population, np.int64), np.zeros(population))

    def record_releases(self, clients: Sequence[int]) -> None:
        self.releases[list(clients)] += 1

    def record_aggregate(self, clients: Sequence[int], replies: int) -> None:
        """Record a sum that `clients` may be in, and that holds the noise of `replies` of them."""
        self.inverse_replies[list(clients)] += 1 / max(replies, 1)
        self.aggregates += 1

    def rounded_up(self, planned: "SpendingLog") -> "SpendingLog":
        """Round the counts up to 8 significant bits, but not past those of `planned`."""
        releases = _rounded_up(self.releases, planned.releases)
        aggregates = int(_rounded_up(self.aggregates, planned.aggregates))
        return replace(self, releases=releases, aggregates=aggregates)


@dataclass(frozen=True)
class Accountant:
    """Turns a log into guarantees. The plan's trust model chooses among the `of_` accounts."""

    plan: "PrivacyPlan"

    def spent(self, log: SpendingLog) -> Guarantees:
        """Return the worst client's guarantees, for training and queries together."""
        plan = self.plan
        if not plan.noise:
            reason = "no noise was added" if plan.private else "dp=none adds no protection"
            nothing = Guarantee(None, plan.delta, plan.unit, "replace_one", reason)
            return Guarantees(nothing, nothing)
        training = plan.trust.guarantees(self, log)
        return Guarantees(
            self.with_queries(log.queries, training.server),
            self.with_queries(log.queries, training.public),
        )

    def of_single_releases(self, log: SpendingLog) -> Guarantee:
        """Account against one who sees each release: the client with the most composes them all."""
        loss = self.plan.client_loss(0, int(log.releases.max()))
        return self.plan.guarantee(loss, "replace_one")

    def of_sums(self, log: SpendingLog) -> Guarantee:
        """Account against one who sees only sums of replies, each with variance z²C²/sharers.

        A sum of m honest replies is one release with μ² = sharers/(z²m), and μ² adds up (Dong,
        Roth and Su 2022). Skellam's ρ falls at least as fast. Who replies must not follow the data.
        """
        plan = self.plan
        exposure = plan.sharers * float(log.inverse_replies.max())
        if plan.adds_skellam:
            loss = PrivacyLoss(rho=exposure * plan.loss_in_sums(plan.sharers).rho)
        else:
            loss = PrivacyLoss(exposure / plan.noise_per_sensitivity / plan.noise_per_sensitivity)
        return plan.guarantee(loss, "zero_out")

    def of_lone_shares(self, log: SpendingLog) -> Guarantee:
        """Account for what distributed trust leaves if all other clients collude: one share."""
        plan, releases = self.plan, int(log.releases.max())
        losses = [each.loss_in_sums(1) for each in plan.query_plans[: log.queries]]
        losses += [plan.loss_in_sums(1).times(releases)] if releases else []
        return plan.guarantee(sum(losses, PrivacyLoss()), "zero_out")

    def of_server_noise(self, rounds: int, releases: int) -> Guarantee:
        """Account for `rounds` sums that the server noised, with no client in over `releases`.

        With Poisson cohorts each round is a sampled Gaussian, whoever took part (McMahan, Ramage,
        Talwar and Zhang 2018). On a fixed schedule only a client's own turns count.
        """
        plan = self.plan
        if plan.sampler.poisson:
            loss = PrivacyLoss.gaussian(plan.noise_per_sensitivity, plan.sampler.rate, rounds)
        else:
            loss = plan.central_loss(rounds, releases)
        return plan.guarantee(loss, "zero_out")

    def of_sampled_steps(self, log: SpendingLog) -> Guarantee:
        """Account for one example, over all of its client's DP-SGD steps (Abadi et al. 2016).

        Each step is a Poisson-sampled Gaussian, at a rate that follows from public sizes.
        """
        clients = self._contenders(log.releases)
        loss = clients.worst(self._epsilon)
        return replace(self.plan.guarantee(loss, "zero_out"), clients=clients)

    def with_queries(self, count: int, training: Guarantee) -> Guarantee:
        """Add the loss of the first `count` queries, for a client that answered them all."""
        if not count or training.loss is None:
            return training
        extra = PrivacyLoss()
        for plan in self.plan.query_plans[:count]:
            spent = Accountant(plan).of_query()
            # A bound for replacing a client's data holds for zeroing it too, but not the reverse.
            loss = (spent.server if training.relation == "replace_one" else spent.public).loss
            assert loss is not None
            extra += loss
        if training.clients is None:
            return replace(training, loss=training.loss + extra)
        clients = ComposedClients(training.clients, extra)
        return replace(training, loss=clients.worst(self._epsilon), clients=clients)

    def of_query(self) -> Guarantees:
        """Account for a query's own plan, with the fewest replies at which its sum is used."""
        one = replace(self.plan, client_sizes=np.ones(1, np.int64))
        log = SpendingLog(np.ones(1, np.int64), np.array([1 / one.honest(one.planned_replies)]), 1)
        return one.spent(log)

    def _epsilon(self, loss: PrivacyLoss) -> float:
        return loss.epsilon(self.plan.delta)

    def _contenders(self, releases: NDArray[np.int64]) -> Clients:
        """Find the clients who may be worst off under `dp_sgd`."""
        plan = self.plan
        if plan.by_client:
            firsts = plan.kinds_of_client(releases)[0]
            losses = (plan.training_loss(client, int(releases[client])) for client in firsts)
            return UnlikeClients(tuple(dict.fromkeys(losses)))
        holding = plan.client_sizes > 0
        kinds = np.unique(np.stack([plan.client_sizes, releases])[:, holding], axis=1)
        # Small clients sample at higher rates, so a larger one matters only if it takes more steps.
        contenders = [(1.0, 0)]
        for size, count in kinds.T.tolist():
            rate, steps = plan.example_sampling(size)
            if steps * count > contenders[-1][1]:
                contenders.append((rate, steps * count))
        if (plan.person_sites or 1) > 1:
            return UnlikeClients((plan.sampled_loss(*contenders[-1]),))
        return SampledClients(plan.noise_per_sensitivity, tuple(contenders[1:]))

    # The run as planned

    def planned_log(self) -> SpendingLog:
        """Return the log of a run in which every client takes all the turns that caps allow."""
        plan = self.plan
        rounds, sampler, budget = plan.rounds, plan.sampler, plan.budget
        is_listed = len(plan.client_sizes) == sampler.population
        turns = sampler.turns(rounds) if is_listed else np.array([sampler.most_turns(rounds)])
        if budget.max_releases:
            periods = math.ceil(rounds / budget.period_rounds) if budget.period_rounds else 1
            turns = np.minimum(turns, budget.max_releases * periods)
        if budget.max_epsilon and plan.server_adds_noise:
            rounds, most = self._within_servers_cap(int(turns.max()))
            turns = np.minimum(turns, most)
        elif budget.max_epsilon:
            firsts, kinds = plan.kinds_of_client(np.zeros_like(turns))
            turns = np.minimum(turns, np.array([self._within_own_cap(c) for c in firsts])[kinds])
        return SpendingLog(
            turns, turns / plan.honest(plan.planned_replies), rounds, len(plan.queries)
        )

    def _within_servers_cap(self, turns: int) -> tuple[int, int]:
        """Find the rounds, and one client's releases, of the costliest run that the cap allows."""

        def epsilon(rounds: int, releases: int) -> float:
            training = self.of_server_noise(rounds, releases)
            return self.with_queries(len(self.plan.queries), training).epsilon

        whole, gap = self.plan.rounds, self.plan.sampler.gap
        if self.plan.sampler.poisson:
            most = self._affordable(lambda count: epsilon(count, count), whole)
            return most, most

        def longest_with(releases: int) -> tuple[int, int]:
            before = (releases - 1) * gap
            more = self._affordable(lambda count: epsilon(before + count, releases), whole - before)
            return before + more, releases

        # Under correlated noise a release goes on costing, so a shorter run may afford more.
        to_the_end = self._affordable(lambda count: epsilon(whole, count), turns)
        at_all = self._affordable(lambda count: epsilon((count - 1) * gap + 1, count), turns)
        runs = [(whole, to_the_end), *map(longest_with, range(to_the_end + 1, at_all + 1))]
        return max(runs, key=lambda run: epsilon(*run))

    def _within_own_cap(self, client: int) -> int:
        turns = self.plan.sampler.most_turns(self.plan.rounds)
        return self._affordable(lambda n: self._epsilon(self.plan.loss_of(client, n)), turns)

    def _affordable(self, epsilon_after: Callable[[int], float], most: int) -> int:
        return most_within(epsilon_after, self.plan.budget.max_epsilon or 0, most)


# The kinds of `Clients`, among whom the worst is sought


@dataclass(frozen=True)
class SampledClients:
    """Clients that add the same `noise` to Poisson samples, each at its own (rate, steps)."""

    noise: float
    # With rates falling and steps rising. Any other client loses less than one of these.
    samplings: tuple[tuple[float, int], ...]

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        worst, most, spans = PrivacyLoss(), -math.inf, [self.samplings] if self.samplings else []
        while spans:
            span = spans.pop()
            # The first rate with the last steps bounds a whole span, so most need no closer look.
            bound = PrivacyLoss.gaussian(self.noise, span[0][0], span[-1][1])
            if worst != PrivacyLoss() and measure(bound) <= most:
                continue
            if len(span) == 1:
                worst, most = bound, measure(bound)
            else:
                spans += [span[len(span) // 2 :], span[: len(span) // 2]]
        return worst

    def bounds(self) -> list[PrivacyLoss]:
        size = -(-len(self.samplings) // _MOST_BOUNDS) or 1
        spans = (self.samplings[n : n + size] for n in range(0, len(self.samplings), size))
        return [PrivacyLoss.gaussian(self.noise, s[0][0], s[-1][1]) for s in spans] or [
            PrivacyLoss()
        ]


@dataclass(frozen=True)
class UnlikeClients:
    """Clients with a noise each, so that no one's loss bounds another's."""

    losses: tuple[PrivacyLoss, ...]

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        return max(self.losses, key=measure, default=PrivacyLoss())

    def bounds(self) -> list[PrivacyLoss]:
        return [*self.losses] or [PrivacyLoss()]


@dataclass(frozen=True)
class ComposedClients:
    """`clients`, each of whom has lost `extra` as well."""

    clients: Clients
    extra: PrivacyLoss

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        return self.clients.worst(lambda loss: measure(loss + self.extra)) + self.extra

    def bounds(self) -> list[PrivacyLoss]:
        return [loss + self.extra for loss in self.clients.bounds()]


def _rounded_up(counts: ArrayLike, limits: ArrayLike) -> NDArray[np.int64]:
    exact = np.asarray(counts)
    unit = 2 ** np.maximum(np.frexp(exact)[1] - 8, 0)
    return np.asarray(np.maximum(exact, np.minimum(-(-exact // unit) * unit, limits)))
