"""What a sweep is to do, learnt as Hydra begins it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from fl_dp.errors import InputError
from fl_dp.results import written
from fl_dp.results.folder import COMPARISON_PLOT, PLOT_FORMATS, REPORT, TABLES
from fl_dp.sweeps.notes import clear_notes

# Hydra writes the first once it has made the sweep's folder.
HYDRAS_RECORD, OPTUNAS_RECORD = "multirun.yaml", "optimization_results.yaml"
_BEGINNINGS = {HYDRAS_RECORD: b"hydra:\n  run:", OPTUNAS_RECORD: b"name: optuna\n"}
_ANOTHER_FOLDER = "choose another hydra.sweep.dir"


class Refusal(BaseException):
    """Carries an `InputError` out of a callback. Hydra would only warn of that, and go on."""


@dataclass(frozen=True)
class Sweep:
    folder: Path
    # The overrides of each job. Empty under a sweeper that chooses its jobs as it goes.
    jobs: list[list[str]]
    # The process's own, to put back at the end.
    umask: int
    # Whether its folder was not there before.
    is_new: bool


# The sweep that this process began. Hydra makes the callback, so it cannot be ours.
begun: list[Sweep] = []


class SweepStart(Callback):
    """Named in conf/config.yaml. Hydra has no hook for the end of a sweep that was cut short."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(str(config.hydra.sweep.dir)).absolute()
        try:
            _check_free(folder)
        except InputError as error:
            raise Refusal(error) from None
        clear_notes(folder)
        # Sweepers and launchers write scores and logs of their own, and take no mode from us.
        begun.append(Sweep(folder, _jobs(config.hydra), os.umask(0o077), not folder.exists()))
        if "n_jobs" in config.hydra.launcher:
            from fl_dp.sweeps.workers import stop_workers_gently

            stop_workers_gently(folder)


def _check_free(folder: Path) -> None:
    plots = (f"{COMPARISON_PLOT}.{name}" for name in PLOT_FORMATS)
    written.check_free(folder, (REPORT, *TABLES, *plots), _ANOTHER_FOLDER)
    for name, beginning in _BEGINNINGS.items():
        if (folder / name).is_file() and not (folder / name).read_bytes().startswith(beginning):
            raise InputError(
                f"{folder / name} is not an earlier sweep's, and Hydra writes a file of that name. "
                f"Move it away, or {_ANOTHER_FOLDER}."
            )


def _jobs(hydra: DictConfig) -> list[list[str]]:
    if hydra.sweeper._target_.endswith(".BasicSweeper"):
        swept = [f"{key}={values}" for key, values in (hydra.sweeper.params or {}).items()]
        typed = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        # The sweeper is about to refuse the same overrides, and to say why.
        with suppress(HydraException):
            overrides = parser.parse_overrides([*swept, *typed])
            return BasicSweeper.split_arguments(overrides, None)[0]
    return []
