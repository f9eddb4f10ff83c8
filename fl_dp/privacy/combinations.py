"""Which settings may go together. Needs only the config, so a refusal comes at once."""

from collections.abc import Callable
from dataclasses import dataclass

from fl_dp.config.schema import Config, DpConfig
from fl_dp.errors import InputError

# Within these limits float32 neither loses the bound nor overflows on the noise.
LEAST_BOUND = 1e-9
GREATEST_SCALE = 1e30


def is_laplace(dp: DpConfig) -> bool:
    return dp.mechanism.endswith("laplace")


def noise_key(dp: DpConfig) -> str:
    return "laplace_scale" if is_laplace(dp) else "noise_multiplier"


def stated_noise(dp: DpConfig) -> float:
    """z or b as configured, in units of the bound."""
    return 0.0 if dp.mechanism == "none" else getattr(dp, noise_key(dp)) or 0.0


def samples_by_poisson(config: Config) -> bool:
    if config.clients.sampling == "auto":
        return config.dp.trust == "central" and config.dp.bands == 1
    return config.clients.sampling == "poisson"


def _has_no_noise(dp: DpConfig) -> bool:
    # A target replaces any stated noise, but a stated zero says that none is wanted.
    return dp.mechanism == "none" or getattr(dp, noise_key(dp)) == 0


def _central_gaussian(dp: DpConfig) -> bool:
    return dp.trust == "central" and dp.mechanism == "update_gaussian"


@dataclass(frozen=True)
class Refusal:
    applies: Callable[[Config], bool]
    # Formatted with the config as `c`.
    message: str


REFUSALS = {
    "mechanism_needs_local_trust": Refusal(
        lambda c: c.dp.trust != "local" and c.dp.mechanism not in ("update_gaussian", "none"),
        "dp={c.dp.mechanism} is accounted for under local trust only, not dp.trust={c.dp.trust}. "
        "Use dp.trust=local or dp=update_gaussian.",
    ),
    "laplace_needs_its_scale": Refusal(
        lambda c: is_laplace(c.dp) and c.dp.laplace_scale is None and not c.dp.target_epsilon,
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
            c.dp.adaptive.enabled and not (_central_gaussian(c.dp) and c.dp.clip_scope == "global")
        ),
        "dp.adaptive.enabled has the server count clipped updates, so it needs dp.trust=central, "
        "dp=update_gaussian and dp.clip_scope=global.",
    ),
    "bands_need_central_cyclic": Refusal(
        lambda c: c.dp.bands > 1 and (not _central_gaussian(c.dp) or samples_by_poisson(c)),
        "dp.bands={c.dp.bands} has the server correlate noise over a fixed schedule, so it needs "
        "dp.trust=central, dp=update_gaussian and clients.sampling=cyclic.",
    ),
    "bands_need_fixed_bound": Refusal(
        lambda c: c.dp.bands > 1 and c.dp.adaptive.enabled,
        "dp.bands={c.dp.bands} is accounted for with one bound in all rounds. "
        "Set dp.adaptive.enabled=false or dp.bands=1.",
    ),
    "bands_exceed_gap": Refusal(
        lambda c: (
            c.clients.count is not None
            and c.clients.per_round is not None
            and c.dp.bands > max(1, c.clients.count // c.clients.per_round)
        ),
        "dp.bands={c.dp.bands} is more than the least gap between one client's rounds, which is "
        "{c.clients.count} // {c.clients.per_round}. Lower dp.bands or clients.per_round.",
    ),
    "poisson_needs_central_trust": Refusal(
        lambda c: samples_by_poisson(c) and c.dp.trust != "central",
        "clients.sampling=poisson earns nothing against a server that sees who took part. "
        "Use clients.sampling=cyclic or dp.trust=central.",
    ),
    "target_needs_noise": Refusal(
        lambda c: c.dp.target_epsilon is not None and _has_no_noise(c.dp),
        "dp.target_epsilon cannot be met with dp=none or with the noise set to 0. "
        "Drop the target, or that setting.",
    ),
    "cap_needs_noise": Refusal(
        lambda c: c.budget.max_epsilon is not None and _has_no_noise(c.dp),
        "budget.max_epsilon cannot be kept with dp=none or with the noise set to 0. "
        "Drop the cap, or add noise.",
    ),
    "no_target_against_trusted_server": Refusal(
        lambda c: (
            c.dp.target_epsilon is not None
            and c.dp.trust == "central"
            and c.dp.target_adversary == "server"
        ),
        "dp.target_adversary=server cannot be met under dp.trust=central, where the server sees "
        "updates without noise. Use dp.target_adversary=public, or dp.trust=distributed.",
    ),
    "release_cap_needs_cyclic": Refusal(
        lambda c: c.budget.max_releases is not None and samples_by_poisson(c),
        "budget.max_releases would make replies depend on earlier Poisson samples, which the "
        "accounting does not cover. Use budget.max_epsilon or clients.sampling=cyclic.",
    ),
    "period_needs_release_cap": Refusal(
        lambda c: c.budget.period_rounds is not None and c.budget.max_releases is None,
        "budget.period_rounds only says when budget.max_releases renews. Set that too, or drop it.",
    ),
    "cohort_exceeds_clients": Refusal(
        lambda c: c.clients.count is not None and (c.clients.per_round or 0) > c.clients.count,
        "clients.per_round={c.clients.per_round} is more than clients.count={c.clients.count}. "
        "Lower it.",
    ),
    "min_replies_exceeds_cohort": Refusal(
        lambda c: c.clients.per_round is not None and (c.dp.min_replies or 0) > c.clients.per_round,
        "dp.min_replies={c.dp.min_replies} is more than clients.per_round={c.clients.per_round}, "
        "so every round would abort. Lower it.",
    ),
}


def check_combination(config: Config) -> None:
    for refusal in REFUSALS.values():
        if refusal.applies(config):
            raise InputError(refusal.message.format(c=config))
