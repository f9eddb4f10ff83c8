"""The Hydra app: one run, or a sweep. It imports torch only once the config has passed."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from fl_dp.base.config import CONF_DIR
from fl_dp.base.config.compose import (
    RUNG,
    from_hydra,
    override_list,
    own_hydra,
    plain_errors,
    store_schema,
)
from fl_dp.base.config.requested import Asked, across_groups
from fl_dp.base.errors import (
    naming_lack_of_memory,
    unwritable,
)
from fl_dp.base.imports import quick_imports
from fl_dp.base.signals import stoppable
from fl_dp.cli.exits import exit_on_error
from fl_dp.cli.sweeps import begun, concluding, run_job
from fl_dp.federation.unused_keys import check_settled

if TYPE_CHECKING:
    from fl_dp.results.outcome import Result

# The run folders that Hydra is about to make. It is global, since Hydra builds the callback.
_new_folders: set[Path] = set()


class RunStart(Callback):
    """Named in conf/config.yaml. A resumed run has its folder, so Hydra need not make one."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        if OmegaConf.select(config, "resume", throw_on_resolution_failure=False):
            with read_write(config.hydra.run):
                config.hydra.run.dir = "."
        _new_folders.clear()
        if not (folder := Path(str(config.hydra.run.dir))).exists():
            _new_folders.add(folder.absolute())


def main(arguments: list[str]) -> int:
    run_app(override_list(arguments))
    return 0


@own_hydra()
def run_app(arguments: list[str], *, brief: bool = False) -> None:
    """Run what the overrides ask for. A `brief` sweep has one bar, in place of its jobs' output."""
    store_schema()

    @hydra.main(config_path=str(CONF_DIR), config_name="config", version_base="1.3")
    def app(composed: DictConfig) -> float | None:
        return _job(composed, arguments)

    # Hydra takes its arguments from nowhere else.
    sys.argv[1:] = across_groups(arguments)
    with concluding(brief=brief), plain_errors():
        try:
            app()
        except OSError as error:
            # A lone job reports its own errors, so this is Hydra making the job's folder.
            if error.filename is None or begun:
                raise
            raise unwritable(Path(error.filename), error, "hydra.run.dir") from error


def _job(composed: DictConfig, arguments: list[str]) -> float | None:
    job = HydraConfig.get()
    folder = Path(job.runtime.output_dir)
    # Hydra has made it already, but a refused or resumed run should leave nothing behind.
    if job.mode == RunMode.MULTIRUN:
        is_new = OmegaConf.select(composed, "resume", throw_on_resolution_failure=False)
    else:
        is_new = any(new.exists() and folder.samefile(new) for new in _new_folders)
    if is_new:
        with suppress(OSError):
            folder.rmdir()
    if job.mode == RunMode.MULTIRUN:
        objective = OmegaConf.select(composed, "objective", throw_on_resolution_failure=False)
        return run_job(
            lambda: _train(composed, arguments, folder), objective, quiet=RUNG in composed
        )
    # Here, because Hydra adds a line of its own to any error that reaches it.
    with exit_on_error(), stoppable():
        print(_train(composed, arguments, folder))
    return None


@naming_lack_of_memory()
def _train(composed: DictConfig, arguments: list[str], folder: Path) -> "Result":
    config = from_hydra(composed)
    asked = _asked(arguments)
    if config.resume is None:
        check_settled(config, asked)
    with quick_imports(for_good=True):
        from fl_dp.experiments.run import execute

    return execute(config, asked, folder)


def _asked(arguments: list[str]) -> Asked:
    """Describe how the current job was requested. `arguments` are the whole command's."""
    job = HydraConfig.get()
    own = OmegaConf.to_container(job.overrides, resolve=False)
    assert isinstance(own, dict)
    overrides = [
        *own["task"],
        *(text for text in own["hydra"] if text.startswith(("hydra.run.", "hydra.sweep."))),
    ]
    searched = [
        place.path for place in job.runtime.config_sources if place.provider == "command-line"
    ]
    config_dir = Path(searched[0]) if searched else None
    if job.mode != RunMode.MULTIRUN:
        return Asked(overrides, config_dir=config_dir)
    sweep = [
        *(f"{key}={values}" for key, values in (job.sweeper.get("params") or {}).items()),
        *arguments,
    ]
    is_plain = job.sweeper._target_.endswith(".BasicSweeper")
    return Asked(overrides, "sweep" if is_plain else "search", sweep=sweep, config_dir=config_dir)
