"""A run folder: `result.json` and `metrics.csv`. Reading one needs no torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_dp.atomic import OWNER_ONLY, write_text
from fl_dp.errors import InputError, unwritable

RESULT_FORMAT = 1
RESULT, METRICS, MODEL, CHECKPOINT = "result.json", "metrics.csv", "model.pt", "checkpoint.pt"
REPORT, JOURNAL, NOT_STARTED = "report.html", "checkpoint.rows", "not_started.json"
FROZEN, ADAPTER = "frozen.pt", "adapter"
STATEMENTS = ("statement.html", "statement.yaml")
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
)

# One round's figures. None, an empty cell, is a figure not taken or an ε with no guarantee.
Row = dict[str, Any]


def holds_a_run(folder: Path) -> bool:
    if any((folder / name).exists() for name in (CHECKPOINT, MODEL, METRICS)):
        return True
    try:
        return not is_stub(json.loads((folder / RESULT).read_bytes()))
    except OSError:
        return False
    except ValueError:
        return True


def is_stub(record: Any) -> bool:
    """Whether `record` is that of a job that failed before it began. A run may take its place."""
    return isinstance(record, dict) and record.get("status") == "failed" and "config" not in record


@contextmanager
def claimed(folder: Path, *, resuming: bool, own_app: bool = False) -> Iterator[None]:
    """Keep `folder` for one run at a time, and never for a second run over a first."""
    key = "folder" if own_app else "hydra.run.dir"
    lock = FileLock(folder / ".lock", timeout=0, mode=OWNER_ONLY)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another run. Wait for it to end.") from None
    except OSError as error:
        raise unwritable(folder, error, key) from error
    try:
        if holds_a_run(folder) and not resuming:
            otherwise = "" if own_app else f", or continue it with resume={folder}"
            raise InputError(f"{folder} already holds a run. Choose another {key}{otherwise}.")
        # Left by a run that was killed as it wrote.
        for draft in folder.glob(".*.tmp"):
            draft.unlink()
        yield
    finally:
        lock.release()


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
