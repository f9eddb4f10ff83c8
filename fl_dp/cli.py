"""`fl-dp` and its subcommands. Nothing here imports torch, so help and refusals come at once."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from fl_dp.config.compose import CONF_DIR, from_hydra, plain_errors
from fl_dp.errors import InputError, RunError
from fl_dp.privacy.combinations import check_combination
from fl_dp.sweeps import concluding, run_job

if TYPE_CHECKING:
    from fl_dp.results.outcome import Result

SUBCOMMANDS = ("epsilon", "report", "audit", "ledger", "policy")


def main() -> int:
    command, *arguments = sys.argv[1:] or [""]
    # Makes Hydra raise its errors, in place of printing them and exiting 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with _exit_on_error():
        if command in SUBCOMMANDS:
            return int(import_module(f"fl_dp.commands.{command}").main(arguments))
        if command == "study":
            from fl_dp.commands.study import sweep_arguments

            _run_app(sweep_arguments(arguments))
        else:
            _run_app(sys.argv[1:])
    return 0


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _run_app(arguments: list[str]) -> None:
    app = hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")(_job)
    # Hydra takes its arguments from nowhere else.
    sys.argv[1:] = arguments
    with concluding(), plain_errors():
        app()


def _job(composed: DictConfig) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        run_job(lambda: _train(composed))
    else:
        # Here, because Hydra adds a line of its own to any error that reaches it.
        with _exit_on_error():
            print(_train(composed))


def _train(composed: DictConfig) -> "Result":
    job = HydraConfig.get()
    folder = Path(job.runtime.output_dir)
    # Hydra has made it already, but a refused or resumed run should leave nothing behind.
    if not folder.samefile("."):
        with suppress(OSError):
            folder.rmdir()
    config = from_hydra(composed)
    if config.resume is None:
        check_combination(config)
    from fl_dp.experiment import execute

    return execute(config, list(job.overrides.task), folder)
