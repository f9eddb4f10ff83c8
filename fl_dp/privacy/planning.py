"""Making a privacy plan from a config: its defaults, and the noise that meets a target.

The plan computes its ε from its own fields. So a mistake in choosing the noise can miss a target,
but cannot make the stated ε wrong.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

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
from fl_dp.privacy.accounting import least_noise
from fl_dp.privacy.choices import mechanism_of, shares_steps, trust_of
from fl_dp.privacy.cohorts import Cohorts, Sampler, drawn_by, drawn_uniformly
from fl_dp.privacy.combinations import (
    GREATEST_SCALE,
    NO_PERSONAL_MODELS,
    NO_PROJECTION,
    check_combination,
    deployed_config,
    draws_cohorts,
    noise_key,
    samples_by_poisson,
    stated_noise,
    takes_default_noise,
)
from fl_dp.privacy.correlated import Banded, Buffered, Workload, fitted_buffers, optimised_bands
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.privacy.noise import BUILT_IN, Noise
from fl_dp.privacy.plan import ClientNoise, PrivacyPlan, count_units
from fl_dp.privacy.query import Query
from fl_dp.privacy.sensitivity import Clipper
from fl_dp.privacy.shares import STEPS_PER_STD

if TYPE_CHECKING:
    from fl_dp.privacy.own_noise import OwnNoise

# What was calibrated when a resumed run began: one noise for all, or a list with each client's.
KeptNoise = float | list[float] | None

# What the noise is chosen for, where neither it nor a target is given.
DEFAULT_EPSILON = 8.0
_GREATEST_DEFAULT_DELTA = 1e-5
# The fraction of rounds that dropout may abort when dp.min_replies is left to us.
_ABORTED_FRACTION = 0.01
# The most kinds of client to calibrate alone. Each takes a search over PLDs, and a PLD a round.
MOST_SAMPLED_KINDS = 100
_NAMES_LISTED = 20
_ENDLESS_NOISE = 1e8


def make_plan(
    config: Config,
    tensor_sizes: Sequence[int],
    client_sizes: ArrayLike | None,
    kept_noise: KeptNoise = None,
    *,
    names: Sequence[str] = (),
    noise: Noise | None = None,
    sampler: Sampler | None = None,
    summed: bool = True,
    kept_strategy: Sequence[float] = (),
    may_project: bool = False,
    real_server: bool = False,
    queries: Sequence[Query] = (),
) -> PrivacyPlan:
    """Check a config, fill in its defaults, choose its noise, and return its plan.

    Args:
        config: The run's settings.
        tensor_sizes: The number of values in each tensor that is released.
        client_sizes: Each client's number of examples. Only `dp_sgd` reads them; other mechanisms
            count them. With None the plan is for any `clients.count`, and cannot be run.
        kept_noise: The noise that was calibrated when a resumed run began.
        names: The clients' ids, if those are not their numbers.
        noise: A user's own, in place of what the config names.
        sampler: A user's own, under `clients.sampling=custom`.
        summed: False if the server combines replies by a rule other than their sum.
        kept_strategy: What was fitted of correlated noise when a resumed run began.
        may_project: Whether the caller is a simulation, which may use `projection.*`.
        real_server: Whether the default noise must hold against the server, and not just the
            public. A trusted server is never the adversary.
        queries: What the run asks beside updates. A target covers all but an evaluation.

    Raises:
        InputError: No account covers the settings, or no noise meets the target.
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
        if queries:
            raise InputError("A projection asks no queries.")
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
        like = make_plan(
            _simulated_config(config, deployment), tensor_sizes, client_sizes, **shared
        )
        return _with_projected_noise(deployment, like)
    own = _own_noise(config, noise)
    check_combination(config, own, summed=summed)
    dp = config.dp
    mechanism = mechanism_of(dp)
    dp = replace(dp, delta=dp.delta or _default_delta(count_units(mechanism, sizes, population)))
    # With nothing to protect there is no secret to keep, and a baseline should repeat.
    dp = replace(dp, secure_rng=dp.secure_rng and mechanism.private)
    cohorts = _cohorts(config, sampler, names)
    distribution = own or _built_in_noise(config, cohorts, tuple(kept_strategy))
    adds_up = summed and distribution.standard_normal
    min_replies, planned_replies, notes = _replies(config, cohorts, adds_up)
    if own:
        own.check_follows_stream(sum(tensor_sizes))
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
        sampler=cohorts,
        rounds=config.rounds,
        min_replies=min_replies,
        planned_replies=planned_replies,
        batch_size=config.train.batch_size,
        epochs=0 if config.train.steps else config.train.epochs,
        steps=config.train.steps or 0,
        client_sizes=sizes,
        summed=summed,
        notes=notes,
        queries=tuple(query for query in queries if query.purpose != "evaluation"),
        person_sites=(
            config.data.person_sites if config.data.person and mechanism.clips_examples else None
        ),
        skellam=config.has_skellam_noise and mechanism.private and not own,
    )
    if queries and (own or not plan.private or plan.pure):
        raise InputError("A query has Gaussian noise, and goes with no other.")
    if config.is_glm and queries:
        # Its queries are all that it releases.
        plan = replace(plan, noise=min(query.noise for query in plan.queries))
    elif dp.has_target:
        plan = _with_target_noise(plan, names, kept_noise)
    elif takes_default_noise(dp):
        adversary = target_adversary(dp) if real_server else dp.target_adversary or "public"
        plan = _with_default_noise(plan, config, adversary, names, kept_noise)
    plan = replace(plan, queries=tuple(queries))
    if cohorts.drawn and plan.noise:
        plan = _noted(plan, _turns_note(cohorts, config.rounds))
    if own:
        plan = _noted(plan, own.claim)
    _check_noise(plan)
    try:
        check_encoding(plan)
    except InputError as refusal:
        if client_sizes is not None:
            raise
        plan = _noted(plan, f"A run with these settings would be refused. {refusal}")
    if own:
        # A loss that it cannot state is refused now, and not after a release.
        plan.planned()
    return plan


