"""From a config to its privacy plan."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betainc

from fl_dp.base.config.schema import (
    MAX_CLIENTS,
    Adversary,
    BudgetConfig,
    Config,
    DpConfig,
    ProjectionConfig,
)
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.privacy.calibration import least_noise
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.clipping import Clipper
from fl_dp.privacy.combinations import (
    GREATEST_SCALE,
    NO_PROJECTION,
    check_combination,
    deployed_config,
    noise_key,
    samples_by_poisson,
    stated_noise,
    takes_default_noise,
)
from fl_dp.privacy.correlated import Banded, Buffered
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.privacy.noise import BUILT_IN, Noise
from fl_dp.privacy.own_noise import own_noise
from fl_dp.privacy.plan import ClientNoise, PrivacyPlan, client_targets, count_units
from fl_dp.privacy.sampler import Sampler

# What was calibrated when a resumed run began: one noise for all, or a list with each client's.
KeptNoise = float | list[float] | None

# Each takes a search over privacy loss distributions now, and one more of those in every round.
MOST_SAMPLED_KINDS = 100


def calibrated_by_client(plan: PrivacyPlan, names: Sequence[str], kept: KeptNoise) -> PrivacyPlan:
    """`plan` with the least noise for each client at which all of its turns meet its target."""
    population = plan.sampler.population
    targets = client_targets(plan.dp, names, population)
    # As for a shared noise, a budget that would end the run early does not lower it.
    releases = np.maximum(plan.sampler.turns(plan.rounds), 1)
    # Up to one batch, all sizes are charged alike.
    sizes = np.maximum(plan.client_sizes, plan.batch_size)
    kinds, places = np.unique(np.stack([sizes, releases, targets], 1), return_inverse=True, axis=0)
    sampled = np.count_nonzero(kinds[:, 0] > plan.batch_size)
    if sampled > MOST_SAMPLED_KINDS:
        raise InputError(
            f"dp.calibrate=per_client would need {sampled:,} calibrations, one for each size, "
            f"number of turns and target, and the limit is {MOST_SAMPLED_KINDS}. Use "
            "dp.calibrate=shared, or raise train.batch_size: clients that fit in a batch share one."
        )
    if kept is None:
        found = [_least(plan, int(size), int(turns), target) for size, turns, target in kinds]
        noises = np.array(found)[places.reshape(-1)]
    else:
        noises = np.array(kept, ndmin=1)
    if len(noises) != population:
        raise InputError(
            f"resume: the run began with {len(noises):,} clients, and there are {population:,} "
            "now. Give it the same data, or start a new run."
        )
    plan = replace(
        plan, noise=float(noises.max()), by_client=ClientNoise(noises, targets, releases)
    )
    span = " to ".join(f"{noise:g}" for noise in sorted({noises.min(), noises.max()}))
    notes: list[str] = [Note("planning", text=f"Each client's own noise multiplier is {span}.")]
    if kept is not None and any(
        plan.loss_of(client, int(releases[client])).epsilon(plan.delta) > targets[client]
        for client in np.unique(np.stack([places.reshape(-1), noises]), True, axis=1)[1].tolist()
    ):
        notes.append(
            "This run keeps the noise that an earlier version chose for each client. That is too "
            "little for some client's target: see its ε in the result. To meet the targets, start "
            "a new run."
        )
    return replace(plan, notes=(*plan.notes, *notes))


def _least(plan: PrivacyPlan, examples: int, releases: int, target: float) -> float:
    def epsilon_at(noise: float) -> float:
        return replace(plan, noise=noise).client_loss(examples, releases).epsilon(plan.delta)

    return least_noise(epsilon_at, float(target))


def simulation_of(deployment: PrivacyPlan, like: PrivacyPlan) -> PrivacyPlan:
    """The plan for the clients of `like`, with the deployment's noise in each round's average."""
    share = like.sampler.per_round / deployment.sampler.per_round
    dp = like.dp
    if dp.adaptive.enabled:
        dp = replace(dp, adaptive=replace(dp.adaptive, count_std=deployment.count_noise * share))
    plan = replace(
        like,
        dp=dp,
        distribution=deployment.distribution,
        noise=deployment.noise * share,
        projected=deployment,
        notes=deployment.notes,
    )
    if not plan.noise:
        return plan
    plan = replace(plan, noise=plan.noise * (_in_average(deployment) / _in_average(plan)))
    return replace(plan, notes=(*plan.notes, *_doubts(plan.sampler, deployment.sampler)))


def _in_average(plan: PrivacyPlan) -> float:
    cohort = plan.sampler.per_round
    on_clients = plan.client_noise * math.sqrt(cohort)
    return math.hypot(on_clients, plan.server_noise(plan.clipper.bound)) / cohort


def _doubts(simulated: Sampler, deployed: Sampler) -> list[str]:
    if simulated.population <= deployed.population:
        return []
    return [
        f"The simulation has {simulated.population:,} clients and the projection only "
        f"{deployed.population:,}, so its scores may be too good."
    ]


# What the noise is chosen for, where neither it nor a target is given.
DEFAULT_EPSILON = 8.0
_GREATEST_DEFAULT_DELTA = 1e-5
# The fraction of rounds that dropout may abort when dp.min_replies is left to us.
_ABORTED_FRACTION = 0.01


def with_cohort(config: Config, population: int) -> Config:
    """`config` with the number of clients, and of clients a round, filled in."""
    clients = replace(config.clients, count=population)
    per_round = clients.cohort or max(1, population // 4)
    return replace(config, clients=replace(clients, per_round=per_round))


def default_delta(units: int) -> float:
    """Below one over the units: at that δ, a mechanism may expose one of them outright."""
    return min(_GREATEST_DEFAULT_DELTA, float(f"1e-{len(str(units))}"))


def standalone_config(config: Config) -> Config:
    """For parties that each plan alone. None knows the others' sizes, so each has its own noise."""
    by_size = takes_default_noise(config.dp) and mechanism_of(config.dp).sizes_are_public
    if not by_size or config.clients.count is None:
        return config
    return replace(config, dp=replace(config.dp, calibrate="per_client"))


