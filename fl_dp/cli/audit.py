"""`fl-dp audit`: an empirical test of the claimed ε, or an attack on a finished run's model."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from fl_dp.base.atomic import expanded
from fl_dp.base.config.compose import config_and_folder, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, warn
from fl_dp.base.imports import quick_imports
from fl_dp.base.signals import uninterrupted
from fl_dp.cli.options import config_parser
from fl_dp.federation.unused_keys import warned_of_unused_keys
from fl_dp.privacy.combinations import check_combination, draws_cohorts
from fl_dp.results import written
from fl_dp.results.folder import claimed

_LEAST_CANARIES, _MOST_CANARIES = 100, 1_000_000
# The flags that only one of the two attacks takes.
_OF_CANARIES, _OF_A_RUN = ("canaries", "adversary", "config_dir"), ("references", "output")


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    return _of_settings(options) if options.run is None else _of_run(options)


def _of_run(options: Namespace) -> int:
    with quick_imports(for_good=True):
        from fl_dp.experiments.audit.membership.report import PAGE, membership_text
        from fl_dp.experiments.audit.membership.run import audit_run

    chosen = {key: value for key in _OF_A_RUN if (value := getattr(options, key)) is not None}
    with redirect_stdout(sys.stderr):
        record = audit_run(options.run, confidence=options.confidence, **chosen)
    print(json.dumps(record, allow_nan=False) if options.json else membership_text(record))
    page = expanded(options.output or options.run).absolute() / PAGE
    print(f"Report: {page}", file=sys.stderr if options.json else sys.stdout)
    return 1 if record["verdict"] == "exceeded" else 0


def _of_settings(options: Namespace) -> int:
    config, folder = config_and_folder(options.overrides, options.config_dir)
    if config.resume is None:
        config = warned_of_unused_keys(config, Asked(override_list(options.overrides)), warn)
        check_combination(config)
    folder = folder.absolute()
    # A user's model may print as it is built, and so may an engine.
    with redirect_stdout(sys.stderr):
        record = _audit(config, options, folder)

    from fl_dp.experiments.audit.report import PAGE, audit_text

    if options.json:
        print(json.dumps(record, allow_nan=False))
    else:
        print(audit_text(record))
    if config.report:
        print(f"Report: {folder / PAGE}", file=sys.stderr if options.json else sys.stdout)
    return 1 if record["refuted"] else 0


def _options(arguments: list[str]) -> Namespace:
    parser = config_parser("audit", "An empirical test of the claimed ε, or of a finished run.")
    parser.add_argument("--canaries", type=int, help="how many (default 10000)")
    parser.add_argument(
        "--confidence", type=float, default=0.95, help="of the bound or intervals (default 0.95)"
    )
    parser.add_argument(
        "--adversary",
        choices=("server", "public"),
        help="whose ε to test (default server; public under central trust, or on a fast engine)",
    )
    membership = parser.add_argument_group("membership inference on a finished run's model")
    membership.add_argument("--run", type=Path, metavar="RUN", help="the run's folder")
    membership.add_argument(
        "--references", type=int, help="how many models to train as the run was (default 8)"
    )
    membership.add_argument("--output", type=Path, metavar="DIR", help="default: the run's folder")
    options = parser.parse_intermixed_args(arguments)
    _check_one_attack(options)
    if options.canaries is None:
        options.canaries = 10_000
    if not _LEAST_CANARIES <= options.canaries <= _MOST_CANARIES:
        raise InputError(
            f"--canaries={options.canaries} is not valid. It must be between {_LEAST_CANARIES} "
            f"and {_MOST_CANARIES:,}."
        )
    if not 0.5 <= options.confidence < 1:
        raise InputError(
            f"--confidence={options.confidence:g} is not valid. It must be at least 0.5 and below "
            "1, such as 0.95."
        )
    return options


def _check_one_attack(options: Namespace) -> None:
    has_run = options.run is not None
    for key in _OF_CANARIES if has_run else _OF_A_RUN:
        if getattr(options, key) is not None:
            fault = "does not go with --run. Leave it out" if has_run else "needs --run RUN"
            raise InputError(f"--{key.replace('_', '-')} {fault}.")
    if has_run and options.overrides:
        raise InputError(
            f"--run takes every setting from the run's folder. Leave out {options.overrides[0]}."
        )


def _audit(config: Config, options: Namespace, folder: Path) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    with quick_imports(for_good=True):
        from fl_dp.experiments.audit.attack import plan_audit, run_audit
        from fl_dp.experiments.audit.game import make_game
        from fl_dp.experiments.audit.report import (
            PAGE,
            RECORD,
            audit_record,
            out_of_reach,
            write_audit,
        )
        from fl_dp.experiments.preparation import prepare
        from fl_dp.results.resume import resumed_config

    config = resumed_config(config, options.overrides)
    if config.data.person or config.is_glm:
        raise InputError(
            "An audit plays training with canaries of one row each. Leave out data.person, whose "
            "noise is the same, and model=glm, which has no training."
        )
    if draws_cohorts(config):
        raise InputError(
            "An audit plays many runs in a row, and these cohorts are drawn for one. Use "
            "clients.sampling=cyclic, whose releases are the same."
        )
    if config.personal.layers:
        raise InputError(
            "An audit's canaries have a model of their own. Leave personal.layers out."
        )
    recipe = prepare(config, sample_features=True).recipe
    # With what the rules chose. Canaries have their own model, and so their own choice of engine.
    config = replace(recipe.config, engine=config.engine)
    # Only training is played, so a claim that included the queries would be harder to refute.
    game = make_game(config, replace(recipe.plan, queries=()), options.canaries, options.adversary)
    audit = plan_audit(game, options.confidence)
    # An audit may lie beside a run, since their files have different names.
    with claimed(folder, resuming=True):
        if (folder / RECORD).exists():
            raise InputError(f"{folder} already holds an audit. Choose another hydra.run.dir.")
        written.check_free(folder, [PAGE] * config.report, "choose another hydra.run.dir")
        if warning := out_of_reach(audit):
            warn(warning)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
            task = bar.add_task("Auditing", total=game.runs)
            verdict = run_audit(audit, config, lambda: bar.advance(task))
        record = audit_record(verdict, config)
        with uninterrupted():
            write_audit(verdict, record, folder, page=config.report)
    return record
