"""The combinations of settings that no account covers, each with the message that refuses it.

`make_plan` checks them all. Most need only the config, so a command checks those before it loads.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fl_dp.base.config.schema import BudgetConfig, Config, DpConfig, ProjectionConfig
from fl_dp.base.errors import InputError
from fl_dp.privacy.choices import mechanism_of, shares_steps, trust_of

if TYPE_CHECKING:
    from fl_dp.privacy.own_noise import OwnNoise

# Within these limits float32 neither loses the bound nor overflows on the noise.
LEAST_BOUND = 1e-9
GREATEST_SCALE = 1e30
# Its sensitivity is a sum over all of them.
_MOST_BUFFERED_ROUNDS = 1_000_000
_IF_GAUSSIAN = "If its draws are independent standard normals, set standard_normal = True in it."
SHARED_STEPS_ARE_PLAIN = (
    "Under distributed or central trust the server takes the steps of dp=dp_sgd, so no client "
    "trains by an algorithm of its own. Use algorithm=fedavg, or dp.trust=local."
)
NO_DRAWN_COHORTS = (
    "Uniform cohorts and samplers are for simulations. Real clients take turns, which gives each "
    "the fewest. Use clients.sampling=cyclic."
)
NO_PERSONAL_MODELS = (
    "personal.* is for simulations. Here every layer that trains is released, so leave it out."
)
NO_PROJECTION = (
    "projection.* adds less noise than its ε needs, so it is for fl-dp's own simulations alone. "
    "Leave it out."
)


@dataclass(frozen=True)
class Refusal:
    applies: Callable[[Config], bool]
    # Formatted with the config as `c`.
    message: str


@dataclass(frozen=True)
class NoiseRefusal:
    applies: Callable[[Config, "OwnNoise"], bool]
    # Formatted with the config as `c`, and the name of the noise as `noise`.
    message: str


def check_combination(
    config: Config, noise: "OwnNoise | None" = None, *, summed: bool = True
) -> None:
    """Raise an `InputError` for the first refusal that applies.

    `noise` is the user's own, if any. `summed` is False if the server combines replies by a rule
    other than their sum. A projection is checked as the deployment that it stands for.
    """
    if config.projects:
        _refuse(config, PROJECTION_REFUSALS.values())
        config = deployed_config(config)
    _refuse(config, REFUSALS.values())
    if not summed:
        _refuse(config, [UNSUMMED_REFUSAL])
    for own in OWN_NOISE_REFUSALS.values():
        if noise is not None and own.applies(config, noise):
            raise InputError(own.message.format(c=config, noise=noise.name))


def _refuse(config: Config, refusals: Iterable[Refusal]) -> None:
    for refusal in refusals:
        if refusal.applies(config):
            raise InputError(refusal.message.format(c=config))


REFUSALS = {
    "mechanism_needs_local_trust": Refusal(
        lambda c: not (trust_of(c.dp).releases_stand_alone or mechanism_of(c.dp).any_trust),
        "dp={c.dp.mechanism} is accounted for under local trust only, not dp.trust={c.dp.trust}. "
        "Use dp.trust=local or dp=update_gaussian.",
    ),
    "skellam_needs_shared_updates": Refusal(
        lambda c: (
            c.has_skellam_noise
            and mechanism_of(c.dp).private
            and not (trust_of(c.dp).needs_secure_sum and mechanism_of(c.dp).clips == "update")
        ),
        "noise=skellam is accounted for in secure sums of whole updates alone. Use "
        "dp=update_gaussian with dp.trust=distributed, or noise=auto.",
    ),
    "shared_steps_have_one_noise": Refusal(
        lambda c: shares_steps(c.dp) and c.dp.per_client and not has_no_noise(c.dp),
        "Under dp.trust={c.dp.trust} all clients' examples have one noise and one ε. Set "
        "dp.target_epsilon with dp.calibrate=shared and no dp.client_epsilon, or dp.trust=local.",
    ),
    "shared_steps_need_cyclic": Refusal(
        lambda c: shares_steps(c.dp) and samples_by_poisson(c),
        "dp=dp_sgd samples examples, and is not accounted for with sampled clients too. Use "
        "clients.sampling=cyclic.",
    ),
    "shared_steps_need_fedavg": Refusal(
        lambda c: shares_steps(c.dp) and c.algorithm not in ({}, {"name": "fedavg"}),
        SHARED_STEPS_ARE_PLAIN,
    ),
    "shared_steps_have_one_model": Refusal(
        lambda c: shares_steps(c.dp) and bool(c.personal.layers),
        "Under dp.trust={c.dp.trust} each step of dp=dp_sgd is the server's, so no client can "
        "train personal.layers. Use dp.trust=local, or personal.epochs.",
    ),
    "personal_layers_have_no_one_score": Refusal(
        lambda c: bool(c.personal.layers) and bool(c.evaluate.epsilon or c.compare_sites),
        "evaluate.epsilon and compare_sites score the global model, which lacks the "
        "personal.layers. Set evaluate.epsilon=null and compare_sites=false.",
    ),
    "laplace_needs_its_scale": Refusal(
        lambda c: (
            noise_key(c.dp) == "laplace_scale"
            and c.dp.laplace_scale is None
            and not c.dp.target_epsilon
        ),
        "dp={c.dp.mechanism} does not use dp.noise_multiplier. Set dp.laplace_scale, or "
        "dp.target_epsilon.",
    ),
    "bound_out_of_range": Refusal(
        lambda c: not LEAST_BOUND <= c.dp.clipping_norm <= GREATEST_SCALE,
        "dp.clipping_norm={c.dp.clipping_norm} is beyond floating-point arithmetic. "
        f"Keep it between {LEAST_BOUND:g} and {GREATEST_SCALE:g}.",
    ),
    "adaptive_needs_central_global": Refusal(
        lambda c: (
            c.dp.adaptive.enabled and not (_server_adds_noise(c.dp) and c.dp.clip_scope == "global")
        ),
        "dp.adaptive.enabled has the server count clipped updates, so it needs dp.trust=central, "
        "dp=update_gaussian and dp.clip_scope=global.",
    ),
    "bands_need_central_cyclic": Refusal(
        lambda c: c.dp.correlated and (not _server_adds_noise(c.dp) or samples_by_poisson(c)),
        "{c.dp.correlated_by} has the server correlate noise over a fixed schedule, so it needs "
        "dp.trust=central, dp=update_gaussian and clients.sampling=cyclic, or other cohorts that "
        "are known beforehand.",
    ),
    "bands_need_fixed_bound": Refusal(
        lambda c: c.dp.correlated and c.dp.adaptive.enabled,
        "{c.dp.correlated_by} is accounted for with one bound in all rounds. "
        "Set dp.adaptive.enabled=false, or leave the noise independent.",
    ),
    "buffers_need_fewer_rounds": Refusal(
        lambda c: c.dp.buffered and c.rounds > _MOST_BUFFERED_ROUNDS,
        f"dp.correlation=blt is accounted for over at most {_MOST_BUFFERED_ROUNDS:,} rounds. Lower "
        "rounds, or use dp.bands.",
    ),
    "bands_exceed_gap": Refusal(
        lambda c: (
            c.clients.count is not None
            and c.clients.cohort is not None
            and not (c.dp.buffered or draws_cohorts(c))
            and c.dp.bands > max(1, c.clients.count // c.clients.cohort)
        ),
        "dp.bands={c.dp.bands} is more than the least gap between one client's rounds, which is "
        "{c.clients.count} // {c.clients.cohort}. Lower dp.bands or clients.per_round.",
    ),
    "poisson_needs_central_trust": Refusal(
        lambda c: _counts_on_poisson(c) and not trust_of(c.dp).trusts_server,
        "clients.sampling=poisson earns nothing against a server that sees who took part. "
        "Use clients.sampling=cyclic or dp.trust=central.",
    ),
    "target_needs_noise": Refusal(
        lambda c: c.dp.target_epsilon is not None and has_no_noise(c.dp),
        "dp.target_epsilon cannot be met with dp=none or with the noise set to 0. "
        "Drop the target, or that setting.",
    ),
    "client_targets_need_noise": Refusal(
        lambda c: bool(c.dp.client_epsilon) and has_no_noise(c.dp),
        "dp.client_epsilon cannot be met with dp=none or with the noise set to 0. "
        "Drop those targets, or that setting.",
    ),
    # An idle `dp.calibrate` is cleared before these two, but not in a config that a node is sent.
    "per_client_needs_dp_sgd": Refusal(
        lambda c: (
            c.dp.per_client and not has_no_noise(c.dp) and not mechanism_of(c.dp).clips_examples
        ),
        "dp.client_epsilon and a noise for each client need dp=dp_sgd, where each client protects "
        "its own examples alone. For dp={c.dp.mechanism}, set dp.client_epsilon=null.",
    ),
    "per_client_needs_target": Refusal(
        lambda c: c.dp.per_client and not has_no_noise(c.dp) and not is_calibrated(c.dp),
        "dp.calibrate=per_client finds each client's noise from a target. Set dp.target_epsilon "
        "or dp.client_epsilon, or dp.calibrate=shared to use dp.noise_multiplier.",
    ),
    "examples_must_not_displace": Refusal(
        lambda c: c.train.max_examples is not None and mechanism_of(c.dp).clips_examples,
        "train.max_examples draws a fixed number of examples, so one would displace another, which "
        "dp={c.dp.mechanism} does not account for. Set it to null, and lower train.batch_size or "
        "rounds.",
    ),
    "cap_needs_noise": Refusal(
        lambda c: c.budget.max_epsilon is not None and has_no_noise(c.dp),
        "budget.max_epsilon cannot be kept with dp=none or with the noise set to 0. "
        "Drop the cap, or add noise.",
    ),
    "no_target_against_trusted_server": Refusal(
        lambda c: (
            # A stored run may have taken the default noise with it.
            (c.dp.target_epsilon is not None or (takes_default_noise(c.dp) and not c.resume))
            and trust_of(c.dp).trusts_server
            and c.dp.target_adversary == "server"
        ),
        "dp.target_adversary=server cannot be met under dp.trust=central, where the server sees "
        "updates without noise. Use dp.target_adversary=public, or dp.trust=distributed.",
    ),
    "release_cap_needs_cyclic": Refusal(
        lambda c: c.budget.max_releases is not None and _counts_on_poisson(c),
        "budget.max_releases would make replies depend on earlier Poisson samples, which the "
        "accounting does not cover. Use budget.max_epsilon or clients.sampling=cyclic.",
    ),
    "people_are_split_by_id": Refusal(
        lambda c: (
            bool(c.data.person) and (c.data.stratify or c.partition.name in ("dirichlet", "shards"))
        ),
        "data.person keeps each person's rows together, and they may have several labels. Use "
        "data.stratify=false, and partition=iid or partition=natural.",
    ),
    "person_sites_need_person": Refusal(
        lambda c: c.data.person_sites > 1 and not c.data.person,
        "data.person_sites counts the sites of one data.person. Name that column too.",
    ),
    "shared_people_have_one_target": Refusal(
        lambda c: c.data.person_sites > 1 and bool(c.dp.client_epsilon),
        "With data.person_sites={c.data.person_sites} a strict site's people may be at a lax one "
        "too, so dp.client_epsilon would not hold for them. Give all one dp.target_epsilon.",
    ),
    "only_glm_holds_none_out": Refusal(
        lambda c: not c.data.test_fraction and (not c.is_glm or bool(c.evaluate.epsilon)),
        "data.test_fraction=0 leaves no rows to score on. Raise it.",
    ),
    "glm_needs_target": Refusal(
        lambda c: (
            c.is_glm
            and not has_no_noise(c.dp)
            and not (is_calibrated(c.dp) and _has_gaussian_queries(c) and not c.dp.client_epsilon)
        ),
        "model=glm is fitted by queries with one Gaussian noise, which follows from an ε. Use "
        "dp=dp_sgd with dp.target_epsilon, and no other noise, projection or dp.client_epsilon.",
    ),
    "evaluation_needs_gaussian": Refusal(
        lambda c: bool(c.evaluate.epsilon) and not _has_gaussian_queries(c),
        "evaluate.epsilon has Gaussian noise, and goes with no other noise and no projection. Use "
        "dp=dp_sgd or dp=update_gaussian.",
    ),
    "evaluation_is_outside_budget": Refusal(
        lambda c: bool(c.evaluate.epsilon) and c.budget != BudgetConfig(),
        "Training may spend all of budget.*, and leave nothing for evaluate.epsilon. Set "
        "dp.target_epsilon in its place.",
    ),
    "cohort_exceeds_clients": Refusal(
        lambda c: c.clients.count is not None and (c.clients.cohort or 0) > c.clients.count,
        "clients.per_round={c.clients.per_round} is more than clients.count={c.clients.count}. "
        "Lower it.",
    ),
    "min_replies_exceeds_cohort": Refusal(
        lambda c: c.clients.cohort is not None and (c.dp.min_replies or 0) > c.clients.cohort,
        "dp.min_replies={c.dp.min_replies} is more than clients.per_round={c.clients.per_round}, "
        "so every round would abort. Lower it.",
    ),
}
# For a server that combines replies by a rule other than their sum.
UNSUMMED_REFUSAL = Refusal(
    lambda c: mechanism_of(c.dp).private and not trust_of(c.dp).releases_stand_alone,
    "dp.trust={c.dp.trust} holds only for the sum of the replies, and this algorithm combines "
    "them by another rule, or encodes them. Use dp.trust=local, or an algorithm that averages.",
)
PROJECTION_REFUSALS = {
    "projection_needs_population": Refusal(
        lambda c: c.projection.population is None,
        "projection.per_round needs projection.population, the clients of the whole deployment.",
    ),
    "projection_needs_whole_clients": Refusal(
        lambda c: mechanism_of(c.dp).clips_examples,
        "A projection cannot stand in for dp={c.dp.mechanism}, whose noise follows each client's "
        "own examples and not the cohort. Leave projection.* out.",
    ),
    "projection_has_no_integers": Refusal(
        lambda c: c.has_skellam_noise,
        "A projection cannot stand in for noise=skellam, whose rounding follows the real cohort. "
        "Use noise=auto.",
    ),
    "projection_draws_no_cohorts": Refusal(
        lambda c: draws_cohorts(c),
        "A projection cannot tell a deployment's turns under clients.sampling="
        "{c.clients.sampling}. Use cyclic or Poisson cohorts.",
    ),
    "projection_has_no_budget": Refusal(
        lambda c: c.budget != BudgetConfig(),
        "budget.* would cap the simulation's own ε, and not the projected one. Leave it out, and "
        "set dp.target_epsilon.",
    ),
    "simulated_cohort_exceeds_clients": REFUSALS["cohort_exceeds_clients"],
    "projected_cohort_exceeds_population": Refusal(
        lambda c: (c.projection.per_round or 0) > (c.projection.population or 0),
        "projection.per_round={c.projection.per_round} is more than projection.population="
        "{c.projection.population}. Lower it.",
    ),
    "simulated_cohort_exceeds_projected": Refusal(
        lambda c: (c.clients.cohort or 0) > (_projected_cohort(c) or math.inf),
        "clients.per_round={c.clients.cohort} is more than the projection has in a round. Lower "
        "it, or raise projection.per_round or projection.population.",
    ),
}
OWN_NOISE_REFUSALS = {
    "own_noise_has_no_bands": NoiseRefusal(
        lambda c, n: c.dp.correlated,
        "{c.dp.correlated_by} is a noise of its own, and cannot be combined with {noise}. Leave "
        "dp.bands and dp.correlation out, and correlate the draws in that class.",
    ),
    "state_needs_central_cyclic": NoiseRefusal(
        lambda c, n: (
            n.stateful
            and (not _server_adds_noise(c.dp) or samples_by_poisson(c) or c.dp.adaptive.enabled)
        ),
        "{noise} keeps state across rounds, which is accounted for only on a trusted server with "
        "a fixed schedule and bound. Use dp.trust=central, clients.sampling=cyclic and "
        "dp.adaptive.enabled=false.",
    ),
    "state_needs_total_loss": NoiseRefusal(
        lambda c, n: n.stateful and not n.states_total_loss,
        "{noise} correlates rounds, so the losses of single releases do not add up. Give it a "
        "total_loss method.",
    ),
    "shares_need_gaussian": NoiseRefusal(
        lambda c, n: trust_of(c.dp).needs_secure_sum and not n.standard_normal,
        "dp.trust=distributed needs shares that add up to the whole noise, and those of {noise} "
        f"may not. Use local or central trust. {_IF_GAUSSIAN}",
    ),
    "poisson_needs_gaussian": NoiseRefusal(
        lambda c, n: samples_by_poisson(c) and not n.standard_normal,
        "Poisson cohorts are accounted for with Gaussian noise only, and not with {noise}. Set "
        f"clients.sampling=cyclic. {_IF_GAUSSIAN}",
    ),
    "example_sampling_needs_gaussian": NoiseRefusal(
        lambda c, n: mechanism_of(c.dp).clips_examples and not n.standard_normal,
        "The sampled steps of dp={c.dp.mechanism} are accounted for with Gaussian noise only, and "
        f"not with {{noise}}. Use dp=update_gaussian. {_IF_GAUSSIAN}",
    ),
    "adaptive_needs_gaussian": NoiseRefusal(
        lambda c, n: c.dp.adaptive.enabled and not n.standard_normal,
        "dp.adaptive.enabled divides Gaussian noise between the updates and a count, which does "
        f"not hold for {{noise}}. Set it to false. {_IF_GAUSSIAN}",
    ),
}


# What a config implies


def has_gaussian_noise(config: Config) -> bool:
    """Whether the config's own noise is like that of a query, so that one ε can state both."""
    return mechanism_of(config.dp).noise == "gaussian" and config.has_built_in_noise


