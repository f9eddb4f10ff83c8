"""Warnings, advice and caveats about a privacy plan."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note, as_note
from fl_dp.privacy.choices import experimental_warning
from fl_dp.privacy.combinations import deployed_config, takes_default_noise
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import DEFAULT_EPSILON, make_plan

# The default recipe learns with noise 2.6 times the greatest signal; at 20 little is left.
_HOPELESS_NOISE_TO_SIGNAL = 20
# A remedy is named only if it leaves at most this share of the noise.
_WORTH_TRYING = 0.8
# DP-SGD divides its noise by a client's examples.
_EXAMPLES_FOR_DP_SGD = 10


def noise_to_signal(plan: PrivacyPlan) -> float:
    """Return the L2 norm of the noise in a round's average, over the most its signal can be."""
    clipper = plan.clipper
    noise = plan.average_noise_std * math.sqrt(sum(clipper.sizes))
    return noise / (clipper.bound * clipper.l2_sensitivity)


def planning_notes(plan: PrivacyPlan) -> list[str]:
    """Return the notes on how the plan came about, which are no warnings."""
    return [note for note in plan.notes if as_note(note).code == "planning"]


def warnings_for(plan: PrivacyPlan) -> list[str]:
    """Return what to warn of before training. A projection is judged by its deployment."""
    found = [note for note in plan.notes if note not in planning_notes(plan)]
    plan = plan.projected or plan
    if experimental := experimental_warning(plan.dp):
        found.append(experimental)
    if plan.noise and not plan.pure and plan.delta * plan.units >= 1:
        found.append(
            Note("large_delta", delta=f"{plan.delta:g}", units=f"{plan.units:,} {plan.unit}s")
        )
    return found


def noise_advice(config: Config, plan: PrivacyPlan, *, can_mask: bool = True) -> list[str]:
    """Suggest remedies if the ε leaves too much noise. `can_mask` allows secure aggregation."""
    projects = config.projects
    if plan.projected is not None:
        config, plan = deployed_config(config), plan.projected
    by_default = takes_default_noise(plan.dp)
    if plan.mechanism.clips_examples or not (by_default or plan.calibrated_against == "server"):
        return []
    if not (ratio := noise_to_signal(plan)) > _HOPELESS_NOISE_TO_SIGNAL:
        return []
    # A noise that was given from Python is not in the config, and so cannot be planned anew.
    others = {} if plan.own_noise else _alternatives(config, plan, can_mask)
    if projects:
        # That key is the simulation's, and not the deployment's.
        others.pop("clients.per_round=all", None)
    remedies = [name for name, other in others.items() if _lowers_noise(other, plan)]
    if not plan.own_noise and np.median(plan.client_sizes) >= _EXAMPLES_FOR_DP_SGD:
        local = " dp.trust=local" * (not plan.trust.releases_stand_alone)
        remedies.append(f"dp=dp_sgd{local} (which protects an example, and not a client)")
    cause = f"The default ε={DEFAULT_EPSILON:g}" if by_default else "This target"
    return [
        f"{cause} leaves at least {ratio:,.0f} times more noise than signal in the average, so "
        "the model will learn little or nothing. "
        f"Try {', '.join([*remedies, 'a higher dp.target_epsilon'])} or a smaller model."
    ]


def _alternatives(config: Config, plan: PrivacyPlan, can_mask: bool) -> dict[str, Config]:
    dp = replace(config.dp, target_adversary=plan.calibrated_against)
    clients = replace(config.clients, count=plan.sampler.population)
    config = replace(config, dp=dp, clients=replace(clients, per_round=plan.sampler.per_round))
    changes: dict[str, Any] = {
        "dp.target_adversary=public": {"target_adversary": "public"},
        **({"dp.trust=distributed": {"trust": "distributed"}} if can_mask else {}),
        "dp.trust=central": {"trust": "central", "target_adversary": None},
    }
    others = {name: replace(config, dp=replace(dp, **change)) for name, change in changes.items()}
    everyone = replace(config, clients=replace(clients, per_round="all"))
    return others | {"clients.per_round=all": everyone}


def _lowers_noise(other: Config, plan: PrivacyPlan) -> bool:
    try:
        tried = make_plan(other, plan.clipper.sizes, None, summed=plan.summed)
    except InputError:
        return False
    return noise_to_signal(tried) <= _WORTH_TRYING * noise_to_signal(plan)


def caveats_for(plan: PrivacyPlan, *, masked: bool, diagnosed: bool = True) -> list[Note]:
    """Return the limits of the guarantee. `masked` says that secure aggregation really ran."""
    if not plan.noise:
        return []
    found = [plan.own_noise.claim] if plan.own_noise else []
    if plan.projected is not None:
        found.append(Note("projected"))
    if not plan.dp.secure_rng:
        found.append(Note("seeded_noise"))
    if plan.trust.needs_secure_sum and not masked:
        found.append(Note("simulated_masks"))
    if plan.mechanism.sizes_are_public:
        found.append(Note("public_sizes"))
    names = ["seconds", "replies"] if plan.sampler.poisson else []
    names += ["clipped_fraction", "median_update_norm", "signal_to_noise"] if diagnosed else []
    if names:
        found.append(Note("diagnostics", names=f"{', '.join(names[:-1])} and {names[-1]}"))
    return found


def caveats_on_start(config: Config, plan: PrivacyPlan) -> list[Note]:
    return [Note("starting_weights")] if plan.noise and config.finetune.weights else []
