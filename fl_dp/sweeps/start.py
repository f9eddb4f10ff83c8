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

from fl_dp.sweeps.notes import clear_notes


@dataclass(frozen=True)
class Sweep:
    folder: Path
    # The overrides of each job. Empty under a sweeper that chooses its jobs as it goes.
    jobs: list[list[str]]
    # The process's own, to put back at the end.
    umask: int


# The sweep that this process began. Hydra makes the callback, so it cannot be ours.
begun: list[Sweep] = []


class SweepStart(Callback):
    """Named in conf/config.yaml. Hydra has no hook for the end of a sweep that was cut short."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(str(config.hydra.sweep.dir)).absolute()
        clear_notes(folder)
        # Sweepers and launchers write scores and logs of their own, and take no mode from us.
        begun.append(Sweep(folder, _jobs(config.hydra), os.umask(0o077)))
        if "n_jobs" in config.hydra.launcher:
            from fl_dp.sweeps.workers import stop_workers_gently

            stop_workers_gently(folder)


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
