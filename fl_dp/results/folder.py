"""A run folder: the names of its files, its lock, and the writing of its result and metrics."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from fl_dp.base.atomic import OWNER_ONLY, GrowingFile, remove_drafts, write_text
from fl_dp.base.errors import InputError, unwritable
from fl_dp.base.notes import Note

RESULT_FORMAT = 1
RESULT, METRICS, MODEL, CHECKPOINT = "result.json", "metrics.csv", "model.pt", "checkpoint.pt"
REPORT, JOURNAL, NOT_STARTED = "report.html", "checkpoint.rows", "not_started.json"
FROZEN, ADAPTER, PREPARATION, PLACES = "frozen.pt", "adapter", "preparation.json", "nodes.json"
STATE_LOGS = ("checkpoint.states0", "checkpoint.states1")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
STATEMENTS = ("statement.html", "statement.yaml")
DESCRIPTION = "description.json"
DESCRIPTION_PAGES = ("description.html", "description.csv", "description.tex")
STUDY_STATEMENTS = ("study_statement.html", "study_statement.yaml")
TABLES, COMPARISON_PLOT, PLOT_FORMATS = ("summary.csv", "summary.tex"), "tradeoff", ("png", "pdf")
# A run takes these names for its own, and replaces or removes their files as it goes.
_TAKEN = (
    *(CHECKPOINT, JOURNAL, *STATE_LOGS, MODEL, METRICS, RESULT, PREPARATION, PLACES),
    *(f"{ADAPTER}/{name}" for name in ADAPTER_FILES),
)
_LOCK = ".fl-dp-lock"
# Older runs have neither.
TRAFFIC = ("bytes_up", "bytes_down")
# Those of every metrics.csv. The task's other scores follow them.
COLUMNS = (
    "round",
    "accuracy",
    "loss",
    "epsilon_server",
    "epsilon_public",
    "clipping_norm",
    "seconds",
    "replies",
    "clipped_fraction",
    "median_update_norm",
    "signal_to_noise",
    *TRAFFIC,
)

# One round's figures. None, an empty cell, is a figure not taken or an ε with no guarantee.
Row = dict[str, Any]

# `unused` is a node that was willing, in a round that had too few others to go on.
Outcome = Literal["replied", "declined", "timed_out", "offline", "failed", "nonsense", "unused"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
ATTENDANCE_CAVEAT = Note("attendance")

# Which nodes replied in one round.
Attendance = dict[str, Any]


@contextmanager
def claimed(folder: Path, *, resuming: bool, own_app: bool = False) -> Iterator[None]:
    """Lock `folder` for one run. Unless `resuming`, refuse it if the run would replace a file."""
    key = "folder" if own_app else "hydra.run.dir"
    lock = FileLock(folder / _LOCK, timeout=0, mode=OWNER_ONLY)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another run. Wait for it to end.") from None
    except OSError as error:
        raise unwritable(folder, error, key) from error
    try:
        if not resuming:
            _check_empty(folder, key, "" if own_app else f", or continue it with resume={folder}")
        for name in (*_TAKEN, FROZEN, REPORT, *STATEMENTS):
            remove_drafts(folder / name)
        yield
    finally:
        lock.release()


def holds_a_run(folder: Path) -> bool:
    found, _ = _in_the_way(folder)
    return bool({CHECKPOINT, MODEL, METRICS, RESULT}.intersection(found))


def _check_empty(folder: Path, key: str, otherwise: str) -> None:
    found, has_result = _in_the_way(folder)
    if found and (has_result or CHECKPOINT in found):
        raise InputError(f"{folder} already holds a run. Choose another {key}{otherwise}.")
    if found:
        raise InputError(
            f"{folder / found[0]} is there already, and a run writes a file of that name. "
            f"Move it away, or choose another {key}."
        )


def _in_the_way(folder: Path) -> tuple[list[str], bool]:
    """Return the files that a new run would replace, and whether `result.json` is fl-dp's."""
    found, record = [name for name in _TAKEN if os.path.lexists(folder / name)], None
    with suppress(OSError, ValueError):
        record = json.loads((folder / RESULT).read_bytes())
    if is_stub(record):
        found.remove(RESULT)
    return found, isinstance(record, dict) and {"format", "status", "privacy"} <= record.keys()


def is_stub(record: Any) -> bool:
    """Whether `record` is that of a job that failed before it began. A run may take its place."""
    is_failure = isinstance(record, dict) and record.get("status") == "failed"
    return is_failure and "overrides" in record and "config" not in record


def write_result(folder: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({"format": RESULT_FORMAT, **record}, indent=2, allow_nan=False)
    write_text(folder / RESULT, text + "\n")


def write_stub(folder: Path, overrides: Sequence[str], error: str) -> None:
    """Record a job that failed before it began. Refuses a folder that holds a run."""
    record = {"status": "failed", "error": error, "overrides": list(overrides)}
    nothing = {"rounds_completed": 0, "accuracy": None, "loss": None, "privacy": None}
    with claimed(folder, resuming=False):
        write_result(folder, record | nothing | {"scores": {}})


def write_not_started(folder: Path, overrides: Sequence[str]) -> None:
    """Record a job that its sweep never reached, for reports to list."""
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / NOT_STARTED, json.dumps({"overrides": list(overrides)}) + "\n")


def attendance_of(
    number: int, replied: int, others: Mapping[str, tuple[Outcome, str]]
) -> Attendance:
    """Count the nodes with each outcome, and give the reason of each that did not reply."""
    counts: dict[str, int] = {
        name: sum(outcome == name for outcome, _ in others.values()) for name in OUTCOMES
    }
    reasons = [
        {"node": node, "outcome": outcome, "reason": reason}
        for node, (outcome, reason) in others.items()
    ]
    return {"round": number, **counts, "replied": replied, "reasons": reasons}


def empty_row(*named: Iterable[str]) -> Row:
    """Return a row with no figures: the columns of every run, then any others that are `named`."""
    return dict.fromkeys(chain(COLUMNS, *named))


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


class MetricsFile:
    """Writes `metrics.csv` as a run goes on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._file = GrowingFile(self._path)
        self._columns: list[str] = []
        self._rows = 0

    def update(self, rows: Sequence[Row]) -> None:
        """Append the new ones of all a run's `rows`. Rewrite the file if it gains a column."""
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        columns = list(empty_row(self._columns, *rows[self._rows :]))
        if columns != self._columns:
            self._file, self._columns, self._rows = GrowingFile(self._path), columns, 0
            writer.writerow(map(spreadsheet_text, columns))
        writer.writerows(map(row.get, columns) for row in rows[self._rows :])
        self._file.append(table.getvalue().encode())
        self._rows = len(rows)