def _default_delta(units: int) -> float:
    """Choose a δ below one over the units, at which a mechanism could expose one outright."""
    return min(_GREATEST_DEFAULT_DELTA, float(f"1e-{len(str(units))}"))


def _own_noise(config: Config, given: Noise | None) -> "OwnNoise | None":
    # dp=none adds no noise of any kind, so that a sweep or a study can have it as its baseline.
    if not mechanism_of(config.dp).private or (given is None and config.has_built_in_noise):
        return None
    # The one part of a plan that needs torch, to try the draws.
    from fl_dp.privacy.own_noise import own_noise

    return own_noise(config, given)


def _cohorts(config: Config, sampler: Sampler | None, names: Sequence[str]) -> Cohorts:
    clients, dp = config.clients, config.dp
    sizes = clients.count or 0, clients.cohort or 1
    cohorts = Cohorts(*sizes, samples_by_poisson(config), config.seed)
    if not draws_cohorts(config):
        return cohorts
    if clients.sampling == "uniform":
        drawn = drawn_uniformly(cohorts, config.rounds)
    elif sampler is None:
        raise InputError(
            "clients.sampling=custom stands for a Sampler of your own, which only "
            "fl_dp.run(sampler=...) can give."
        )
    else:
        drawn = drawn_by(sampler, cohorts, config.rounds, names)
    cohorts, largest = replace(cohorts, drawn=drawn), max(map(len, drawn.cohorts))
    if config.rounds and (dp.min_replies or 0) > largest:
        raise InputError(
            f"dp.min_replies={dp.min_replies} is more than the largest cohort, of {largest}, so "
            "every round would abort. Lower it."
        )
    if not dp.buffered and dp.bands > cohorts.gap and cohorts.most_turns(config.rounds) > 1:
        raise InputError(
            f"dp.bands={dp.bands} is more than the least gap between one client's rounds, which "
            f"is {cohorts.gap} in these cohorts. Lower dp.bands, or use clients.sampling=cyclic or "
            "a sampler that lets each client rest."
        )
    return cohorts