def standalone_population(config: Config, examples: int) -> list[int]:
    """The clients' sizes as one party that knows only its own must assume them."""
    dp = config.dp
    if config.clients.count is None and (dp.has_target or trust_of(dp).needs_secure_sum):
        raise InputError("clients.count is missing, and this noise depends on it. Set it.")
    check_can_run(config)
    return [examples] * (config.clients.count or max(config.clients.cohort or 1, dp.bands))


def check_can_run(config: Config) -> None:
    if max(config.clients.count or 0, config.clients.cohort or 0) > MAX_CLIENTS:
        raise InputError(
            f"clients.count and clients.per_round may be at most {MAX_CLIENTS:,} in a run. For "
            "more, use `fl-dp epsilon`, or simulate fewer with projection.population."
        )


def follows_model(config: Config) -> bool:
    """Whether the guarantee may depend on how many tensors or values are released."""
    mechanism = mechanism_of(config.dp)
    other_norm = mechanism.noise == "laplace" and mechanism.norm != 1
    is_plain = config.dp.clip_scope == "global" and config.noise in ({}, {"name": "auto"})
    return mechanism.private and (other_norm or not is_plain)


def target_adversary(dp: DpConfig) -> Adversary:
    return dp.target_adversary or trust_of(dp).adversary


def make_plan(
    config: Config,
    tensor_sizes: Sequence[int],
    client_sizes: ArrayLike | None,
    kept_noise: KeptNoise = None,
    *,
    names: Sequence[str] = (),
    noise: Noise | None = None,
    summed: bool = True,
    kept_strategy: Sequence[float] = (),
    may_project: bool = False,
    real_server: bool = False,
) -> PrivacyPlan:
    """The plan for released tensors of `tensor_sizes`, and clients with `client_sizes` examples.

    Only `dp_sgd` reads the clients' sizes; other mechanisms just count them. `kept_noise` is what
    was calibrated when a resumed run began. `names` are the clients' ids, if they are not their
    numbers. `noise` takes the place of what the config names.
    `summed` is False if the server combines replies by a rule other than their sum. That is
    post-processing of each release, so both adversaries get the server's ε.

    Without `client_sizes` the plan is for `clients.count`, however large, and cannot be run.
    `kept_strategy` is what was fitted of correlated noise when a resumed run began.
    The default noise is against the public, or against a `real_server` that is not trusted.
    """
    if client_sizes is None and (
        mechanism_of(config.dp).clips_examples or not config.clients.count
    ):
        raise ValueError("This plan needs the clients' sizes.")
    sizes = np.asarray([0] if client_sizes is None else client_sizes, np.int64)
    population = len(sizes) if client_sizes is not None else config.clients.count or 0
    config = with_cohort(config, population)
    if config.projects:
        if not may_project:
            raise InputError(NO_PROJECTION)
        check_combination(config, summed=summed)
        shared: Any = {"noise": noise, "summed": summed}
        deployment = make_plan(
            deployed_config(config),
            tensor_sizes,
            None,
            kept_noise,
            kept_strategy=kept_strategy,
            **shared,
        )
        like = make_plan(_simulated(config, deployment), tensor_sizes, client_sizes, **shared)
        return simulation_of(deployment, like)
    # dp=none adds no noise of any kind, so that a sweep or a study can have it as its baseline.
    own = own_noise(config, noise) if mechanism_of(config.dp).private else None
    check_combination(config, own, summed=summed)
    dp, per_round = config.dp, config.clients.cohort or 1
    mechanism = mechanism_of(dp)
    dp = replace(dp, delta=dp.delta or default_delta(count_units(mechanism, sizes, population)))
    # With nothing to protect there is no secret to keep, and a baseline should repeat.
    dp = replace(dp, secure_rng=dp.secure_rng and mechanism.private)
    sampler = Sampler(population, per_round, samples_by_poisson(config), config.seed)
    distribution = own or _built_in(config, sampler, tuple(kept_strategy))
    adds_up = summed and distribution.standard_normal
    min_replies, planned_replies, notes = _replies(config, per_round, adds_up)
    if own:
        own.check_follows_stream(sum(tensor_sizes))
        notes += (own.claim,)
    plan = PrivacyPlan(
        dp=dp,
        budget=config.budget,
        mechanism=mechanism,
        trust=trust_of(dp),
        distribution=distribution,
        noise=stated_noise(dp),
        # With dp=none nothing is clipped, but a non-finite update still becomes zero.
        clipper=Clipper(
            float(dp.clipping_norm) if mechanism.private else math.inf,
            mechanism.norm,
            dp.clip_scope,
            tuple(tensor_sizes),
        ),
        sampler=sampler,
        rounds=config.rounds,
        min_replies=min_replies,
        planned_replies=planned_replies,
        batch_size=config.train.batch_size,
        epochs=config.train.epochs,
        client_sizes=sizes,
        summed=summed,
        notes=notes,
    )
    if dp.per_client and dp.has_target:
        plan = calibrated_by_client(plan, names, kept_noise)
    elif dp.target_epsilon is not None:
        assert not isinstance(kept_noise, list)
        calibrated = _calibrated(plan, dp.target_epsilon)
        if kept_noise is None or kept_noise == calibrated.noise:
            plan = calibrated
        else:
            plan = _with_kept_noise(plan, kept_noise, dp.target_epsilon)
    elif takes_default_noise(dp):
        adversary = target_adversary(dp) if real_server else dp.target_adversary or "public"
        plan = _with_default_noise(plan, config, adversary, names, kept_noise)
    if dp.has_target:
        plan = replace(plan, calibrated_against=target_adversary(dp))
    _check_noise(plan)
    if own:
        # A loss that it cannot state is refused now, and not after a release.
        plan.planned()
    return plan