def _has_gaussian_queries(config: Config) -> bool:
    return has_gaussian_noise(config) and not config.projects


def noise_key(dp: DpConfig) -> str:
    return mechanism_of(dp).noise_key


def stated_noise(dp: DpConfig) -> float:
    """Return z, or the Laplace scale, as the config gives it. It is 0 if none is given."""
    return (getattr(dp, noise_key(dp)) or 0.0) if mechanism_of(dp).private else 0.0


def has_no_noise(dp: DpConfig) -> bool:
    # A target replaces any stated noise, but a stated zero says that none is wanted.
    return not mechanism_of(dp).private or getattr(dp, noise_key(dp)) == 0


def takes_default_noise(dp: DpConfig) -> bool:
    """Whether no multiplier and no target is given. Laplace noise has no default."""
    takes_multiplier = mechanism_of(dp).private and noise_key(dp) == "noise_multiplier"
    return takes_multiplier and dp.noise_multiplier is None and not dp.has_target


def is_calibrated(dp: DpConfig) -> bool:
    """Whether the noise follows from an ε, and so from the clients and the rounds."""
    return dp.has_target or takes_default_noise(dp)


def samples_by_poisson(config: Config) -> bool:
    if config.clients.sampling == "auto":
        return trust_of(config.dp).trusts_server and not (
            config.dp.correlated or shares_steps(config.dp)
        )
    return config.clients.sampling == "poisson"


def draws_cohorts(config: Config) -> bool:
    """Whether all cohorts are drawn before training, so that the turns follow from that draw."""
    return config.clients.sampling in ("uniform", "custom")


def deployed_config(config: Config) -> Config:
    """Return the config of the deployment that `config` projects."""
    cohort, population = _projected_cohort(config), config.projection.population
    clients = replace(config.clients, count=population, per_round=cohort)
    return replace(config, clients=clients, projection=ProjectionConfig())


def _projected_cohort(config: Config) -> int | None:
    """Return the deployment's cohort: by default the simulation's share, once that is known."""
    projection, clients = config.projection, config.clients
    if projection.per_round or not (projection.population and clients.count and clients.cohort):
        return projection.per_round
    return max(1, projection.population * clients.cohort // clients.count)


def _counts_on_poisson(config: Config) -> bool:
    return samples_by_poisson(config) and mechanism_of(config.dp).private


def _server_adds_noise(dp: DpConfig) -> bool:
    mechanism = mechanism_of(dp)
    return trust_of(dp).trusts_server and mechanism.clips == "update" and mechanism.any_trust