def _turns_note(cohorts: Cohorts, rounds: int) -> Note:
    text = (
        f"The ε allows for the most frequent client, with {cohorts.most_turns(rounds):,} turns. "
        f"Cyclic cohorts would give it {replace(cohorts, drawn=None).most_turns(rounds):,}."
    )
    return Note("planning", text=text)


def _built_in_noise(config: Config, sampler: Cohorts, kept: tuple[float, ...]) -> Noise:
    dp, server = config.dp, config.server
    if not dp.correlated:
        return BUILT_IN[mechanism_of(dp).noise]
    if dp.correlation == "sqrt":
        return Banded(dp.bands)
    workload = Workload(config.rounds, server.momentum, server.schedule)
    if dp.buffered:
        turns = max(1, sampler.most_turns(config.rounds))
        return Buffered(kept or fitted_buffers(workload, turns, sampler.gap), config.rounds)
    return Banded(dp.bands, kept or optimised_bands(workload, dp.bands))


def _replies(
    config: Config, cohorts: Cohorts, noise_adds_up: bool
) -> tuple[int, int, tuple[str, ...]]:
    """Return the replies below which a round aborts, those that the plan counts on, and notes."""
    dp, dropout, per_round = config.dp, config.clients.dropout, cohorts.smallest
    mechanism, trust = mechanism_of(dp), trust_of(dp)
    if trust.trusts_server and mechanism.private:
        return 0, per_round, ()
    stands_alone = mechanism.clips_examples and trust.releases_stand_alone
    hides_in_sum = noise_adds_up and mechanism.private and not stands_alone
    public_target = dp.target_epsilon is not None and target_adversary(dp) == "public"
    relies_on_others = hides_in_sum and (trust.needs_secure_sum or public_target)
    least, notes = dp.min_replies or 1, []
    if relies_on_others and trust.needs_secure_sum and not dp.min_replies:
        _check_full_cohorts(cohorts)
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
    return least, max(least, planned), tuple(Note("planning", text=note) for note in notes)


def _check_full_cohorts(cohorts: Cohorts) -> None:
    """A share's noise must not follow from the draw, which a resume for more rounds extends."""
    if cohorts.smallest < cohorts.per_round:
        raise InputError(
            f"A cohort has only {cohorts.smallest} of clients.per_round={cohorts.per_round}, and "
            "each share of the noise depends on the fewest replies. Start a run with "
            f"dp.min_replies={cohorts.smallest}, or with more to abort the smaller rounds."
        )


def _replies_to_count_on(per_round: int, dropout: float) -> int:
    def chance_of_at_most(replies: int) -> float:
        if per_round <= MAX_CLIENTS:
            return float(scipy.special.bdtr(replies, per_round, 1 - dropout))
        # The same, for a cohort beyond what bdtr can count.
        return float(scipy.special.betainc(per_round - replies, replies + 1, dropout))

    return bisect_right(range(per_round), _ABORTED_FRACTION, key=chance_of_at_most)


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


def check_encoding(plan: PrivacyPlan) -> None:
    """Refuse Gaussian shares whose steps would round away the noise that the others count on."""
    for each in (plan, *plan.query_plans):
        encoding, std = each.encoding, each.client_noise
        if encoding is None or each.adds_skellam or STEPS_PER_STD * encoding.step <= std:
            continue
        needed = encoding.bits + math.ceil(math.log2(STEPS_PER_STD * encoding.step / std))
        remedy = f"Set dp.bits={needed} or more" if needed <= 48 else "Raise the noise"
        raise InputError(
            f"With dp.bits={encoding.bits} a share moves in steps of {encoding.step:.3g}. That "
            f"would round away its noise of {std:.3g}. {remedy}, or lower clients.per_round."
        )


def _noted(plan: PrivacyPlan, note: str) -> PrivacyPlan:
    return replace(plan, notes=(*plan.notes, note))


# Choosing the noise for an ε


