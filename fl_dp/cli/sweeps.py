"""Running sweeps that outlive their failed jobs, under any of Hydra's launchers.

A job may run on another machine, and only the sweeper gets what it returns. So each job leaves a
note in the sweep's folder, and the process that began the sweep gathers them at its end.
"""

import io
import json
import math
import os
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import psutil
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from joblib import register_parallel_backend
from joblib.parallel import LokyBackend
from omegaconf import DictConfig, OmegaConf
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fl_dp.base.atomic import write_text
from fl_dp.base.errors import MEMORY_REMEDY, InputError, RunError, cause_of, unwritable, warn
from fl_dp.base.imports import quick_imports
from fl_dp.base.signals import defer_until_stoppable, stoppable, uninterrupted
from fl_dp.base.terminal import escaping_output, printable
from fl_dp.results import written
from fl_dp.results.folder import (
    COMPARISON_PLOT,
    NOT_STARTED,
    PLOT_FORMATS,
    REPORT,
    TABLES,
    write_not_started,
    write_stub,
)
from fl_dp.results.report.reading import StoredRun, find_runs, read_run
from fl_dp.results.scores import DIRECTIONS, headline_text, judged_by, score_text, value_of

if TYPE_CHECKING:
    from fl_dp.results.outcome import Result

_NOTES = ".fl-dp-jobs"
_NOT_STARTED = "not-started"
# Hydra writes the first once it has made the sweep's folder.
HYDRAS_RECORD, OPTUNAS_RECORD = "multirun.yaml", "optimization_results.yaml"
_BEGINNINGS = {HYDRAS_RECORD: b"hydra:\n  run:", OPTUNAS_RECORD: b"name: optuna\n"}
_ANOTHER_FOLDER = "choose another hydra.sweep.dir"
_SECONDS_BETWEEN_LOOKS = 0.5
_WRITING_SECONDS = 60


@dataclass(frozen=True)
class Sweep:
    folder: Path
    # The overrides of each job. Empty under a sweeper that chooses its jobs as it goes.
    jobs: list[list[str]]
    # The process's own, to put back at the end.
    umask: int
    # Whether its folder was not there before.
    is_new: bool


@dataclass(frozen=True)
class JobNote:
    overrides: list[str]
    folder: str
    process: int
    # `unfinished` until the job ends, and for good if it is killed.
    status: str = "unfinished"
    error: str | None = None


class Refusal(BaseException):
    """Carries an `InputError` out of a callback. Hydra would only warn of that, and go on."""


# The sweep that this process began, if any. It is global, since Hydra builds the callback.
begun: list[Sweep] = []


# The start of a sweep


