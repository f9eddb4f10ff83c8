"""Clients' states while a run is under way, in a file to which a round adds only what it changed.

The checkpoint says where each one lies. Once half of the file is out of date, the current states go
to a second file, so a kill always leaves whole the one that the checkpoint names.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64

from fl_dp.base.atomic import flush_to_drive, owner_only, replacing
from fl_dp.base.errors import InputError
from fl_dp.results.folder import CHECKPOINT, STATE_LOGS

# A checkpoint holds so many bytes of states itself, which spares a wait for the disk.
_MOST_INLINE = 2**18

# The number of a file, and a row for each client: its number, offset, length and checksum.
Index = dict[str, Any]


class StateLog:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file, self._size = folder, 1, 0
        self._stored: dict[int, tuple[bytes, list[int]]] = {}

    def take(self, states: Mapping[int, bytes]) -> Index | None:
        """Store those of `states` that are new, and return the index of all, unless few."""
        current = sum(map(len, states.values()))
        if current <= _MOST_INLINE:
            return None
        changed = {c: s for c, s in states.items() if self._stored.get(c, [None])[0] is not s}
        path = self._folder / STATE_LOGS[self._file]
        is_as_left = bool(self._size) and path.exists() and path.stat().st_size == self._size
        if is_as_left and self._size + sum(map(len, changed.values())) <= 2 * current:
            with open(path, "ab", opener=owner_only) as file:
                file.writelines(changed.values())
                file.flush()
                flush_to_drive(file.fileno())
        else:
            with replacing(self._folder / STATE_LOGS[1 - self._file]) as whole:
                whole.writelines(states.values())
            changed, self._file, self._size = dict(states), 1 - self._file, 0
        for client, state in changed.items():
            self._stored[client] = state, [client, self._size, len(state), _checksum(state)]
            self._size += len(state)
        return {"file": self._file, "rows": torch.tensor([self._stored[c][1] for c in states])}


def logged_states(folder: Path, index: Index) -> dict[int, bytes]:
    path, states = folder / STATE_LOGS[index["file"]], {}
    remedy = f"The {CHECKPOINT} of a killed run needs it. Restore it, or start a new run."
    try:
        with path.open("rb") as file:
            for client, offset, length, checksum in index["rows"].tolist():
                file.seek(offset)
                states[client] = file.read(length)
                if _checksum(states[client]) != checksum:
                    raise InputError(f"resume: {path} is damaged. {remedy}")
    except OSError as error:
        raise InputError(f"resume: cannot read {path}: {error.strerror}. {remedy}") from error
    return states


def remove_unused_logs(folder: Path, index: Index | None) -> None:
    """Call it once the checkpoint with this `index` is on disk."""
    for number, name in enumerate(STATE_LOGS):
        if index is None or number != index["file"]:
            (folder / name).unlink(missing_ok=True)


def _checksum(state: bytes) -> int:
    return xxh3_64(state).intdigest() >> 1