def _with_target_noise(plan: PrivacyPlan, names: Sequence[str], kept: KeptNoise) -> PrivacyPlan:
    """Calibrate the noise to the config's target.

    A resumed run keeps the noise that it began with, since a round that was replayed with another
    scale could be subtracted from its first release.
    """
    target, adversary = plan.dp.target_epsilon, target_adversary(plan.dp)
    plan = replace(plan, calibrated_against=adversary)
    if plan.dp.per_client:
        return calibrated_by_client(plan, names, kept)
    assert target is not None and not isinstance(kept, list)
    calibrated = _calibrated(plan, target)
    if kept is None or kept == calibrated.noise:
        return calibrated
    plan = replace(plan, noise=kept)
    epsilon = getattr(plan.planned(), adversary).epsilon
    if epsilon <= target:
        return plan
    return _noted(
        plan,
        f"This run keeps the noise that an earlier version chose for dp.target_epsilon={target:g}. "
        f"That is too little: all its rounds cost ε={epsilon_text(epsilon)}. To meet the target, "
        "start a new run.",
    )


def _with_default_noise(
    plan: PrivacyPlan, config: Config, adversary: Adversary, names: Sequence[str], kept: KeptNoise
) -> PrivacyPlan:
    """Choose the noise that a target of ε=8 would get. Unlike a target, it limits nothing."""
    adversary = "public" if plan.trust.trusts_server else adversary
    dp = replace(plan.dp, target_epsilon=DEFAULT_EPSILON, target_adversary=adversary)
    least, planned, notes = _replies(replace(config, dp=dp), plan.sampler, plan.noise_adds_up)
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
    """Choose the least noise, the same for all clients, whose planned ε meets `target`."""
    plan = _with_affordable_count(plan, target)
    adversary = target_adversary(plan.dp)
    # The target is for the whole run, so a budget that would end it early must not lower the noise.
    whole_run = replace(plan, budget=BudgetConfig(), rounds=max(1, plan.rounds))

    def epsilon_at(noise: float) -> float:
        return float(getattr(replace(whole_run, noise=noise).planned(), adversary).epsilon)

    if plan.skellam and epsilon_at(_ENDLESS_NOISE) > target:
        raise InputError(
            f"No noise meets ε={target:g} with dp.bits={plan.dp.bits}: rounding alone would move "
            "an update by too much. Raise dp.bits, or lower clients.per_round."
        )
    noise = least_noise(epsilon_at, target)
    text = f"dp.target_epsilon={target:g} against the {adversary} takes "
    note = Note("planning", text=f"{text}dp.{noise_key(plan.dp)}={noise:g}.")
    return _noted(replace(plan, noise=noise), note)


def _with_affordable_count(plan: PrivacyPlan, target: float) -> PrivacyPlan:
    """Drop a `count_std` that would spend all of the target on the count alone."""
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
    return _noted(replace(plan, dp=dp), note)


def calibrated_by_client(plan: PrivacyPlan, names: Sequence[str], kept: KeptNoise) -> PrivacyPlan:
    """Give each client the least noise at which all of its turns meet its own target."""
    population = plan.sampler.population
    targets = _client_targets(plan.dp, names, population)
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
        found = [
            _least_for_client(plan, int(size), int(turns), target) for size, turns, target in kinds
        ]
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
    plan = _noted(plan, Note("planning", text=f"Each client's own noise multiplier is {span}."))
    if kept is not None and any(
        plan.loss_of(client, int(releases[client])).epsilon(plan.delta) > targets[client]
        for client in np.unique(np.stack([places.reshape(-1), noises]), True, axis=1)[1].tolist()
    ):
        return _noted(
            plan,
            "This run keeps the noise that an earlier version chose for each client. That is too "
            "little for some client's target: see its ε in the result. To meet the targets, start "
            "a new run.",
        )
    return plan


