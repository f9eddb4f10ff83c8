"""`checkpoint.pt`: all that a run needs to go on after its last whole round.

Other files keep it small while a run is under way: `checkpoint.rows` takes the older rows,
`frozen.pt` a model's large frozen tensors, and a `StateLog` the clients' states.
"""

import hashlib
import io
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from fl_dp.base.atomic import GrowingFile, replacing
from fl_dp.base.errors import InputError, is_out_of_memory
from fl_dp.base.notes import Note
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.results.folder import CHECKPOINT, FROZEN, JOURNAL, MODEL, Attendance, Row
from fl_dp.results.state_log import StateLog, logged_states, remove_unused_logs
from fl_dp.results.upgrades import upgraded_checkpoint
from fl_dp.training.copies import Resident

CHECKPOINT_FORMAT = 5
_SEAL_BYTES = 64
_CHUNK_BYTES = 2**20
# Rows move to the journal so many at once, because each move waits for the disk.
_BATCH = 16
_MOST_FROZEN_BYTES_INLINE = 2**16


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    config: dict[str, Any]
    # Digests of the data, model, task and noise, and of the data's units and names.
    fingerprint: str
    meaning: dict[str, str] | None
    # The noise that was calibrated when the run began, where all clients share one.
    noise: float | None
    # The terms of the plan's queries, and what those before training found.
    queries: list[dict[str, Any]]
    preparation: dict[str, Any]
    strategy: dict[str, Any]
    # The model's tensors that `strategy` lacks, or their digest.
    frozen: dict[str, Tensor] | str
    # By client, its ledger and what the algorithm keeps on it.
    ledgers: dict[int, bytes]
    client_states: dict[int, bytes]
    rows: list[Row]
    attendance: list[Attendance]
    warnings: list[Note]
    # The held-out loss before round 1.
    initial_loss: float | None
    # Whether the next round may have begun, so that the server may have seen its releases.
    next_round_begun: bool
    # The software and hardware on which it began. It may be replayed only on the same.
    environment: dict[str, Any] | None
    # Set by an upgrade: the task of a run from before `task=`, unless it has a loss of its own.
    default_task: str | None = None

    def save(self, folder: Path, journal: "Journal | None" = None) -> None:
        """Replace the folder's checkpoint. Without a journal, it holds everything itself."""
        seal = None if journal is None else journal.take(self.rows)
        index = None if journal is None else journal.states.take(self.client_states)
        inline = {} if index else self.client_states
        contents = vars(self) | {
            "rows": self.rows[seal["rows"] if seal else 0 :],
            "warnings": [note.as_json() for note in self.warnings],
            # Pickle would copy bytes, and store them as text that is half as large again.
            "client_states": {c: _as_tensor(state) for c, state in inline.items()},
        }
        stored = {"format": CHECKPOINT_FORMAT, "journal": seal, "contents": contents}
        stored |= {"states": index} if index else {}
        with replacing(folder / CHECKPOINT) as file:
            # torch.load does not notice a changed byte, and one could lower the ε.
            save_tensors(stored, file, sealed=True)
        remove_unused_logs(folder, index)
        if journal is None:
            (folder / JOURNAL).unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        """Read the folder's checkpoint, of any format so far. Refuse one that is damaged."""
        path = folder / CHECKPOINT
        try:
            with path.open("rb") as file:
                intact = _has_intact_seal(file)
                version, stored = _unpickled(file, path)
        except OSError as error:
            raise InputError(
                f"resume: cannot read {path}: {error.strerror}. Name the folder of a run."
            ) from error
        if not 1 <= version <= CHECKPOINT_FORMAT:
            raise InputError(f"resume: {path} has the unknown format {version}. Upgrade fl-dp.")
        if version > 1 and not intact:
            raise _damaged(path)
        contents = stored["contents"] if version > 1 else _format_1_contents(stored, path)
        states = contents.get("client_states", {})
        contents["client_states"] = {c: state.numpy().tobytes() for c, state in states.items()}
        if index := stored.get("states"):
            contents["client_states"] = logged_states(folder, index)
        contents["rows"] = _journal_rows(folder, stored.get("journal")) + contents["rows"]
        contents = upgraded_checkpoint(contents, version)
        contents["warnings"] = list(map(Note.from_json, contents["warnings"]))
        return cls(**contents)


