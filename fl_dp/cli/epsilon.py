"""`fl-dp epsilon`: what a run would cost in privacy, without training.

torch is imported only for a plan that follows from the data, the model or the user's own code.
"""

import json
import math
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from fl_dp.base.atomic import expanded
from fl_dp.base.config.compose import load_config, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import MAX_CLIENTS, Config, DataConfig
from fl_dp.base.errors import InputError, TooManyClients, warn
from fl_dp.base.imports import quick_imports
from fl_dp.base.notes import as_note
from fl_dp.cli.options import config_parser
from fl_dp.federation.defaults import Federation, model_kind, with_rates, with_schedule
from fl_dp.federation.unused_keys import (
    Facts,
    check_settled,
    unused_in_data,
    warned_of_unused_keys,
    without_unused_keys,
)
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.combinations import has_no_noise
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import follows_model, make_plan
from fl_dp.results.advice import noise_advice, planning_notes, warnings_for
from fl_dp.results.record import client_privacy, collusion_record, privacy_record, projection_record
from fl_dp.results.wording import client_lines, collusion_lines, describe, projection_lines
from fl_dp.training.algorithm_names import BUILT_IN_SUMS, builtin_algorithm

# The default run's tensors, clients and examples of each. Tests compare them with the real ones.
_SIZES, _CLIENTS, _EXAMPLES = (784 * 128, 128, 128 * 64, 64, 64 * 10, 10), 1000, 4
# The settings that cannot change the data or the model.
_ASIDE = ("seed", "rounds", "clients", "train", "server", "dp", "budget", "projection", "left_open")


def main(arguments: list[str]) -> int:
    parser = config_parser("epsilon", "What a run would cost in privacy.")
    options = parser.parse_intermixed_args(arguments)
    config = load_config(options.overrides, options.config_dir)
    asked = Asked(override_list(options.overrides))
    if config.resume is None:
        check_settled(config, asked)

    if trust_of(config.dp).trusts_server:
        # Its figures need this in any case, and here it comes before any code of the user's.
        with quick_imports(for_good=True):
            import_module("dp_accounting")

    # A user's model may print as it is built.
    with redirect_stdout(sys.stderr):
        needs_data = (
            config.resume or not config.clients.count or mechanism_of(config.dp).sizes_are_public
        )
        names: tuple[str, ...] = ()
        if not needs_data:
            config, plan, names = _with_any_queries(config, asked)
        elif _has_default_clients(config):
            config, plan = _for_default_clients(config, asked)
        else:
            config, plan, names = _from_data(config, asked)
    for warning in (*warnings_for(plan), *noise_advice(config, plan)):
        warn(warning)
    figures = _figures(plan, names)
    print(json.dumps(figures, allow_nan=False) if options.json else _text(plan, figures))
    return 0


def _from_data(config: Config, asked: Asked) -> tuple[Config, PrivacyPlan, tuple[str, ...]]:
    """Plan as a run would, and return its config, its plan and the clients' names."""
    with quick_imports(for_good=True):
        from fl_dp.experiments.preparation import prepare
        from fl_dp.results.resume import resumed_config
        from fl_dp.results.setup_advice import unit_advice

    setup = prepare(resumed_config(config, asked.overrides), asked=asked, sample_features=True)
    unused = [note for note in setup.warnings if as_note(note).code == "idle"]
    for advice in (*unused, *unit_advice(setup.recipe.plan, setup.data)):
        warn(advice)
    return setup.recipe.config, setup.recipe.plan, setup.data.client_names


def _with_any_queries(config: Config, asked: Asked) -> tuple[Config, PrivacyPlan, tuple[str, ...]]:
    """Plan from the data if the run may ask queries of it, and otherwise without."""
    data, recalibrates = config.data, config.server.recalibrate
    of_own_data = data.is_users and (data.prepare == "private" or recalibrates is None)
    ends_in_queries = config.is_glm or config.evaluate.epsilon
    if (of_own_data or recalibrates or ends_in_queries) and not (
        has_no_noise(config.dp) or config.projects
    ):
        is_absent = data.name == "file" and not (data.path and expanded(data.path).exists())
        with suppress(TooManyClients):
            if not is_absent and (config.clients.count or 0) <= MAX_CLIENTS:
                return _from_data(config, asked)
        if ends_in_queries:
            raise InputError(
                "model=glm and evaluate.epsilon are planned from the data, and there is none for "
                "so many clients. Give data.path, with made-up rows if need be."
            )
        warn(
            "There is no data for so many clients, so this leaves out private preparation and "
            "recalibration. Under a target they raise the noise, and otherwise the ε."
        )
    return *_for_any_population(config, asked), ()


def _has_default_clients(config: Config) -> bool:
    if config.clients.count or config.clients.per_round == "all" or follows_model(config):
        return False
    return not mechanism_of(config.dp).sizes_are_public and _has_default_model(config)


def _has_default_model(config: Config) -> bool:
    default = load_config()
    return replace(config, **{key: getattr(default, key) for key in _ASIDE}) == default


