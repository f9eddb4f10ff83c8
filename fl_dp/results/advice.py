"""What a user must be told about a plan, beside its ε."""

import math
from typing import Any

from numpy.typing import NDArray

from fl_dp.config.schema import Config, ServerConfig
from fl_dp.data.examples import Data, Examples
from fl_dp.errors import InputError
from fl_dp.notes import Note
from fl_dp.privacy.choices import experimental_warning, mechanism_of
from fl_dp.privacy.combinations import takes_default_noise
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import DEFAULT_EPSILON
from fl_dp.privacy.resolution import check_precision
from fl_dp.results.sites import FEW_SITES

# The default recipe learns with noise 2.6 times the greatest signal; at 20 little is left.
_HOPELESS_NOISE_TO_SIGNAL = 20


def noise_to_signal(plan: PrivacyPlan) -> float:
    """The L2 norm of the noise in a round's average, over the most that its signal can be."""
    clipper = plan.clipper
    noise = plan.average_noise_std * math.sqrt(sum(clipper.sizes))
    return noise / (clipper.bound * clipper.l2_sensitivity)


def warnings_for(plan: PrivacyPlan) -> list[str]:
    """What to say before training. Of a projection, it is the deployment that matters."""
    if plan.projected is not None:
        return list(dict.fromkeys([*plan.notes, *warnings_for(plan.projected)]))
    dp, found = plan.dp, list(plan.notes)
    if experimental := experimental_warning(dp):
        found.append(experimental)
    by_default = takes_default_noise(dp)
    if (by_default or plan.calibrated_against == "server") and not plan.mechanism.clips_examples:
        found += _hopeless(
            plan, f"The default ε={DEFAULT_EPSILON:g}" if by_default else "This target"
        )
    if plan.noise and not plan.pure and plan.delta * plan.units >= 1:
        found.append(
            Note("large_delta", delta=f"{plan.delta:g}", units=f"{plan.units:,} {plan.unit}s")
        )
    return found


def _hopeless(plan: PrivacyPlan, cause: str) -> list[str]:
    if not (ratio := noise_to_signal(plan)) > _HOPELESS_NOISE_TO_SIGNAL:
        return []
    others = "dp=dp_sgd, more clients a round, or a smaller model"
    if plan.calibrated_against == "server":
        others = f"dp.trust=central, {others}"
        if plan.trust.releases_stand_alone:
            others = f"dp.target_adversary=public, dp.trust=distributed, {others}"
    return [
        f"{cause} leaves at least {ratio:,.0f} times more noise than signal in the average, so "
        f"the model will learn little or nothing. Try {others}."
    ]


def preset_advice(config: Config, data: Data, *, harmed: bool = False) -> list[str]:
    """For a table whose run looks like one of a few sites, or was `harmed` by its training."""
    is_flat = isinstance(data.held_out, Examples) and data.held_out.inputs.dim() == 2
    is_table = is_flat and config.data.name == "file" and config.features.get("name") == "none"
    few_sites = mechanism_of(config.dp).clips_examples and (config.clients.count or 0) <= FEW_SITES
    # The preset has a server of its own, and so has whoever tuned the run.
    if not (is_table and config.server == ServerConfig() and (few_sites or harmed)):
        return []
    return [
        "The defaults suit images on many small clients. For a table that a few sites hold, use "
        "+experiment=silos."
    ]


def precision_warnings(plan: PrivacyPlan, weights: NDArray[Any]) -> list[str]:
    """A guarantee that adds up several clients' noise needs each one's to survive rounding."""
    try:
        if plan.client_noise and plan.noise_adds_up and not plan.mechanism.clips_examples:
            check_precision(plan, weights)
    except InputError as error:
        return [Note("coarse_weights", cause=str(error))]
    return []


def caveats_for(plan: PrivacyPlan, *, masked: bool, diagnosed: bool = True) -> list[Note]:
    """What to state with the result. `masked` says that the engine runs real secure aggregation."""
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