class SweepStart(Callback):
    """Named in conf/config.yaml. Hydra has no hook for the end of a sweep that was cut short."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(str(config.hydra.sweep.dir)).absolute()
        try:
            _check_free(folder)
        except InputError as error:
            raise Refusal(error) from None
        _clear_notes(folder)
        # Sweepers and launchers write scores and logs of their own, and take no mode from us.
        begun.append(Sweep(folder, _jobs(config.hydra), os.umask(0o077), not folder.exists()))
        if "n_jobs" in config.hydra.launcher:
            # Hydra's launcher asks for the backend by this name, and for no other.
            register_parallel_backend("loky", partial(_GentleBackend, folder))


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


# One job


@escaping_output()
@stoppable()
@uninterrupted()
def run_job(train: Callable[[], "Result"], objective: Any, *, quiet: bool = False) -> float:
    """Run the current job of a sweep, and return its objective. Only an interruption is raised."""
    direction = _direction(HydraConfig.get().sweeper)
    with _silenced() if quiet else nullcontext():
        if direction and DIRECTIONS.get(str(objective)) == -direction:
            warn(f"hydra.sweeper.direction looks for the worst {objective}. Turn it round.")
        result = _run_and_note(train)
        if direction and result is not None and result.evaluated_on == "test":
            warn("The sweeper chooses by the test set, which flatters it. Set data.validation.")
    scores = {} if result is None else judged_by(result.record)
    return value_of(scores, None if objective is None else str(objective), direction or 1)


def _direction(sweeper: Any) -> int | None:
    """1 if the sweeper looks for the greatest value, or None if it chooses nothing."""
    if "direction" not in sweeper:
        return None
    return 1 if "maximize" in str(sweeper.direction) else -1


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _run_and_note(train: Callable[[], "Result"]) -> "Result | None":
    job, result = HydraConfig.get(), None
    sweep, number = Path(job.runtime.cwd, str(job.sweep.dir)), job.job.num
    note = JobNote(list(job.overrides.task), job.runtime.output_dir, os.getpid())
    _write_note(sweep, number, note)
    print(f"Job {number}: {' '.join(note.overrides)}", flush=True)
    sharing = _beside_others(job.launcher.n_jobs) if "n_jobs" in job.launcher else nullcontext()
    try:
        with stoppable(), sharing:
            result = train()
        note = replace(note, status=result.status, folder=str(result.folder))
        print(f"Job {number}: {_brief(result)}", flush=True)
    except KeyboardInterrupt:
        note = replace(note, status="interrupted")
        raise
    # A user's model may call sys.exit.
    except (Exception, SystemExit) as error:
        note = replace(note, status="failed", error=cause_of(error))
        print(f"Job {number} failed: {note.error}", flush=True)
        with suppress(InputError, OSError):
            write_stub(Path(note.folder), note.overrides, cause_of(error))
    finally:
        _write_note(sweep, number, note)
    return result


def _brief(result: "Result") -> str:
    from fl_dp.results.progress import epsilons_text

    epsilons = (result.privacy[adversary]["epsilon"] for adversary in ("server", "public"))
    headline = headline_text(judged_by(result.record))
    return f"{result.status}, {headline}, {epsilons_text(*epsilons)}"


@contextmanager
def _beside_others(jobs: int) -> Iterator[None]:
    """Give one of joblib's workers its share of the cores, and hide its progress bar."""
    with quick_imports(for_good=True):
        import torch
    from joblib import cpu_count

    # joblib shares them out too, but not once OMP_NUM_THREADS is set.
    share = max(1, cpu_count() // (jobs if jobs > 0 else max(1, cpu_count() + 1 + jobs)))
    torch.set_num_threads(min(torch.get_num_threads(), share))
    with redirect_stdout(io.StringIO()):
        yield


def _write_note(sweep: Path, job: int, note: JobNote) -> None:
    (sweep / _NOTES).mkdir(exist_ok=True)
    write_text(sweep / _NOTES / f"{job}.json", json.dumps(asdict(note)))


def _read_notes(sweep: Path) -> list[JobNote]:
    paths = sorted((sweep / _NOTES).glob("*.json"), key=lambda path: int(path.stem))
    return [JobNote(**json.loads(path.read_bytes())) for path in paths]


def _clear_notes(sweep: Path) -> None:
    shutil.rmtree(sweep / _NOTES, ignore_errors=True)


# The end of a sweep


@contextmanager
def concluding(*, brief: bool = False) -> Iterator[None]:
    """If a sweep begins inside, report on it however it ends, and raise if any job failed.

    A `brief` one has one bar, in place of its jobs' output.
    """
    begun.clear()
    try:
        with _progress_bar() if brief else nullcontext():
            yield
    except Refusal as refusal:
        raise refusal.args[0] from None
    except KeyboardInterrupt:
        if begun and (begun[0].folder / HYDRAS_RECORD).exists():
            _conclude(begun[0], brief, cut_short=True)
        raise
    except Exception as error:
        if not begun:
            raise
        folder = begun[0].folder
        if isinstance(error, InputError) and not _read_notes(folder):
            _remove_if_unused(begun[0])
            raise
        if isinstance(error, OSError) and _is_about(error, folder) and not _read_notes(folder):
            raise unwritable(folder, error, "hydra.sweep.dir") from error
        if (folder / HYDRAS_RECORD).exists():
            _conclude(begun[0], brief, cut_short=True)
        raise RunError(f"The sweep was cut short. {_launchers_failure(error)}") from error
    finally:
        if begun:
            os.umask(begun[0].umask)
    if begun:
        notes = _conclude(begun[0], brief, cut_short=False)
        if failed := sum(note.error is not None for note in notes):
            raise RunError(f"{failed} of {len(notes)} jobs failed.")


def _is_about(error: OSError, folder: Path) -> bool:
    path = Path(error.filename or "").absolute()
    return bool(error.filename) and (path.is_relative_to(folder) or folder.is_relative_to(path))


def _launchers_failure(error: Exception) -> str:
    if isinstance(error, BrokenExecutor) and "unexpectedly terminated" in str(error):
        return (
            "A worker crashed or was killed, most often because it ran out of memory. "
            f"{MEMORY_REMEDY}"
        )
    return cause_of(error)


@uninterrupted()
def _conclude(sweep: Sweep, brief: bool, *, cut_short: bool) -> list[JobNote]:
    with quick_imports():
        from fl_dp.results.report.comparison import compare
        from fl_dp.results.report.tables import show
        from fl_dp.results.report.writing import comparison_files

    folder, notes = sweep.folder, _read_notes(sweep.folder)
    _forget_not_started(folder / _NOT_STARTED)
    if cut_short:
        _record_not_started(sweep, notes)
    comparison = compare(_runs(folder, notes))
    # The files first, because the terminal may have gone during a long sweep.
    written.write(folder, comparison_files(comparison, folder))
    _clear_notes(folder)
    show(comparison, folder / REPORT, brief=brief)
    if not (sweep.jobs or cut_short):
        _name_best_trial(folder / OPTUNAS_RECORD)
    return notes


def _name_best_trial(record: Path) -> None:
    """Print Optuna's best trial, which it names only in Hydra's log, and that is off."""
    from fl_dp.results.report.comparison import described

    best = yaml.safe_load(record.read_bytes()) if record.exists() else {}
    if "best_params" in best and math.isfinite(best["best_value"]):
        settings = " ".join(described(best["best_params"], best["best_params"]))
        print(printable(f"Best trial, at {score_text(best['best_value'])}: {settings}"), flush=True)


def _forget_not_started(folder: Path) -> None:
    """Remove an earlier sweep's records of jobs that never started, and their empty folders."""
    for record in list(folder.glob(f"*/{NOT_STARTED}")):
        record.unlink()
        with suppress(OSError):
            record.parent.rmdir()
            folder.rmdir()


def _record_not_started(sweep: Sweep, notes: list[JobNote]) -> None:
    # By their overrides, because a shuffled sweep numbers its jobs anew.
    started = Counter(tuple(note.overrides) for note in notes)
    for number, overrides in enumerate(sweep.jobs):
        started[tuple(overrides)] -= 1
        if started[tuple(overrides)] < 0:
            write_not_started(sweep.folder / _NOT_STARTED / str(number), overrides)


def _runs(folder: Path, notes: list[JobNote]) -> list[StoredRun]:
    """Read every run in the sweep's folder, an earlier sweep's too, and add jobs without one."""
    runs = {}
    for path in find_runs([folder, *(Path(note.folder) for note in notes)]):
        try:
            runs[path] = read_run(path)
        except InputError as error:
            runs[path] = StoredRun(path, "unreadable", str(error))
    unrecorded = []
    for note in notes:
        path, overrides = Path(note.folder).resolve(), tuple(note.overrides)
        run = runs.get(path)
        if run is not None and note.error in (None, run.error):
            runs[path] = replace(run, overrides=overrides)
        else:
            unrecorded.append(StoredRun(path, note.status, note.error, overrides))
    return sorted([*runs.values(), *unrecorded], key=lambda run: _NOT_STARTED in run.folder.parts)


def _remove_if_unused(sweep: Sweep) -> None:
    with suppress(OSError):
        if [path.name for path in sweep.folder.iterdir()] == [HYDRAS_RECORD]:
            (sweep.folder / HYDRAS_RECORD).unlink()
            if sweep.is_new:
                sweep.folder.rmdir()


@contextmanager
def _progress_bar() -> Iterator[None]:
    """Show a bar that counts the jobs' notes. Without a terminal it is printed at the end."""
    columns = (
        "Runs",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    # Held now, because a job in this process sends its own output elsewhere.
    console = Console(file=sys.stdout)
    bar = Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    task, ended = bar.add_task("", total=None), threading.Event()

    def look() -> None:
        with suppress(OSError, ValueError):
            if begun and (notes := _read_notes(begun[0].folder)):
                done = sum(note.status != "unfinished" for note in notes)
                bar.update(task, completed=done, total=len(begun[0].jobs) or None)
                bar.start()
                bar.refresh()

    def watch() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            look()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        look()
        if bar.live.is_started:
            with suppress(OSError):
                bar.stop()


# Stopping joblib's workers


class _GentleBackend(LokyBackend):
    """joblib's backend, but it lets busy workers write their results before they are killed."""

    def __init__(self, sweep: Path, **options: Any) -> None:
        super().__init__(**options)
        self._sweep = sweep

    def configure(self, *arguments: Any, **options: Any) -> Any:
        # If an idle worker died of a signal to the whole group, joblib would kill the busy ones.
        return super().configure(*arguments, **{"initializer": defer_until_stoppable} | options)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        try:
            _stop_jobs(self._sweep)
        finally:
            super().abort_everything(ensure_ready)


def _stop_jobs(sweep: Path) -> None:
    deadline, told = time.monotonic() + _WRITING_SECONDS, set[psutil.Process]()
    while (busy := _busy_workers(sweep)) and time.monotonic() < deadline:
        for worker in busy - told:
            with suppress(psutil.Error):
                worker.terminate()
        told |= busy
        time.sleep(0.05)


def _busy_workers(sweep: Path) -> set[psutil.Process]:
    busy = {note.process for note in _read_notes(sweep) if note.status == "unfinished"}
    workers = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.pid in busy and child.status() != psutil.STATUS_ZOMBIE:
                workers.add(child)
    return workers
