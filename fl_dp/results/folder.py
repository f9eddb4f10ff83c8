"""A run folder: `result.json` and `metrics.csv`. Reading one needs no torch."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_dp.atomic import OWNER_ONLY, remove_drafts, write_text
from fl_dp.errors import InputError, unwritable

RESULT_FORMAT = 1
RESULT, METRICS, MODEL, CHECKPOINT = "result.json", "metrics.csv", "model.pt", "checkpoint.pt"
REPORT, JOURNAL, NOT_STARTED = "report.html", "checkpoint.rows", "not_started.json"
FROZEN, ADAPTER, PREPARATION, PLACES = "frozen.pt", "adapter", "preparation.json", "nodes.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
STATEMENTS = ("statement.html", "statement.yaml")
TABLES, COMPARISON_PLOT, PLOT_FORMATS = ("summary.csv", "summary.tex"), "tradeoff", ("png", "pdf")
# A run takes these names for its own, and replaces or removes their files as it goes.
_TAKEN = (
    *(CHECKPOINT, JOURNAL, MODEL, METRICS, RESULT, PREPARATION, PLACES),
    *(f"{ADAPTER}/{name}" for name in ADAPTER_FILES),
)
_LOCK = ".fl-dp-lock"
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
    return bool({CHECKPOINT, MODEL, METRICS, RESULT}.intersection(_in_the_way(folder)))


def _in_the_way(folder: Path) -> list[str]:
    """The files that a new run would take for its own."""
    found = [name for name in _TAKEN if os.path.lexists(folder / name)]
    with suppress(OSError, ValueError):
        if is_stub(json.loads((folder / RESULT).read_bytes())):
            found.remove(RESULT)
    return found


def _is_a_result(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"format", "status", "privacy"} <= set(json.loads(path.read_bytes()))
    return False


def is_stub(record: Any) -> bool:
    """Whether `record` is that of a job that failed before it began. A run may take its place."""
    is_failure = isinstance(record, dict) and record.get("status") == "failed"
    return is_failure and "overrides" in record and "config" not in record


@contextmanager
def claimed(folder: Path, *, resuming: bool, own_app: bool = False) -> Iterator[None]:
    """Keep `folder` for one run at a time, and never for a new run over what is there."""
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
        if not resuming and (found := _in_the_way(folder)):
            if CHECKPOINT not in found and not _is_a_result(folder / RESULT):
                raise InputError(
                    f"{folder / found[0]} is there already, and a run writes a file of that name. "
                    f"Move it away, or choose another {key}."
                )
            otherwise = "" if own_app else f", or continue it with resume={folder}"
            raise InputError(f"{folder} already holds a run. Choose another {key}{otherwise}.")
        for name in (*_TAKEN, FROZEN, REPORT, *STATEMENTS):
            remove_drafts(folder / name)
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
