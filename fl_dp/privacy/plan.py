"""The privacy plan: the one place that says how much noise is added, and what it earns.

C is the clipping bound, z the noise multiplier and m a number of replies.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from fl_dp.base.config.schema import AdaptiveConfig, Adversary, BudgetConfig, DpConfig
from fl_dp.base.errors import InputError
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.choices import MECHANISMS, Mechanism, query_mechanism, shares_steps
from fl_dp.privacy.cohorts import Cohorts
from fl_dp.privacy.guarantee import Guarantee, Guarantees, Relation, Unit
from fl_dp.privacy.noise import Gaussian, Laplace, Noise, Participation, Sensitivity
from fl_dp.privacy.query import MOST_HELD_OUT, Query
from fl_dp.privacy.randomness import SecureStream, SeededStream, Stream, seeded_generator
from fl_dp.privacy.sensitivity import Clipper
from fl_dp.privacy.shares import Encoding, Skellam
from fl_dp.privacy.spending import Accountant, SpendingLog
from fl_dp.privacy.trust import Trust

if TYPE_CHECKING:
    from fl_dp.privacy.own_noise import OwnNoise


@dataclass(frozen=True, eq=False)
class ClientNoise:
    """Each client's own z, with the target ε and the number of releases that it was chosen for."""

    noises: NDArray[np.float64]
    targets: NDArray[np.float64]
    releases: NDArray[np.int64]


