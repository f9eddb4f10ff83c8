"""`fl-dp study`: the sweep that shows what privacy costs, with its two baselines."""

from hydra.core.override_parser.overrides_parser import OverridesParser

from fl_dp.base.config.compose import RUNG, load_config, override_list, plain_errors
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config, flattened
from fl_dp.base.errors import InputError
from fl_dp.base.imports import quick_imports
from fl_dp.cli.app import run_app
from fl_dp.cli.options import config_parser
from fl_dp.federation.unused_keys import check_settled
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.combinations import noise_key

PUBLIC_EPSILONS = (1, 2, 4, 8, 16)
SEEDS = "seed=0,1,2"
# For a study over populations that is given no target.
_FIXED_EPSILON = 3
_POPULATION = "projection.population"
_TARGET_KEYS = ("dp.target_epsilon", "dp.target_adversary")
_LADDER_KEYS = ("dp.noise_multiplier", "dp.laplace_scale", "dp.client_epsilon", *_TARGET_KEYS)


def main(arguments: list[str]) -> int:
    run_app(sweep_arguments(arguments), brief=True)
    return 0


def sweep_arguments(arguments: list[str]) -> list[str]:
    """Turn a study's arguments into those of an ordinary `fl-dp` sweep."""
    parser = config_parser(
        "study",
        "No DP, clipping only, and a public ε of "
        f"{', '.join(map(str, PUBLIC_EPSILONS))}, each with {SEEDS}, as one sweep with its report. "
        f"Several values of {_POPULATION} take the place of those of ε.",
        json=False,
    )
    options = parser.parse_intermixed_args(arguments)
    overrides, config_dir = override_list(options.overrides), options.config_dir
    shared, named, populations = _shared(overrides)
    first = [f"{_POPULATION}={population}" for population in populations[:1]]
    config = load_config([*shared, *first], config_dir)
    _check(config)
    ladder = _by_population(config, populations) if populations else _by_epsilon()
    rungs = [*_baselines(config), *ladder]
    jobs = [[*shared, f"++{RUNG}={rung}"] for rung in rungs]
    # The ladder is checked before the baselines, so that a refusal is about a run with noise.
    configs = [check_settled(load_config(job, config_dir), Asked(job)) for job in reversed(jobs)]
    engine = _engine([configs[0], configs[-1]])
    added = [] if "engine" in named else [f"engine={engine}"]
    seeds = [] if "seed" in named else [SEEDS]
    searched = [f"--config-dir={config_dir}"] if config_dir else []
    kept = [text for text in overrides if text in shared or text.lstrip("+").startswith("seed")]
    return ["--multirun", *searched, *kept, *added, f"++{RUNG}={','.join(rungs)}", *seeds]


def _shared(overrides: list[str]) -> tuple[list[str], set[str], list[str]]:
    """Return the overrides that have one value, the keys that any names, and any populations."""
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
    shared, populations = [], []
    named: set[str] = set()
    for text, override in zip(overrides, parsed, strict=True):
        key = override.key_or_group
        if not override.is_sweep_override():
            shared.append(text)
            named |= flattened({key: override.value()}).keys()
        elif key == "seed":
            named.add(key)
        elif key == _POPULATION and override.is_discrete_sweep():
            populations = list(override.sweep_string_iterator())
        else:
            raise InputError(
                f"{text} gives several values, and a study takes those only for seed and "
                f"{_POPULATION}. Run a study for each, and compare them with "
                "`fl-dp report DIR DIR`."
            )
    for key in sorted(named.intersection(_LADDER_KEYS) - set(_TARGET_KEYS if populations else ())):
        raise InputError(
            f"{key} clashes with the study, which sets the noise for each public ε itself. "
            "Drop it, or sweep your own values with `fl-dp -m`."
        )
    return shared, named, populations


def _check(config: Config) -> None:
    clashes = {
        "dp=none": not mechanism_of(config.dp).private,
        "budget.max_epsilon": config.budget.max_epsilon is not None,
        "dp.client_epsilon": config.dp.client_epsilon is not None,
        "resume": config.resume is not None,
    }
    for key in (key for key, clashing in clashes.items() if clashing):
        raise InputError(
            f"{key} clashes with the study, which starts its own runs with and without noise. "
            "Drop it."
        )


def _baselines(config: Config) -> list[str]:
    # A preset may have a target of its own.
    unprojected = "projection:{population:null,per_round:null}"
    plain = "target_epsilon:null"
    clipped = f"{noise_key(config.dp)}:0,target_epsilon:null"
    # Without noise these change nothing, and they may suit only the projected clients.
    clipped += ",bands:1,min_replies:null" * config.projects
    plain += ",min_replies:null" * config.projects
    return [f"{{dp:{{{dp}}},{unprojected}}}" for dp in (f"mechanism:none,{plain}", clipped)]


def _by_epsilon() -> list[str]:
    return [f"{{dp:{{target_epsilon:{e},target_adversary:public}}}}" for e in PUBLIC_EPSILONS]


def _by_population(config: Config, populations: list[str]) -> list[str]:
    epsilon, adversary = config.dp.target_epsilon or _FIXED_EPSILON, config.dp.target_adversary
    dp = f"dp:{{target_epsilon:{epsilon},target_adversary:{adversary or 'public'}}}"
    return [f"{{{dp},projection:{{population:{population}}}}}" for population in populations]


def _engine(configs: list[Config]) -> str:
    """Choose the fastest engine that suits all. Bad input shows here, and not in every job."""
    with quick_imports(for_good=True):
        from fl_dp.experiments.preparation import prepare
        from fl_dp.federation.engines.choice import fastest_engine

    engines = {fastest_engine(prepare(config).clients) for config in configs}
    # `parallel` and `inprocess` run any model.
    return next((name for name in ("parallel", "inprocess") if name in engines), "batched")
