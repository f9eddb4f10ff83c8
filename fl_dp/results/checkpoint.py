"""`checkpoint.pt`: all that a run needs to go on after its last whole round."""

import hashlib
import io
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from fl_dp.base.atomic import GrowingFile, replacing
from fl_dp.base.errors import InputError, is_out_of_memory
from fl_dp.base.notes import Note
from fl_dp.results.folder import CHECKPOINT, JOURNAL, Attendance, Row
from fl_dp.results.upgrades import upgraded_checkpoint

_SEAL_BYTES = 64
_CHUNK_BYTES = 2**20


def save(value: Any, file: BinaryIO, *, sealed: bool = False) -> None:
    """The seal is the SHA-256 of the archive, in hex, after it. `torch.load` skips it."""
    writer = _Writer(file)
    torch.save(value, cast(BinaryIO, writer))
    if writer.error is not None:
        raise writer.error
    if sealed:
        file.write(writer.digest.hexdigest().encode())


def has_intact_seal(file: BinaryIO) -> bool:
    digest, left = hashlib.sha256(), file.seek(0, os.SEEK_END) - _SEAL_BYTES
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK_BYTES))):
        digest.update(chunk)
        left -= len(chunk)
    return file.read() == digest.hexdigest().encode()


class _Writer:
    """Keeps an error for later: torch would turn a full disk into "unexpected pos"."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = hashlib.sha256()
        self.error: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            if self.error is None:
                self._file.write(data)
                self.digest.update(data)
        except BaseException as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        """The owner of the file does."""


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


CHECKPOINT_FORMAT = 3


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    fingerprint: str
    strategy: dict[str, Any]
    ledgers: dict[int, bytes]
    rows: list[Row]
    warnings: list[Note]
    # Whether the next round may have begun, so that the server may have seen its releases.
    next_round_begun: bool
    # The format in which the run began. It tells of an older fl-dp, however often it is resumed.
    first_format: int = CHECKPOINT_FORMAT
    # What the algorithm keeps on each client.
    client_states: dict[int, bytes] = field(default_factory=dict)
    # The model's tensors that `strategy` lacks, or their digest.
    frozen: dict[str, Any] | str = field(default_factory=dict)
    # The held-out loss before round 1.
    initial_loss: float | None = None
    attendance: list[Attendance] = field(default_factory=list)
    # The noise that was calibrated when the run began, where all clients share one.
    noise: float | None = None
    # Digests of the data's units and names. Before format 3 there are none.
    meaning: dict[str, str] | None = None
    # The format that this was loaded from. It is not stored.
    loaded_format: int = CHECKPOINT_FORMAT

    def save(self, folder: Path, journal: Journal | None = None) -> None:
        """A journal keeps the cost from growing with the rows. Without one, the file is whole."""
        seal = None if journal is None else journal.take(self.rows)
        contents = vars(self) | {"rows": self.rows[seal["rows"] if seal else 0 :]}
        contents["warnings"] = [note.as_json() for note in self.warnings]
        del contents["loaded_format"]
        # Pickle would copy bytes, and store them as text that is half as large again.
        contents["client_states"] = {c: _viewed(state) for c, state in self.client_states.items()}
        stored = {"format": CHECKPOINT_FORMAT, "journal": seal, "contents": contents}
        with replacing(folder / CHECKPOINT) as file:
            # torch.load does not notice a changed byte, and one could lower the ε.
            save(stored, file, sealed=True)
        if journal is None:
            (folder / JOURNAL).unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        path = folder / CHECKPOINT
        try:
            with path.open("rb") as file:
                intact = has_intact_seal(file)
                version, stored = _unpickled(file, path)
        except OSError as error:
            raise InputError(
                f"resume: cannot read {path}: {error.strerror}. Name the folder of a run."
            ) from error
        if not 1 <= version <= CHECKPOINT_FORMAT:
            raise InputError(f"resume: {path} has the unknown format {version}. Upgrade fl-dp.")
        contents: dict[str, Any]
        if version == 1:
            contents = _format_1_contents(stored, path) | {"first_format": 1}
        elif intact:
            contents = stored["contents"]
            states = contents.get("client_states", {}).items()
            contents["client_states"] = {c: state.numpy().tobytes() for c, state in states}
            contents["rows"] = sealed_rows(folder, stored["journal"]) + contents["rows"]
        else:
            raise _damaged(path)
        if version < 3:
            contents = upgraded_checkpoint(contents)
        contents["warnings"] = list(map(Note.from_json, contents["warnings"]))
        return cls(**contents, loaded_format=version)


def _viewed(stored: bytes) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):
        # It warns that the bytes cannot be written to, and they are only read.
        return torch.frombuffer(stored, dtype=torch.uint8)


def _unpickled(file: BinaryIO, path: Path) -> tuple[int, dict[str, Any]]:
    file.seek(0)
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
        return int(stored["format"]), stored
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _damaged(path) from error


def _format_1_contents(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """They are a second archive, held as a tensor of bytes beside its SHA-256."""
    packed = stored.pop("contents", None)
    archive = packed.numpy().tobytes() if isinstance(packed, torch.Tensor) else b""
    del packed
    if hashlib.sha256(archive).hexdigest() != stored.get("sha256"):
        raise _damaged(path)
    return dict(torch.load(io.BytesIO(archive), weights_only=True))


def _damaged(path: Path) -> InputError:
    return InputError(f"resume: {path} is damaged. Restore it, or start a new run.")
