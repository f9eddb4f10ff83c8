"""Sweeps that outlive their failed jobs, under any of Hydra's launchers.

A job may run on another machine, and Hydra drops what it returns. So each job leaves a note in
the sweep's folder, and the process that began the sweep gathers the notes at its end.
"""

import io
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from fl_dp.atomic import write_text
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.results.folder import REPORT, write_stub
from fl_dp.results.report.reading import StoredRun, find_runs, read_run

if TYPE_CHECKING:
    from fl_dp.results.outcome import Result

_NOTES = ".jobs"
# The folder of the sweep that this process began. Hydra makes the callback, so it cannot be ours.
_begun: list[Path] = []


@dataclass(frozen=True)
class _Note:
    overrides: list[str]
    folder: str
    ended: bool = False
    error: str | None = None


class SweepStart(Callback):
    """Named in conf/config.yaml. Hydra has no hook for the end of a sweep that was cut short."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(str(config.hydra.sweep.dir)).absolute()
        shutil.rmtree(folder / _NOTES, ignore_errors=True)
        _begun.append(folder)


def run_job(train: Callable[[], "Result"]) -> None:
    """Run the current job of a sweep, and note how it ended in place of raising."""
    job = HydraConfig.get()
    note = _Note(list(job.overrides.task), job.runtime.output_dir)
    path = Path(job.runtime.cwd, str(job.sweep.dir), _NOTES, f"{job.job.num}.json")
    path.parent.mkdir(exist_ok=True)
    write_text(path, json.dumps(asdict(note)))
    print(f"Job {job.job.num}: {' '.join(note.overrides)}", flush=True)
    try:
        with _beside_others(job.launcher.n_jobs) if "n_jobs" in job.launcher else nullcontext():
            result = train()
        note = replace(note, folder=str(result.folder))
        print(f"Job {job.job.num}: {_brief(result)}", flush=True)
    # A user's model may call sys.exit.
    except (Exception, SystemExit) as error:
        note = replace(note, error=cause_of(error))
        print(f"Job {job.job.num} failed: {note.error}", flush=True)
        with suppress(InputError, OSError):
            write_stub(Path(note.folder), note.overrides, cause_of(error))
    write_text(path, json.dumps(asdict(replace(note, ended=True))))


def _brief(result: "Result") -> str:
    from fl_dp.results.progress import epsilons_text

    score = "loss" if result.accuracy is None else "accuracy"
    value = "not finite" if result.record[score] is None else f"{result.record[score]:.3f}"
    epsilons = (result.privacy[adversary]["epsilon"] for adversary in ("server", "public"))
    return f"{result.status}, {score} {value}, {epsilons_text(*epsilons)}"


@contextmanager
def _beside_others(jobs: int) -> Iterator[None]:
    """For one of joblib's workers: its share of the cores, and no bar over those of the others."""
    import torch
    from joblib import cpu_count

    # joblib shares them out too, but not once OMP_NUM_THREADS is set.
    share = max(1, cpu_count() // (jobs if jobs > 0 else max(1, cpu_count() + 1 + jobs)))
    torch.set_num_threads(min(torch.get_num_threads(), share))
    with redirect_stdout(io.StringIO()):
        yield


@contextmanager
def concluding() -> Iterator[None]:
    """If a sweep begins inside, report on it however it ends, and raise if any job failed."""
    _begun.clear()
    try:
        yield
    except KeyboardInterrupt:
        if _begun and _notes(_begun[0]):
            _conclude(_begun[0])
        raise
    except Exception as error:
        if not _begun:
            raise
        if _notes(_begun[0]):
            _conclude(_begun[0])
        elif isinstance(error, InputError):
            _remove_if_unused(_begun[0])
            raise
        # The launcher's own failure, such as a worker killed for its memory.
        raise RunError(f"The sweep was cut short. {cause_of(error)}") from error
    if _begun:
        notes = _conclude(_begun[0])
        if failed := sum(note.error is not None for note in notes):
            raise RunError(f"{failed} of {len(notes)} jobs failed.")


def _notes(folder: Path) -> list[_Note]:
    paths = sorted((folder / _NOTES).glob("*.json"), key=lambda path: int(path.stem))
    return [_Note(**json.loads(path.read_bytes())) for path in paths]


def _conclude(folder: Path) -> list[_Note]:
    from fl_dp.results.report.comparison import compare
    from fl_dp.results.report.terminal import show
    from fl_dp.results.report.writing import write_comparison

    notes = _notes(folder)
    comparison = compare(_runs(folder, notes))
    # The files first, because the terminal may have gone during a long sweep.
    write_comparison(comparison, folder)
    shutil.rmtree(folder / _NOTES, ignore_errors=True)
    show(comparison)
    print(f"Report: {folder / REPORT}", flush=True)
    return notes


def _runs(folder: Path, notes: list[_Note]) -> list[StoredRun]:
    """Every run in the sweep's folder, those of an earlier sweep too, and each job that failed."""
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
            status = "failed" if note.ended else "unfinished"
            unrecorded.append(StoredRun(path, status, note.error, overrides))
    return [*runs.values(), *unrecorded]


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == ["multirun.yaml"]:
            shutil.rmtree(folder)
