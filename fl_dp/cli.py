"""`fl-dp` and its subcommands. Nothing here imports torch, so help and refusals come at once."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from fl_dp.config.compose import CONF_DIR, from_hydra, plain_errors
from fl_dp.errors import InputError, RunError
from fl_dp.privacy.combinations import check_combination

SUBCOMMANDS = ("epsilon", "study", "report", "audit", "ledger")


def main() -> int:
    command, *arguments = sys.argv[1:] or [""]
    # Makes Hydra raise its errors, in place of printing them and exiting 1.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with _exit_on_error():
        if command in SUBCOMMANDS:
            return int(import_module(f"fl_dp.commands.{command}").main(arguments))
        with plain_errors():
            _job()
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


@hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
def _job(composed: DictConfig) -> None:
    job = HydraConfig.get()
    folder = Path(job.runtime.output_dir)
    # Hydra has made it already, but a refused or resumed run should leave nothing behind.
    with suppress(OSError):
        folder.rmdir()
    with _exit_on_error():
        config = from_hydra(composed)
        if config.resume is None:
            check_combination(config)
        from fl_dp.experiment import execute

        print(execute(config, list(job.overrides.task), folder))
