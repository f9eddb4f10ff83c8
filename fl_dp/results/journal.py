"""`checkpoint.rows`: the older rows of a run under way, which keep its checkpoint small."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_dp.atomic import GrowingFile
from fl_dp.errors import InputError
from fl_dp.results.folder import CHECKPOINT, JOURNAL, Row

# Rows are moved so many at once, because each move waits for the disk.
_BATCH = 16


class Journal:
    """A line of JSON for each row. A checkpoint vouches for the first lines, and the rest is void.

    Lines are only added, so a kill leaves those of the last checkpoint as they were.
    """

    def __init__(self, folder: Path) -> None:
        self._file = GrowingFile(folder / JOURNAL)
        self._digest = hashlib.sha256()
        self._rows = 0

    def take(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Store the older of all a run's `rows`, and return the seal on those stored so far."""
        # Never the newest, which is in no checkpoint yet.
        older = rows[self._rows : -1]
        if len(older) >= _BATCH or self._file.disturbed():
            lines = "".join(f"{json.dumps(row)}\n" for row in older).encode()
            self._file.append(lines)
            self._digest.update(lines)
            self._rows += len(older)
        return {"rows": self._rows, "sha256": self._digest.hexdigest()}


def sealed_rows(folder: Path, seal: dict[str, Any] | None) -> list[Row]:
    if seal is None or not seal["rows"]:
        return []
    path = folder / JOURNAL
    remedy = f"The {CHECKPOINT} of a killed run needs it. Restore it, or start a new run."
    try:
        lines = path.read_bytes().splitlines(keepends=True)[: seal["rows"]]
    except OSError as error:
        raise InputError(f"resume: cannot read {path}: {error.strerror}. {remedy}") from error
    if hashlib.sha256(b"".join(lines)).hexdigest() != seal["sha256"]:
        raise InputError(f"resume: {path} is damaged. {remedy}")
    return [json.loads(line) for line in lines]
