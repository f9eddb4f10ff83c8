"""What a mod and a strategy are built from, and what the two must agree on."""

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from fl_dp.base.config.compose import Overrides, load_config, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.federation.secure_sum import check_secure_sum
from fl_dp.federation.unused_keys import warned_of_unused_keys
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.combinations import (
    NO_DRAWN_COHORTS,
    NO_PERSONAL_MODELS,
    NO_PROJECTION,
    Refusal,
    check_combination,
    draws_cohorts,
    has_no_noise,
    noise_key,
    takes_default_noise,
)
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import (
    check_can_run,
    check_suits_lone_party,
    make_plan,
    target_adversary,
)
from fl_dp.training.algorithms import requested_algorithm, server_side_algorithm, sums
from fl_dp.training.layout import Layout
from fl_dp.training.models import BATCH_NORM
from fl_dp.training.preparation import network_without_data

_REFUSALS = (
    Refusal(
        lambda c: mechanism_of(c.dp).clips_examples,
        "dp={c.dp.mechanism} clips each example's gradient, and a mod sees only the finished "
        "update. Use dp=update_gaussian, which protects a whole client, or let fl-dp train the "
        "model, with fl_dp.run or its own nodes.",
    ),
    Refusal(
        lambda c: trust_of(c.dp).needs_secure_sum and has_no_noise(c.dp),
        "dp.trust={c.dp.trust} masks shares of the noise, and there is no noise, so nothing would "
        "be masked. Add noise, or use dp.trust=local.",
    ),
    Refusal(
        lambda c: trust_of(c.dp).needs_secure_sum and c.clients.count is None,
        "clients.count is missing, and a node's share of the noise depends on it. Set it to the "
        "number of nodes.",
    ),
    Refusal(
        lambda c: c.dp.has_target and c.clients.count is None,
        "clients.count is missing, and the noise for dp.target_epsilon depends on it. Set it to "
        "the number of nodes.",
    ),
    Refusal(lambda c: c.projects, NO_PROJECTION),
    Refusal(lambda c: c.personal.is_on, NO_PERSONAL_MODELS),
    Refusal(draws_cohorts, NO_DRAWN_COHORTS),
    Refusal(
        lambda c: c.resume is not None,
        "resume does not apply to your own Flower app, which has no checkpoint. Leave it out.",
    ),
)
# Limits that the server keeps on a node's behalf. A node that has none accepts any.
_ENTRUSTED = ("dp.target_epsilon", "budget.max_epsilon", "dp.delta", "dp.adaptive.count_std")


def app_config(overrides: Overrides) -> Config:
    asked = Asked(override_list(overrides), "app")
    config = warned_of_unused_keys(
        load_config(overrides), asked, partial(warnings.warn, stacklevel=4)
    )
    for refusal in _REFUSALS:
        if refusal.applies(config):
            raise InputError(refusal.message.format(c=config))
    check_can_run(config)
    check_combination(config, summed=sums(server_side_algorithm(config, "Your own Flower app")))
    return config


def layout_of(model: nn.Module | None, config: Config) -> Layout | None:
    """The tensors that a run of fl-dp's own would release of `model`."""
    if model is None:
        return None
    # The app trains its own model, as it is.
    as_it_is = replace(config, device="cpu", model={BATCH_NORM: "keep"})
    return network_without_data(model, as_it_is).layout


def lone_plan(config: Config, sizes: Sequence[int]) -> PrivacyPlan:
    """Make the plan without counting the nodes. Only a target or a share depends on them."""
    clients, dp = config.clients, config.dp
    population = clients.count or (clients.cohort or 4 * (dp.min_replies or 1)) * dp.bands
    return app_plan(config, sizes, population, agreed_noise(config, sizes))


def agreed_noise(config: Config, sizes: Sequence[int]) -> float | None:
    """The default noise, if `config` takes it. Each side finds it from the overrides alone.

    Without `clients.count`, it allows for a node that takes part in as many rounds as it could.
    """
    if not takes_default_noise(config.dp):
        return None
    if config.clients.count is None:
        cohort = config.clients.cohort or config.dp.min_replies or 1
        clients = replace(config.clients, count=cohort * config.dp.bands, per_round=cohort)
        config = replace(config, clients=clients)
    return app_plan(config, sizes, config.clients.count or 0, None).noise


def app_plan(
    config: Config, sizes: Sequence[int], population: int, noise: float | None
) -> PrivacyPlan:
    check_suits_lone_party(config)
    summed = sums(requested_algorithm(config))
    plan = make_plan(config, sizes, [0] * population, noise, summed=summed, real_server=True)
    check_secure_sum(plan)
    return plan


def securely(config: Config) -> Config:
    return replace(config, dp=replace(config.dp, secure_rng=True))


def terms_of(config: Config, plan: PrivacyPlan) -> dict[str, Any]:
    """List, by config key, the settings on which the mod and the strategy must agree."""
    dp = plan.dp
    target = dp.target_epsilon if target_adversary(dp) == "public" else None
    cap = plan.budget.max_epsilon if plan.server_adds_noise else None
    of_shares = {
        "clients.count": plan.sampler.population,
        "clients.per_round": plan.sampler.per_round,
        "dp.min_replies": plan.min_replies,
        "dp.colluders": plan.colluders,
        "dp.bits": dp.bits,
    }
    own = plan.own_noise and f"{plan.own_noise.name} {plan.own_noise.identity[:12]}"
    # A calibrated noise follows from the keys before it, so a difference is named by its cause.
    return {
        "dp": dp.mechanism,
        "dp.trust": dp.trust,
        "dp.clipping_norm": float(dp.clipping_norm),
        "dp.clip_scope": dp.clip_scope,
        "dp.adaptive.enabled": dp.adaptive.enabled,
        # Only under BLT does it change what a release costs.
        "dp.correlation": dp.correlation if dp.buffered else None,
        "clients.sampling": "poisson" if plan.sampler.poisson else "cyclic",
        "finetune.freeze": config.finetune.freeze,
        "noise": own or ("skellam" if plan.skellam else "auto"),
        **(of_shares if plan.trust.needs_secure_sum else {}),
        f"dp.{noise_key(dp)}": plan.noise,
        "dp.secure_rng": dp.secure_rng,
        "dp.target_epsilon": target,
        "budget.max_epsilon": cap,
        "dp.delta": dp.delta if target or cap else None,
        "dp.adaptive.count_std": plan.count_noise if dp.adaptive.enabled else None,
    }


def disagreement(node: Mapping[str, Any], server: Mapping[str, Any]) -> str | None:
    """Describe the first setting that differs to either side's harm, if there is one."""
    for key, own in node.items():
        if not _accepts(key, own, server.get(key)):
            return (
                f"PrivacyMod has {key}={own}, and PrivateStrategy has {server.get(key)}. Give both "
                "the same overrides."
            )
    return None


def _accepts(key: str, own: Any, asked: Any) -> bool:
    if own == asked or (own is None and key in _ENTRUSTED):
        return True
    if key == "dp.adaptive.count_std":
        # Its default grows with the cohort, which a node may not know. More costs the node less.
        return isinstance(asked, int | float) and asked > own
    # A node's noise may be more secret than is asked.
    return key == "dp.secure_rng" and own is True


def seal(plan: PrivacyPlan, run: str, round_number: int) -> str:
    """What a reply carries to show that a mod made it, under this plan and for this round."""
    return hashlib.sha256(json.dumps([plan.digest, run, round_number]).encode()).hexdigest()