def _for_default_clients(config: Config, asked: Asked) -> tuple[Config, PrivacyPlan]:
    """Give what `_from_data` would, without loading the digits or building their model."""
    settled, unused = without_unused_keys(config, asked)
    config = _by_rules(settled, _CLIENTS, _SIZES)
    plan = make_plan(config, _SIZES, [_EXAMPLES] * _CLIENTS, may_project=True)
    facts = Facts(plan.sampler.per_round, _EXAMPLES)
    for note in (unused_in_data(settled, asked, facts) | unused).values():
        warn(note)
    return config, plan


def _for_any_population(config: Config, asked: Asked) -> tuple[Config, PrivacyPlan]:
    """Plan without clients."""
    clients = config.clients.count or 0
    config = warned_of_unused_keys(config, asked, warn)
    sizes = _sizes(config)
    config = _by_rules(config, clients, sizes)
    return config, make_plan(config, sizes, None, summed=_sums(config), may_project=True)


def _by_rules(config: Config, clients: int, sizes: tuple[int, ...]) -> Config:
    """Apply a run's rules. Where whole clients are the units, the task changes no figure here."""
    federation = Federation(clients, kind=model_kind(config))
    return with_rates(with_schedule(config, federation), federation, sum(sizes), regression=False)


def _sizes(config: Config) -> tuple[int, ...]:
    """Return the sizes of the clipped tensors, if the guarantee or a warning needs them."""
    if not follows_model(config):
        # The digits come with the package, and the size lets a hopeless target be warned of.
        may_be_hopeless = config.dp.has_target and not trust_of(config.dp).trusts_server
        if not (may_be_hopeless and config.data == DataConfig()):
            return (1,)
        if _has_default_model(config):
            return _SIZES
    with quick_imports(for_good=True):
        from fl_dp.experiments.preparation import released_sizes

    return released_sizes(config)


def _sums(config: Config) -> bool:
    if name := builtin_algorithm(config)[0]:
        return BUILT_IN_SUMS[name]
    from fl_dp.training.algorithms import requested_algorithm, sums

    return sums(requested_algorithm(config))


def _figures(plan: PrivacyPlan, names: tuple[str, ...] = ()) -> dict[str, Any]:
    planned = plan.planned()
    loss = planned.public.loss
    # Papers quote Rényi accounting for Gaussian noise on samples, or on a trusted server.
    quoted = not plan.pure and (plan.mechanism.clips_examples or plan.server_adds_noise)
    rdp = loss.rdp_epsilon(plan.delta) if loss is not None and quoted else math.inf
    if plan.by_client and planned.public.clients:
        worst = planned.public.clients.worst(lambda each: each.rdp_epsilon(plan.delta))
        rdp = worst.rdp_epsilon(plan.delta)
    states_std = math.isfinite(plan.distribution.std)
    return {
        **privacy_record(plan, planned),
        **collusion_record(plan, plan.planned_log),
        **projection_record(plan, plan.rounds),
        "client_noise_std": plan.client_noise_std if states_std else None,
        "average_noise_std": plan.average_noise_std if states_std else None,
        "rdp_epsilon": rdp if math.isfinite(rdp) else None,
        "per_client": client_privacy(plan, plan.planned_log, names),
    }


def _text(plan: PrivacyPlan, figures: dict[str, Any]) -> str:
    schedule = plan.sampler
    kind = "Poisson" if schedule.poisson else "uniform" if schedule.drawn else "cyclic"
    lines = [
        f"dp={plan.dp.mechanism} under {plan.dp.trust} trust, for {plan.rounds:,} rounds of "
        f"{schedule.per_round:,} of {schedule.population:,} clients "
        f"({kind}).",
        describe(figures["privacy"], figures["risk"]),
        *collusion_lines(figures),
    ]
    key = plan.mechanism.noise_key
    if plan.queries and not plan.rounds:
        noises = ", ".join(f"{each.noise:.3g}" for each in plan.queries)
        lines.append(f"It asks {len(plan.queries)} queries, with the noise multipliers {noises}.")
    elif plan.by_client:
        lines += ["Each client has its own noise:", *client_lines(figures["per_client"])]
    elif plan.noise and figures["client_noise_std"] is None:
        lines.append(f"Noise: dp.{key}={plan.noise:g}.")
    elif plan.noise:
        one, average = ("one client's release", "the average of a round")
        if plan.mechanism.clips_examples:
            one, average = ("a step's sum of gradients", "the smallest client's mean gradient")
        if plan.shares_steps:
            one, average = ("one client's sum of gradients", "a step's mean gradient")
        lines.append(
            f"Noise: dp.{key}={plan.noise:g}. Its std on each value is "
            f"{figures['client_noise_std']:.4g} in {one}, and "
            f"{figures['average_noise_std']:.4g} in {average}."
        )
    if figures["rdp_epsilon"] is not None:
        lines.append(
            f"Rényi accounting, which papers often quote, gives the looser public ε of "
            f"{epsilon_text(figures['rdp_epsilon'])} for the same run."
        )
    return "\n".join([*lines, *planning_notes(plan), *projection_lines(figures)])
