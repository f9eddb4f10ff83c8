"""The report on a sweep, however it ends."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import yaml

from fl_dp.errors import MEMORY_REMEDY, InputError, RunError, cause_of, unwritable
from fl_dp.results import written
from fl_dp.results.folder import NOT_STARTED, REPORT, write_not_started
from fl_dp.results.report.reading import StoredRun, find_runs, read_run
from fl_dp.results.scores import score_text
from fl_dp.signals import uninterrupted
from fl_dp.sweeps.notes import Note, clear_notes, read_notes
from fl_dp.sweeps.start import HYDRAS_RECORD, OPTUNAS_RECORD, Refusal, Sweep, begun
from fl_dp.sweeps.watching import one_bar
from fl_dp.terminal import printable

_NOT_STARTED = "not-started"


@contextmanager
def concluding(*, brief: bool = False) -> Iterator[None]:
    """If a sweep begins inside, report on it however it ends, and raise if any job failed.

    A `brief` one has one bar, in place of its jobs' output.
    """
    begun.clear()
    try:
        with one_bar() if brief else nullcontext():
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
        if isinstance(error, InputError) and not read_notes(folder):
            _remove_if_unused(begun[0])
            raise
        if isinstance(error, OSError) and _is_about(error, folder) and not read_notes(folder):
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
def _conclude(sweep: Sweep, brief: bool, *, cut_short: bool) -> list[Note]:
    from fl_dp.results.report.comparison import compare
    from fl_dp.results.report.terminal import show
    from fl_dp.results.report.writing import comparison_files

    folder, notes = sweep.folder, read_notes(sweep.folder)
    _forget_not_started(folder / _NOT_STARTED)
    if cut_short:
        _record_not_started(sweep, notes)
    comparison = compare(_runs(folder, notes))
    # The files first, because the terminal may have gone during a long sweep.
    written.write(folder, comparison_files(comparison, folder))
    clear_notes(folder)
    show(comparison, folder / REPORT, brief=brief)
    if not (sweep.jobs or cut_short):
        _name_best_trial(folder / OPTUNAS_RECORD)
    return notes


def _name_best_trial(record: Path) -> None:
    """Optuna says so only in Hydra's log, which is off."""
    from fl_dp.results.report.comparison import described

    best = yaml.safe_load(record.read_bytes()) if record.exists() else {}
    if "best_params" in best and math.isfinite(best["best_value"]):
        settings = " ".join(described(best["best_params"], best["best_params"]))
        print(printable(f"Best trial, at {score_text(best['best_value'])}: {settings}"), flush=True)


def _forget_not_started(folder: Path) -> None:
    """Those of an earlier sweep, and then their folders if they hold nothing else."""
    for record in list(folder.glob(f"*/{NOT_STARTED}")):
        record.unlink()
        with suppress(OSError):
            record.parent.rmdir()
            folder.rmdir()


def _record_not_started(sweep: Sweep, notes: list[Note]) -> None:
    # By their overrides, because a shuffled sweep numbers its jobs anew.
    started = Counter(tuple(note.overrides) for note in notes)
    for number, overrides in enumerate(sweep.jobs):
        started[tuple(overrides)] -= 1
        if started[tuple(overrides)] < 0:
            write_not_started(sweep.folder / _NOT_STARTED / str(number), overrides)


def _runs(folder: Path, notes: list[Note]) -> list[StoredRun]:
    """Every run in the sweep's folder, those of an earlier sweep too, and each job without one."""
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
