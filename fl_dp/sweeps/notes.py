"""What each job that has begun tells the process that began the sweep."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from fl_dp.atomic import write_text

_NOTES = ".fl-dp-jobs"


@dataclass(frozen=True)
class Note:
    overrides: list[str]
    folder: str
    process: int
    # `unfinished` until the job ends, and for good if it is killed.
    status: str = "unfinished"
    error: str | None = None


def write_note(sweep: Path, job: int, note: Note) -> None:
    (sweep / _NOTES).mkdir(exist_ok=True)
    write_text(sweep / _NOTES / f"{job}.json", json.dumps(asdict(note)))


def read_notes(sweep: Path) -> list[Note]:
    paths = sorted((sweep / _NOTES).glob("*.json"), key=lambda path: int(path.stem))
    return [Note(**json.loads(path.read_bytes())) for path in paths]


def clear_notes(sweep: Path) -> None:
    shutil.rmtree(sweep / _NOTES, ignore_errors=True)