class Journal:
    """`checkpoint.rows`, with a line of JSON for each row. A checkpoint seals the first lines.

    Lines are only added, so a kill leaves the sealed ones as they were. The others are void.
    """

    def __init__(self, folder: Path) -> None:
        self.states = StateLog(folder)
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


def _journal_rows(folder: Path, seal: dict[str, Any] | None) -> list[Row]:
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


class FrozenTensors:
    """Keeps a model's frozen tensors on disk once, however many checkpoints are written.

    A checkpoint holds small ones itself. Of large ones it holds a digest, and they lie in
    `frozen.pt` while the run is under way, and then in `model.pt`. A pretrained model needs
    neither file, as its frozen tensors are its base's or follow from the seed.
    """

    def __init__(self, resident: Resident, folder: Path, *, pretrained: bool) -> None:
        self._resident, self._folder = resident, folder
        values = resident.values()
        is_small = sum(tensor.nbytes for tensor in values.values()) <= _MOST_FROZEN_BYTES_INLINE
        self.for_checkpoint = values if is_small else digest_of(*values.values())
        self._needs_file = not (is_small or pretrained)
        is_taken = os.path.lexists(folder / FROZEN) and not (folder / MODEL).exists()
        if self._needs_file and is_taken and not self._is_stored():
            raise InputError(
                f"{folder / FROZEN} does not hold this model's frozen tensors, and a run writes a "
                "file of that name. Move it away."
            )

    def store(self) -> None:
        if self._needs_file and not any((self._folder / n).exists() for n in (FROZEN, MODEL)):
            with replacing(self._folder / FROZEN) as file:
                save_tensors(dict(self._resident.values()), file)

    def discard(self) -> None:
        """Remove `frozen.pt`, once `model.pt` has its tensors."""
        if self._needs_file and self._is_stored():
            (self._folder / FROZEN).unlink()

    def _is_stored(self) -> bool:
        try:
            stored = torch.load(self._folder / FROZEN, weights_only=True, mmap=True)
            return digest_of(*stored.values()) == self.for_checkpoint
        except Exception:
            return False


def restore_frozen(resident: Resident, checkpoint: Checkpoint, folder: Path) -> None:
    """Give a model the run's frozen tensors. Built anew, it may have other random values."""
    if not isinstance(checkpoint.frozen, str):
        resident.adopt(checkpoint.frozen)
        return
    for name in (None, FROZEN, MODEL):
        if name is not None:
            with suppress(Exception):
                resident.adopt(torch.load(folder / name, weights_only=True, mmap=True))
        if digest_of(*resident.values().values()) == checkpoint.frozen:
            return
    raise InputError(
        f"resume: the model's frozen tensors are not those that {folder} was trained with, and "
        f"neither its {FROZEN} nor its {MODEL} has them. Give it the same model."
    )


def save_tensors(value: Any, file: BinaryIO, *, sealed: bool = False) -> None:
    """`torch.save`, with the true cause of a failure.

    A seal is the archive's SHA-256, in hex, after it. `torch.load` skips it.
    """
    writer = _Writer(file)
    torch.save(value, cast(BinaryIO, writer))
    if writer.error is not None:
        raise writer.error
    if sealed:
        file.write(writer.digest.hexdigest().encode())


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
        """Leave that to the owner of the file."""


def _has_intact_seal(file: BinaryIO) -> bool:
    digest, left = hashlib.sha256(), file.seek(0, os.SEEK_END) - _SEAL_BYTES
    file.seek(0)
    while left > 0 and (chunk := file.read(min(left, _CHUNK_BYTES))):
        digest.update(chunk)
        left -= len(chunk)
    return file.read() == digest.hexdigest().encode()


def _as_tensor(stored: bytes) -> Tensor:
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
    """Unpack the second archive, which format 1 holds as a tensor beside its SHA-256."""
    packed = stored.pop("contents", None)
    archive = packed.numpy().tobytes() if isinstance(packed, Tensor) else b""
    del packed
    if hashlib.sha256(archive).hexdigest() != stored.get("sha256"):
        raise _damaged(path)
    return dict(torch.load(io.BytesIO(archive), weights_only=True))


def _damaged(path: Path) -> InputError:
    return InputError(f"resume: {path} is damaged. Restore it, or start a new run.")