def _least_for_client(plan: PrivacyPlan, examples: int, releases: int, target: float) -> float:
    def epsilon_at(noise: float) -> float:
        training = replace(plan, noise=noise).client_loss(examples, releases)
        return (training + plan.queries_loss(examples)).epsilon(plan.delta)

    return least_noise(epsilon_at, float(target))


def _client_targets(dp: DpConfig, names: Sequence[str], population: int) -> NDArray[np.float64]:
    """Each client's target ε. Clients without `names` go by their numbers."""
    targets = np.full(population, dp.target_epsilon or np.nan)
    if not dp.client_epsilon:
        return targets
    names = names or [str(client) for client in range(population)]
    numbers = {name: client for client, name in enumerate(names)}
    if unknown := [name for name in dp.client_epsilon if name not in numbers]:
        raise InputError(
            f"dp.client_epsilon names {_listed(unknown)}, and the clients are {_listed(names)}. "
            "Use their ids."
        )
    for name, target in dp.client_epsilon.items():
        targets[numbers[name]] = target
    if left := [names[client] for client in np.flatnonzero(np.isnan(targets)).tolist()]:
        raise InputError(
            f"dp.client_epsilon gives no target for {_listed(left)}. Add them, or set "
            "dp.target_epsilon for all clients that it leaves out."
        )
    return targets


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + (f" and {more:,} more" if more > 0 else "")


# Projection: a small simulation with a large deployment's noise


def _simulated_config(config: Config, deployment: PrivacyPlan) -> Config:
    """Return the config of the small run without its projection. Its noise is yet to be set."""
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


def _with_projected_noise(deployment: PrivacyPlan, like: PrivacyPlan) -> PrivacyPlan:
    """Scale the noise of `like` so that a round's average has as much as the deployment's."""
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
    plan = replace(
        plan, noise=plan.noise * (_noise_in_average(deployment) / _noise_in_average(plan))
    )
    simulated, deployed = plan.sampler.population, deployment.sampler.population
    if simulated <= deployed:
        return plan
    return _noted(
        plan,
        f"The simulation has {simulated:,} clients and the projection only {deployed:,}, so its "
        "scores may be too good.",
    )


def _noise_in_average(plan: PrivacyPlan) -> float:
    cohort = plan.sampler.per_round
    on_clients = plan.client_noise * math.sqrt(cohort)
    return math.hypot(on_clients, plan.server_noise(plan.clipper.bound)) / cohort


# What callers need before they can plan


def with_cohort(config: Config, population: int) -> Config:
    """Fill in the number of clients, and of clients a round."""
    clients = replace(config.clients, count=population)
    per_round = clients.cohort or max(1, population // 4)
    return replace(config, clients=replace(clients, per_round=per_round))


def standalone_config(config: Config) -> Config:
    """Adapt a config for parties that each plan alone, and so know only their own size."""
    check_suits_lone_party(config)
    if shares_steps(config.dp):
        raise InputError(
            f"Under dp.trust={config.dp.trust} each step of dp=dp_sgd is a sum over the clients, "
            "which a client or a strategy cannot take alone. Use fl_dp.run, or dp.trust=local."
        )
    by_size = takes_default_noise(config.dp) and mechanism_of(config.dp).sizes_are_public
    if not by_size or config.clients.count is None:
        return config
    return replace(config, dp=replace(config.dp, calibrate="per_client"))


def check_suits_lone_party(config: Config) -> None:
    if config.personal.is_on:
        raise InputError(NO_PERSONAL_MODELS)
    if config.data.person:
        raise InputError(
            "data.person needs fl_dp.run or fl-dp's own nodes, which know whose each row is. Here, "
            "make all of a person's rows one example, and leave it out."
        )


def standalone_population(config: Config, examples: int) -> list[int]:
    """Return the clients' sizes, as one party that knows only its own must assume them."""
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
    is_plain = config.dp.clip_scope == "global" and config.has_built_in_noise
    is_plain = is_plain and not config.has_skellam_noise
    return mechanism.private and (other_norm or not is_plain)


def target_adversary(dp: DpConfig) -> Adversary:
    return dp.target_adversary or trust_of(dp).adversary
