"""`fl-dp study`: the sweep that shows what privacy costs, with two baselines for each setting."""

import json
import math
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from fl_dp.base.config.compose import RUNG, load_config, override_list, plain_errors
from fl_dp.base.config.requested import Asked, across_groups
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
# Each is tried before the first run, and no plot has room for more.
_MOST_SETTINGS = 24
_POPULATION, _TARGET, _ADVERSARY = (
    "projection.population",
    "dp.target_epsilon",
    "dp.target_adversary",
)
_NOISE_KEYS = ("dp.noise_multiplier", "dp.laplace_scale", "dp.client_epsilon")


@dataclass
class _Study:
    """The overrides of a study, by what they are for."""

    # Those that the sweep gets as they are, and the values of each of them but the seed.
    kept: list[str] = field(default_factory=list)
    choices: list[list[str]] = field(default_factory=list)
    # The values of the keys that make the rungs.
    along: dict[str, list[str]] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)


def main(arguments: list[str]) -> int:
    run_app(sweep_arguments(arguments), brief=True)
    return 0


def sweep_arguments(arguments: list[str]) -> list[str]:
    """Turn a study's arguments into those of an ordinary `fl-dp` sweep."""
    parser = config_parser(
        "study",
        "No DP, clipping only, and a public ε of "
        f"{', '.join(map(str, PUBLIC_EPSILONS))}, each with {SEEDS}, as one sweep with its report. "
        f"Choose other ε's as in {_TARGET}=1,3,8, and compare settings as in "
        f"algorithm=fedavg,scaffold. Several values of {_POPULATION} take the place of those of ε.",
        json=False,
    )
    options = parser.parse_intermixed_args(arguments)
    study, config_dir = _sorted_out(override_list(options.overrides)), options.config_dir
    first = [f"++{key}={values[0]}" for key, values in study.along.items()]
    settings = [list(chosen) for chosen in product(*study.choices)]
    configs = [load_config([*setting, *first], config_dir) for setting in settings]
    for config in configs:
        _check(config)
    rungs = [*_baselines(configs), *_ladder(study, configs)]
    sweep = [*study.kept, f"++{RUNG}={','.join(rungs)}"]
    tried = [_checked(setting, rungs, sweep, config_dir) for setting in settings]
    engine = _engine([config for ends in tried for config in ends])
    added = [] if "engine" in study.named else [f"engine={engine}"]
    seeds = [] if "seed" in study.named else [SEEDS]
    searched = [f"--config-dir={config_dir}"] if config_dir else []
    return ["--multirun", *searched, *sweep, *added, *seeds]


def _sorted_out(overrides: list[str]) -> _Study:
    overrides, study = across_groups(overrides), _Study()
    with plain_errors():
        parsed = OverridesParser.create().parse_overrides(overrides)
    for text, override in zip(overrides, parsed, strict=True):
        key, is_swept = override.key_or_group, override.is_sweep_override()
        values = _values(text, override) if is_swept else [text.partition("=")[2]]
        named = {key: None} if is_swept else flattened({key: override.value()})
        study.named |= named.keys()
        if key == _TARGET or (key == _POPULATION and is_swept):
            study.along[key] = values
            continue
        if is_swept and (key == _ADVERSARY or key.startswith("hydra")):
            raise InputError(f"{text} gives several values, and a study takes one. Choose one.")
        if _TARGET in named:
            study.along[_TARGET] = [json.dumps(named[_TARGET])]
        study.kept.append(text)
        if key != "seed" or not is_swept:
            start = text.partition("=")[0]
            study.choices.append([f"{start}={value}" for value in values] if is_swept else [text])
    for key in sorted(study.named.intersection(_NOISE_KEYS)):
        raise InputError(
            f"{key} clashes with the study, which sets the noise for each ε itself. Drop it, and "
            f"choose the ε's as in {_TARGET}=1,3,8, or sweep your own values with `fl-dp -m`."
        )
    if (count := math.prod(map(len, study.choices))) > _MOST_SETTINGS:
        raise InputError(
            f"These values make {count:,} settings, and a study compares up to {_MOST_SETTINGS}. "
            "Search with `fl-dp tune` or `fl-dp -m` first."
        )
    return study


def _values(text: str, override: Override) -> list[str]:
    if not (override.is_choice_sweep() or override.is_range_sweep()) or "glob(" in text:
        raise InputError(f"{text} does not list its values, as a study needs. Write KEY=A,B.")
    values = list(override.sweep_string_iterator())
    if not values or len(set(values)) < len(values):
        raise InputError(f"{text} must give each of its values once.")
    return values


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


def _baselines(configs: list[Config]) -> list[str]:
    # A preset may have a target of its own.
    unprojected = "projection:{population:null,per_round:null}"
    plain = "target_epsilon:null"
    clipped = "".join(sorted({f"{noise_key(config.dp)}:0," for config in configs})) + plain
    if any(config.projects for config in configs):
        # Without noise these change nothing, and they may suit only the projected clients.
        clipped += ",bands:1,min_replies:null"
        plain += ",min_replies:null"
    return [f"{{dp:{{{dp}}},{unprojected}}}" for dp in (f"mechanism:none,{plain}", clipped)]


def _ladder(study: _Study, configs: list[Config]) -> list[str]:
    """Write a rung for each ε, or for each population, with one adversary for all settings."""
    populations = study.along.get(_POPULATION, [])
    epsilons = [each for each in study.along.get(_TARGET, []) if each != "null"]
    # A preset's own target stands only where the ladder is not one of ε.
    is_heeded = populations or _ADVERSARY in study.named
    adversary = (configs[0].dp.target_adversary if is_heeded else None) or "public"
    if populations and not epsilons:
        epsilons = [str(configs[0].dp.target_epsilon or _FIXED_EPSILON)]
    projections = [f",projection:{{population:{count}}}" for count in populations] or [""]
    return [
        f"{{dp:{{target_epsilon:{epsilon},target_adversary:{adversary}}}{projection}}}"
        for epsilon in epsilons or map(str, PUBLIC_EPSILONS)
        for projection in projections
    ]


def _checked(
    setting: list[str], rungs: list[str], sweep: list[str], config_dir: Path | None
) -> tuple[Config, Config]:
    """Check a setting on each rung, and return its configs for the last rung and the first."""
    # The ladder is checked before the baselines, so that a refusal is about a run with noise.
    jobs = ([*setting, f"++{RUNG}={rung}"] for rung in reversed(rungs))
    asked = [Asked(job, "sweep", sweep=sweep, config_dir=config_dir) for job in jobs]
    configs = [check_settled(load_config(each.overrides, config_dir), each) for each in asked]
    return configs[0], configs[-1]


def _engine(configs: list[Config]) -> str:
    """Choose the fastest engine that suits all. Bad input shows here, and not in every job."""
    with quick_imports(for_good=True):
        from fl_dp.experiments.preparation import prepare
        from fl_dp.federation.engines.choice import fastest_engine

    engines = {fastest_engine(prepare(config).clients) for config in configs}
    # `parallel` and `inprocess` run any model.
    return next((name for name in ("parallel", "inprocess") if name in engines), "batched")