def _built_in(config: Config, sampler: Sampler, kept: tuple[float, ...]) -> Noise:
    dp, server = config.dp, config.server
    if not dp.correlated:
        return BUILT_IN[mechanism_of(dp).noise]
    if dp.correlation == "sqrt":
        return Banded(dp.bands)
    from fl_dp.privacy.correlated import Workload, fitted_buffers, optimised_bands

    workload = Workload(config.rounds, server.momentum, server.schedule)
    if dp.buffered:
        turns = max(1, sampler.most_turns(config.rounds))
        return Buffered(kept or fitted_buffers(workload, turns, sampler.gap), config.rounds)
    return Banded(dp.bands, kept or optimised_bands(workload, dp.bands))


def _simulated(config: Config, deployment: PrivacyPlan) -> Config:
    """The small run as it would be without a projection. Its noise is yet to be set."""
    cohort, dp = config.clients.cohort or 1, config.dp
    least = max(1, deployment.min_replies * cohort // deployment.sampler.per_round)
    if dp.min_replies is None and deployment.min_replies > 1:
        # A small cohort varies more, and must be aborted as seldom.
        least = max(1, _replies_to_count_on(cohort, config.clients.dropout))
    dp = replace(
        dp,
        target_epsilon=None,
        delta=deployment.delta,
        min_replies=least,
        bands=1,
        correlation="sqrt",
        adaptive=replace(dp.adaptive, count_std=None),
        **cast(Any, {noise_key(dp): deployment.noise}),
    )
    sampling: Any = "poisson" if deployment.sampler.poisson else "cyclic"
    clients = replace(config.clients, sampling=sampling)
    return replace(config, dp=dp, clients=clients, projection=ProjectionConfig())


def _replies(
    config: Config, per_round: int, noise_adds_up: bool
) -> tuple[int, int, tuple[str, ...]]:
    """The replies below which a round aborts, those that the plan counts on, and any notes."""
    dp, dropout = config.dp, config.clients.dropout
    mechanism, trust = mechanism_of(dp), trust_of(dp)
    if trust.trusts_server and mechanism.private:
        return 0, per_round, ()
    hides_in_sum = noise_adds_up and mechanism.private and not mechanism.clips_examples
    public_target = dp.target_epsilon is not None and target_adversary(dp) == "public"
    relies_on_others = hides_in_sum and (trust.needs_secure_sum or public_target)
    least, notes = dp.min_replies or 1, []
    if relies_on_others and dp.min_replies is None:
        least = max(1, _replies_to_count_on(per_round, dropout))
        if dropout:
            notes.append(
                f"The noise is planned for {least} replies, and a round with fewer is aborted. "
                "Set dp.min_replies to choose."
            )
    may_shrink = dropout > 0 or config.budget != BudgetConfig()
    if hides_in_sum and may_shrink and least == 1 < per_round and not relies_on_others:
        notes.append(
            "The planned public ε allows for rounds with one reply; the spent ε counts the real "
            "ones. Set dp.min_replies for a tighter plan."
        )
    planned = least if may_shrink or (relies_on_others and dp.target_epsilon) else per_round
    return least, planned, tuple(Note("planning", text=note) for note in notes)


def _replies_to_count_on(per_round: int, dropout: float) -> int:
    def chance_of_at_most(replies: int) -> float:
        if per_round <= MAX_CLIENTS:
            return float(bdtr(replies, per_round, 1 - dropout))
        # The same, for a cohort beyond what bdtr can count.
        return float(betainc(per_round - replies, replies + 1, dropout))

    return bisect_right(range(per_round), _ABORTED_FRACTION, key=chance_of_at_most)


def _with_default_noise(
    plan: PrivacyPlan, config: Config, adversary: Adversary, names: Sequence[str], kept: KeptNoise
) -> PrivacyPlan:
    """The noise that a target of ε=8 would get. Unlike a target, it limits nothing."""
    adversary = "public" if plan.trust.trusts_server else adversary
    dp = replace(plan.dp, target_epsilon=DEFAULT_EPSILON, target_adversary=adversary)
    least, planned, notes = _replies(
        replace(config, dp=dp), plan.sampler.per_round, plan.noise_adds_up
    )
    aimed = replace(plan, dp=dp, min_replies=least, planned_replies=planned)
    if config.clients.dropout:
        # The rare round with fewer replies would otherwise pass the ε.
        plan = replace(aimed, dp=plan.dp, notes=notes)
    if dp.per_client:
        aimed = calibrated_by_client(aimed, names, kept)
    elif kept is not None:
        assert not isinstance(kept, list)
        aimed = replace(aimed, noise=kept)
    else:
        aimed = _calibrated(aimed, DEFAULT_EPSILON)
    if aimed.dp.adaptive != dp.adaptive:
        raise InputError(
            f"dp.adaptive.count_std={dp.adaptive.count_std:g} would spend all of the default "
            f"ε={DEFAULT_EPSILON:g} on the count. Raise it, or leave it unset."
        )
    return replace(plan, noise=aimed.noise, by_client=aimed.by_client, calibrated_against=adversary)


def _calibrated(plan: PrivacyPlan, target: float) -> PrivacyPlan:
    plan = _with_affordable_count(plan, target)
    adversary = target_adversary(plan.dp)
    # The target is for the whole run, so a budget that would end it early must not lower the noise.
    whole_run = replace(plan, budget=BudgetConfig(), rounds=max(1, plan.rounds))
    noise = least_noise(
        lambda noise: getattr(replace(whole_run, noise=noise).planned(), adversary).epsilon, target
    )
    text = f"dp.target_epsilon={target:g} against the {adversary} takes "
    note = Note("planning", text=f"{text}dp.{noise_key(plan.dp)}={noise:g}.")
    return replace(plan, noise=noise, notes=(*plan.notes, note))


def _with_affordable_count(plan: PrivacyPlan, target: float) -> PrivacyPlan:
    """A target wins over a `count_std` that would spend all of it on the count alone."""
    adaptive = plan.dp.adaptive
    if not adaptive.enabled or adaptive.count_std is None or plan.sampler.poisson:
        return plan
    # At this z the noise on the updates would be infinite.
    count_alone = replace(plan, noise=2 * adaptive.count_std * (1 - 1e-3), budget=BudgetConfig())
    if count_alone.planned().public.epsilon < target:
        return plan
    note = (
        f"dp.adaptive.count_std={adaptive.count_std:g} would spend all of dp.target_epsilon="
        f"{target:g} on the count, so the count gets its default noise instead."
    )
    dp = replace(plan.dp, adaptive=replace(adaptive, count_std=None))
    return replace(plan, dp=dp, notes=(*plan.notes, note))


def _with_kept_noise(plan: PrivacyPlan, noise: float, target: float) -> PrivacyPlan:
    """Other noise would let a replayed round be subtracted from its first release."""
    plan = replace(plan, noise=noise)
    epsilon = getattr(plan.planned(), target_adversary(plan.dp)).epsilon
    if epsilon <= target:
        return plan
    note = (
        f"This run keeps the noise that an earlier version chose for dp.target_epsilon={target:g}. "
        f"That is too little: all its rounds cost ε={epsilon_text(epsilon)}. To meet the target, "
        "start a new run."
    )
    return replace(plan, notes=(*plan.notes, note))


def _check_noise(plan: PrivacyPlan) -> None:
    if plan.private and plan.noise * plan.clipper.bound > GREATEST_SCALE:
        raise InputError(
            f"dp.{noise_key(plan.dp)} times dp.clipping_norm is above {GREATEST_SCALE:g}, which "
            "would overflow the weights. Lower either."
        )
    if plan.dp.adaptive.enabled and 2 * plan.count_noise <= plan.noise:
        raise InputError(
            f"dp.adaptive.count_std={plan.count_noise:g} would spend all of the noise multiplier "
            f"{plan.noise:g} on the count. Raise it above {plan.noise / 2:g}, or leave it unset."
        )