@dataclass(frozen=True)
class PrivacyPlan:
    """The public terms of a run, made by `make_plan`. It holds no data, and never changes.

    Clients, the server and engines take the scale of their noise from here, and the accounts read
    the same fields, so that the two cannot disagree.
    """

    dp: DpConfig
    budget: BudgetConfig
    mechanism: Mechanism
    trust: Trust
    distribution: Noise
    # z or b, in units of C: as configured, or calibrated to the target. With `by_client` it is the
    # greatest of theirs, and a client takes its own from `for_client`.
    noise: float
    clipper: Clipper
    sampler: Cohorts
    rounds: int
    # A round with fewer replies is aborted.
    min_replies: int
    # The replies that the planned ε counts on in each round.
    planned_replies: int
    # Public facts that fix the sampling of `dp_sgd`. A plan that is never run, for a population
    # of any size, has one size alone: that client stands for whoever is worst off.
    batch_size: int
    # 0 where every client takes the same number of `steps` in a round.
    epochs: int
    steps: int
    client_sizes: NDArray[np.int64] = field(compare=False, repr=False)
    # Whether the server combines replies by their sum, and not by a rule such as the median.
    summed: bool = True
    # What the user should know about how the settings were read.
    notes: tuple[str, ...] = ()
    by_client: ClientNoise | None = field(default=None, repr=False)
    # In a plan from `for_client`: the releases that this client's noise was calibrated for.
    own_releases: int | None = None
    # In a plan from `for_trial` or `for_query`: the seed of its noise, in place of the sampler's.
    noise_seed: int | None = None
    # Against whom the noise was calibrated, for a target or by default.
    calibrated_against: Adversary | None = None
    # The deployment whose noise this plan simulates. Its guarantee is not this plan's.
    projected: "PrivacyPlan | None" = field(default=None, repr=False)
    # What the clients are asked beside their updates, in order and each once.
    queries: tuple[Query, ...] = ()
    # In a plan from `for_query`: which one it is.
    query: tuple[int, Query] | None = None
    # Whether updates get Skellam noise. Queries keep the Gaussian.
    skellam: bool = False
    # False for a client whose user takes its noised weights into a secure sum of their own.
    sends_shares: bool = True
    # The most clients that hold one person, where people are the units. Each is then one example.
    person_sites: int | None = None

    @property
    def delta(self) -> float:
        assert self.dp.delta is not None, "make_plan fills it in"
        return self.dp.delta

    @property
    def private(self) -> bool:
        return self.mechanism.private

    @property
    def unit(self) -> Unit:
        return self.mechanism.unit(by_person=self.by_person)

    @property
    def by_person(self) -> bool:
        return self.person_sites is not None

    @property
    def units(self) -> int:
        """How many clients, examples or people there are to protect."""
        return count_units(self.mechanism, self.client_sizes, self.sampler.population)

    @property
    def server_adds_noise(self) -> bool:
        return self.private and self.trust.trusts_server

    @property
    def server_noises_rounds(self) -> bool:
        """Whether nobody sees anything of a round until the server has noised its sum."""
        return self.server_adds_noise and not self.mechanism.clips_examples

    @property
    def shares_steps(self) -> bool:
        return shares_steps(self.dp)

    @property
    def needs_examples(self) -> bool:
        """Whether a client without examples declines. Others may count on a share of its noise."""
        return self.mechanism.sizes_are_public and not self.shares_steps

    @property
    def colluders(self) -> int:
        return self.dp.colluders if self.trust.needs_secure_sum else 0

    def honest(self, replies: int) -> int:
        """Of so many replies, those whose noise stays secret. A client can count on its own."""
        return max(replies - self.colluders, 1)

    @property
    def sharers(self) -> int:
        """How many clients' noise makes up z."""
        return self.honest(self.min_replies) if self.trust.needs_secure_sum else 1

    @property
    def adds_skellam(self) -> bool:
        return self.skellam and self.query is None and bool(self.noise)

    @property
    def own_noise(self) -> "OwnNoise | None":
        """The user's own noise, if any. Every ε then rests on the loss that it states."""
        is_built_in = isinstance(self.distribution, Gaussian | Laplace)
        return None if is_built_in else cast("OwnNoise", self.distribution)

    @property
    def noise_adds_up(self) -> bool:
        """Whether m clients' noise reaches the model as one draw of √m times the scale."""
        return self.summed and self.distribution.standard_normal

    @cached_property
    def pure(self) -> bool:
        """Whether the guarantee holds at δ=0."""
        loss = self.distribution.privacy_loss(self.noise or 1.0, self._sensitivity)
        return bool(loss.pure_epsilon) and not loss.mu_squared

    @cached_property
    def digest(self) -> str:
        """Equal for a client and a server exactly when they agree on what a release is.

        Ledgers and deployed checkpoints store it, so neither its terms nor their reprs may change.
        """
        terms: list[object] = [self.dp.mechanism, self.dp.trust, self.noise, self.clipper]
        terms += [self.dp.adaptive.enabled, self.trust.needs_secure_sum and self.min_replies]
        if self.mechanism.clips_examples:
            terms += [self.batch_size, self.epochs or f"{self.steps} steps"]
        if self.shares_steps:
            terms.append(self.shared_sampling[0])
        if self.trust.needs_secure_sum and (self.colluders or self.skellam or self.dp.bits != 32):
            terms += [self.colluders, self.skellam, self.dp.bits]
        if self.own_noise:
            terms.append(self.own_noise.identity)
        if not self.distribution.releases_add_up:
            terms.append("overlapping")
        if self.by_client:
            terms.append(self.by_client.noises.tolist())
        if self.person_sites:
            terms.append(f"people at {self.person_sites} sites")
        if self.query:
            terms += [self.query[0], self.query[1].purpose]
        return hashlib.sha256(repr(terms).encode()).hexdigest()

    # The noise that is added

    def stream(self, purpose: str, client: int, round_number: int) -> Stream:
        """Return the source of draws that must be secret. Only `dp.secure_rng` keeps them so."""
        if self.dp.secure_rng:
            return SecureStream()
        return SeededStream(seeded_generator(self._seed, purpose, client, round_number))

    @property
    def _seed(self) -> int:
        return self.sampler.seed if self.noise_seed is None else self.noise_seed

    @property
    def client_noise(self) -> float:
        """The scale of the noise that a client adds; under `dp_sgd`, at each step."""
        if not self.noise:
            return 0.0
        return self.trust.client_scale(self.noise * self.clipper.bound, self.sharers)

    def server_noise(self, bound: float) -> float:
        """Return the scale of the server's noise on a sum of updates clipped to `bound`."""
        if not self.server_adds_noise or not self.noise:
            return 0.0
        # z is the total, of which the count of unclipped updates takes a part
        # (Andrew, Thakkar, McMahan and Ramaswamy 2021).
        count_part = (self.noise / (2 * self.count_noise)) ** 2 if self.dp.adaptive.enabled else 0
        return self.noise * bound / math.sqrt(1 - count_part)

    @property
    def count_noise(self) -> float:
        """The std on adaptive clipping's count of unclipped updates."""
        return self.dp.adaptive.count_std or max(self.sampler.per_round / 20, self.noise)

    @cached_property
    def encoding(self) -> Encoding | None:
        """How a share becomes integers, or None where a client sends no share."""
        is_share = self.trust.needs_secure_sum and self.sends_shares and self.projected is None
        if not (is_share and self.noise):
            return None
        bits, clipper, clients = self.dp.bits, self.clipper, self.sampler.per_round
        if self.adds_skellam:
            norm = clipper.bound * clipper.l2_sensitivity
            return Skellam.spreading(bits, sum(clipper.sizes), norm, self.client_noise, clients)
        terms = float(clients)
        if self.mechanism.clips_examples:
            expected = self.shared_sampling[0] * self.units
            terms = min(self.units, expected + 12 * math.sqrt(expected) + 64)
            if self.query and self.query[1].purpose == "evaluation":
                terms *= MOST_HELD_OUT
        return Encoding.fitting(bits, terms * clipper.bound, self.client_noise, clients)

    def example_sampling(self, examples: int) -> tuple[float, int]:
        """Return DP-SGD's sampling rate, and its steps a round, for a client of this size."""
        return self.shared_sampling if self.shares_steps else self._sampling(examples)

    @cached_property
    def shared_sampling(self) -> tuple[float, int]:
        """The same where steps are shared: that of one client with an average cohort's examples."""
        return self._sampling(
            max(self.units * self.sampler.per_round // self.sampler.population, 1)
        )

    def _sampling(self, examples: int) -> tuple[float, int]:
        steps = self.epochs * max(1, examples // self.batch_size) or self.steps
        return min(1.0, self.batch_size / examples), steps

    def sampled_loss(self, rate: float, steps: int, shares: float = 1.0) -> PrivacyLoss:
        """Return one unit's loss in Gaussian steps, which have so many times the planned variance.

        A person at s sites is in s releases, or s times in one sum. The sites draw their samples
        apart, so sampling then earns nothing.
        """
        noise, sites = self.noise_per_sensitivity * math.sqrt(shares), self.person_sites or 1
        if sites == 1:
            return PrivacyLoss.gaussian(noise, rate, steps)
        return PrivacyLoss.gaussian(noise, 1.0, steps * sites ** (2 if self.shares_steps else 1))

    def reply_weight(self, client: int) -> float:
        """A private reply's weight in the average. It follows from public figures alone.

        With noise for each client it is the inverse of the noise in that client's mean gradient,
        so that no small or strict client drowns the others.
        """
        if self.by_client is None:
            return 1
        batch = min(self.batch_size, int(self.client_sizes[client]))
        return batch / float(self.by_client.noises[client])

    def divisor(self, replies: int) -> int:
        """Return the divisor of a round's sum. Under central trust it must not count replies."""
        return self.sampler.per_round if self.server_noises_rounds else replies

    @property
    def zero_updates_abstain(self) -> bool:
        """Whether a zero update counts as half within the bound, and so adds no centred bit.

        Sampling amplifies only between a client and one that adds nothing, to the count too.
        """
        return self.dp.adaptive.enabled and self.sampler.poisson

    # What its releases cost one client

    def client_loss(self, examples: int, releases: int = 1) -> PrivacyLoss:
        """Return what a client charges itself for its releases, knowing nothing of the others.

        Under central trust that is nothing: the server keeps the account.
        """
        if self.by_client:
            raise ValueError("Each client has its own noise here. Ask the plan of for_client.")
        if self.server_adds_noise or not releases:
            return PrivacyLoss()
        if not self.noise:
            return PrivacyLoss(mu_squared=math.inf)
        if self.mechanism.clips_examples and not self.shares_steps:
            if not examples:
                return PrivacyLoss()
            rate, steps = self.example_sampling(examples)
            return self.sampled_loss(rate, steps * releases)
        return self._total_loss(self.rounds, releases)

    def loss_in_sums(self, shares: int) -> PrivacyLoss:
        """Return the loss of one round, if each of its sums has the noise of `shares` clients."""
        if isinstance(self.encoding, Skellam):
            return self.encoding.loss(shares)
        rate, steps = self.shared_sampling if self.shares_steps else (1.0, 1)
        return self.sampled_loss(rate, steps, shares / self.sharers)

    def central_loss(self, rounds: int, releases: int) -> PrivacyLoss:
        """Return one client's loss under central trust, with nothing earned from sampling."""
        loss = self._total_loss(rounds, releases)
        if self.dp.adaptive.enabled and releases:
            # z pays for a count that moves by ½, but an update that becomes zero can flip its bit.
            loss += PrivacyLoss(releases * (1 - 0.5**2) / self.count_noise / self.count_noise)
        return loss

    def ledger_loss(self, examples: int) -> PrivacyLoss:
        """Return a ledger's charge for a release. Under central trust that trusts the server."""
        if self.server_adds_noise and self.noise:
            return self.central_loss(self.rounds, 1)
        # A ledger keeps one rule, and a query may come before the first update.
        return self.client_loss(examples).as_rho() if self.skellam else self.client_loss(examples)

    def training_loss(self, client: int, releases: int) -> PrivacyLoss:
        """Return what so many of its updates cost one of this run's clients."""
        return self.for_client(client).client_loss(int(self.client_sizes[client]), releases)

    def loss_of(self, client: int, releases: int, queries: int | None = None) -> PrivacyLoss:
        """Return what so many updates and queries, by default all, cost one of the clients."""
        examples = int(self.client_sizes[client])
        return self.training_loss(client, releases) + self.queries_loss(examples, queries)

    def queries_loss(self, examples: int, queries: int | None = None) -> PrivacyLoss:
        """Return what a client charges itself for the first `queries`, by default all."""
        plans = self.query_plans[:queries]
        return sum((plan.client_loss(examples) for plan in plans), PrivacyLoss())

    @property
    def noise_per_sensitivity(self) -> float:
        """z over the L2 sensitivity, for formulas that hold for Gaussian noise alone."""
        if not self.distribution.standard_normal:
            raise ValueError("This account holds for Gaussian noise only.")
        clipper = self.clipper
        noise = self.noise / clipper.l2_sensitivity
        if self.own_noise is None or not noise:
            return noise
        # Both its `standard_normal` and its stated loss imply a z. The smaller one counts.
        one = Sensitivity(clipper.l1_sensitivity, clipper.l2_sensitivity)
        stated = self.own_noise.privacy_loss(self.noise, one).mu_squared
        return min(noise, float(min(stated, 1e300) ** -0.5))

    @property
    def effective_noise(self) -> float:
        """The planned noise over a release's sensitivity: what `noise` is under a global clip."""
        if self.pure:
            return self.noise / self.clipper.l1_sensitivity
        if self.adds_skellam:
            # Rounding lengthens an update, and the more so the fewer bits a server asks for.
            return float((2 * self.loss_in_sums(self.sharers).rho) ** -0.5)
        return self.noise_per_sensitivity

    @property
    def loss_depends_on_size(self) -> bool:
        """Whether a model with as many tensors, but larger ones, would be charged otherwise."""
        larger = replace(self.clipper, sizes=tuple(4 * size for size in self.clipper.sizes))
        one = self.for_client(0)
        return replace(one, clipper=larger).ledger_loss(1) != one.ledger_loss(1)

    def kinds_of_client(self, releases: NDArray[np.int64]) -> tuple[list[int], NDArray[np.int64]]:
        """Group the clients that are charged alike. Return one of each, and everyone's group."""
        facts: list[NDArray[Any]] = [self.client_sizes * self.mechanism.sizes_are_public, releases]
        facts += [self.by_client.noises] if self.by_client else []
        _, firsts, kinds = np.unique(np.stack(facts), True, True, axis=1)
        return firsts.tolist(), kinds.reshape(-1)

    @property
    def _sensitivity(self) -> Sensitivity:
        distance, clipper = self.trust.distance, self.clipper
        return Sensitivity(distance * clipper.l1_sensitivity, distance * clipper.l2_sensitivity)

    def _total_loss(self, rounds: int, releases: int) -> PrivacyLoss:
        if not releases:
            return PrivacyLoss()
        if self.shares_steps or self.adds_skellam:
            return self.loss_in_sums(self.sharers).times(releases)
        participation = Participation(releases, rounds, self.sampler.gap)
        return self.distribution.total_loss(self.noise, self._sensitivity, participation)

    # What the run guarantees

    def spent(self, log: SpendingLog) -> Guarantees:
        """Return the worst client's guarantees, after what `log` records."""
        return Accountant(self).spent(log)

    def spent_roughly(self, log: SpendingLog) -> Guarantees:
        """Return `spent`, or under 1% more, at a cost that does not grow as a run goes on.

        A PLD takes longer the more steps it has, so neighbouring rounds share one.
        """
        if not self.sampler.poisson and not self.mechanism.clips_examples:
            return self.spent(log)
        return self.spent(log.rounded_up(self.planned_log))

    def planned(self) -> Guarantees:
        """Return the guarantees if every round gets `planned_replies`, as far as caps allow."""
        return self.spent(self.planned_log)

    @cached_property
    def planned_log(self) -> SpendingLog:
        return Accountant(self).planned_log()

    def guarantee(self, loss: PrivacyLoss, relation: Relation) -> Guarantee:
        """State `loss` with this plan's δ and unit."""
        delta = 0.0 if self.pure else self.delta
        claimed_by = self.own_noise.name if self.own_noise else None
        return Guarantee(loss, delta, self.unit, relation, claimed_by=claimed_by)

    # Caps and targets

    def server_can_afford(self, log: SpendingLog, cohort: list[int]) -> bool:
        """Under central trust, whether a round with `cohort` keeps within `budget.max_epsilon`."""
        if not self.server_adds_noise or self.budget.max_epsilon is None:
            return True
        if self.sampler.poisson and log.aggregates < self.planned_log.aggregates:
            return True
        releases = int(log.releases[cohort].max(initial=0)) + 1
        if self.distribution.stateful:
            # A later round can tell more about a client that is not in it.
            releases = max(releases, int(log.releases.max()))
        accountant = Accountant(self)
        after = accountant.of_server_noise(log.aggregates + 1, releases)
        return accountant.with_queries(log.queries, after).epsilon <= self.budget.max_epsilon

    def can_afford_queries(self) -> bool:
        """Whether the budget allows all queries, if nothing else has been released."""
        budget, count = self.budget, len(self.queries)
        log = replace(SpendingLog.empty(len(self.client_sizes)), queries=count)
        spent = getattr(self.spent(log), self.trust.adversary).epsilon
        return count <= (budget.max_releases or count) and spent <= (budget.max_epsilon or spent)

    def client_can_afford(self, log: SpendingLog, client: int) -> bool:
        """Whether one more release keeps `client` within `budget.max_epsilon`, by the log."""
        if self.budget.max_epsilon is None:
            return True
        loss = self.loss_of(client, int(log.releases[client]) + 1, log.queries)
        return loss.epsilon(self.delta) <= self.budget.max_epsilon

    def ledger_epoch(self, round_number: int) -> str:
        period = self.budget.period_rounds
        return str((round_number - 1) // period if period else 0)

    @property
    def targeted_releases(self) -> int | None:
        """The most releases by one client that a target's noise was calibrated for."""
        if self.own_releases is not None or not self.dp.has_target:
            return self.own_releases
        return self.rounds if self.sampler.poisson else self.sampler.most_turns(self.rounds)

    def covers_round(self, number: int) -> bool:
        """Whether a target allows this round. Its noise was chosen for the planned ones only."""
        return not self.dp.has_target or number <= self.rounds

    def covers_release(self, log: SpendingLog, client: int) -> bool:
        """Whether a client's own target allows it one more release."""
        if self.by_client is None or not self.dp.has_target:
            return True
        return bool(log.releases[client] < self.by_client.releases[client])

    # Plans that follow from this one

    def for_client(self, client: int) -> "PrivacyPlan":
        """Return the plan that one client follows, with the digest that it would compute alone.

        Ask it about that client's releases. Only the whole plan knows the run's guarantees.
        """
        own = self.by_client
        if own is None:
            return self
        target = float(own.targets[client]) if self.dp.has_target else None
        noise = float(own.noises[client])
        dp = replace(self.dp, calibrate="shared", client_epsilon=None, target_epsilon=target)
        releases = int(own.releases[client]) if self.dp.has_target else None
        return replace(self, dp=dp, noise=noise, by_client=None, own_releases=releases)

    def for_trial(self, bound: float, seed: int) -> "PrivacyPlan":
        """Return a plan with the same guarantee, another bound, and noise from another seed."""
        return replace(
            self,
            dp=replace(self.dp, clipping_norm=bound),
            clipper=replace(self.clipper, bound=bound) if self.private else self.clipper,
            noise_seed=seed,
        )

    def for_step(self, index: int) -> "PrivacyPlan":
        """Return the plan of one of a round's shared steps, which is a release of its own."""
        if not self.shares_steps:
            raise InputError("Only dp=dp_sgd under distributed or central trust has shared steps.")
        seed = int(seeded_generator(self._seed, "step", index).integers(2**63))
        return replace(self, epochs=0, steps=1, noise_seed=seed)

    @cached_property
    def query_plans(self) -> tuple["PrivacyPlan", ...]:
        """The plan of each query, for its cost, which is the same whatever it asks."""
        return tuple(map(self.for_query, range(len(self.queries))))

    def for_query(self, index: int, sizes: Sequence[int] = (1,)) -> "PrivacyPlan":
        """Return one query's plan: a single round of all clients, with this unit and trust."""
        if index not in range(len(self.queries)):
            raise InputError(f"The plan has no query {index}.")
        query, sampler = self.queries[index], self.sampler
        name = query_mechanism(self.dp)
        dp = replace(self.dp, mechanism=name, clip_scope="global", bands=1, correlation="sqrt")
        dp = replace(dp, target_epsilon=None, client_epsilon=None, calibrate="shared")
        return replace(
            self,
            dp=replace(dp, clipping_norm=1.0, adaptive=AdaptiveConfig(), bits=max(dp.bits, 32)),
            mechanism=MECHANISMS[name],
            distribution=Gaussian(),
            noise=query.noise,
            clipper=Clipper(1.0, 2, "global", tuple(sizes)),
            min_replies=0 if self.server_adds_noise else query.min_replies,
            planned_replies=query.min_replies,
            own_releases=None,
            sampler=replace(sampler, per_round=sampler.population, poisson=False, drawn=None),
            rounds=1,
            # One step, which takes every example.
            batch_size=2**62,
            epochs=1,
            summed=True,
            by_client=None,
            noise_seed=int(seeded_generator(self._seed, "query", index).integers(2**63)),
            queries=(),
            query=(index, query),
        )

    # The size of the noise, for reports and algorithms. No ε depends on these.

    @property
    def client_noise_std(self) -> float:
        """The std of one client's noise. NaN if the noise states none, as are those below."""
        return self.client_noise * self.distribution.std if self.client_noise else 0.0

    def summed_client_noise(self, replies: int) -> float:
        """The std that so many clients' noise adds up to."""
        return self.client_noise_std * math.sqrt(replies)

    def sum_noise_std(self, replies: int, bound: float) -> float:
        """The std of each value in a round's sum; with bands, before rounds are correlated."""
        on_server = self.server_noise(bound) * self.distribution.std
        return math.hypot(self.summed_client_noise(replies), on_server)

    def mean_noise_std(self, replies: int, bound: float) -> float:
        """The std of each value in a round's mean update. DP-SGD's follows from training: 0."""
        if self.mechanism.clips_examples:
            return 0.0
        return self.sum_noise_std(replies, bound) / self.divisor(replies)

    def round_noise_std(self, replied: Sequence[int], steps: int, bound: float) -> float:
        """As `sum_noise_std`, for these replies. Under `dp_sgd` they took `steps` in all."""
        if self.shares_steps and self.server_adds_noise:
            return self.sum_noise_std(0, bound) * math.sqrt(steps / max(len(replied), 1))
        if self.by_client is None:
            return self.sum_noise_std(steps or len(replied), bound)
        taken = {c: self.example_sampling(int(self.client_sizes[c]))[1] for c in replied}
        return math.hypot(*(self.for_client(c).summed_client_noise(n) for c, n in taken.items()))

    @property
    def average_noise_std(self) -> float:
        """In a full round's average; under `dp_sgd`, in the noisiest mean gradient of a step."""
        if self.shares_steps:
            batch = self.shared_sampling[0] * self.units * self.sampler.rate
            return self.sum_noise_std(self.sampler.per_round, self.clipper.bound) / max(batch, 1)
        if self.mechanism.clips_examples:
            smallest = self.client_sizes[self.client_sizes > 0].min(initial=self.batch_size)
            own = self.for_client(int(np.argmax(self.client_sizes == smallest)))
            return own.client_noise_std / int(smallest)
        cohort = self.sampler.per_round
        return self.sum_noise_std(cohort, self.clipper.bound) / cohort


def count_units(mechanism: Mechanism, client_sizes: NDArray[np.int64], population: int) -> int:
    return int(client_sizes.sum()) if mechanism.clips_examples else population
