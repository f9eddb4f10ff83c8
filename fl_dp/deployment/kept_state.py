"""What an algorithm keeps on a node between rounds. It is as private as the data."""

import fcntl
import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fl_dp.atomic import remove_drafts, replacing
from fl_dp.core.standby import contained
from fl_dp.ledger.files import key_file

_log = logging.getLogger(__name__)

FORMAT = 1
_HEADER = f"fl-dp state, format {FORMAT}\n".encode()
# A node is not told when a run has ended for good.
RUNS_KEPT = 8


@dataclass(frozen=True)
class KeptState:
    """A fault in reading or writing may follow from the data, so it is only logged."""

    path: Path

    @classmethod
    def of(cls, ledger: Path, run: str, terms: str) -> "KeptState":
        """A server names its runs as it likes, so the terms are part of the name.

        State made from raw gradients then never reaches `dp_sgd`, which clips no update.
        """
        name = hashlib.sha256(json.dumps([run, terms]).encode()).hexdigest()
        return cls(ledger.with_name(f"{ledger.name}.state") / name)

    def read(self) -> bytes:
        try:
            stored = self.path.read_bytes()
        except FileNotFoundError:
            return b""
        except (OSError, MemoryError) as error:
            _log.error("The algorithm starts without its state: %s", error)
            return b""
        if not stored.startswith(_HEADER):
            _log.error("%s is not of format %d, so the algorithm starts anew.", self.path, FORMAT)
            return b""
        return stored.removeprefix(_HEADER)

    def write(self, state: bytes) -> None:
        with contained("The algorithm's state was not saved."):
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            remove_drafts(self.path)
            with replacing(self.path) as file:
                file.write(_HEADER + state)
            others = [path for path in self.path.parent.glob("[0-9a-f]" * 64) if path != self.path]
            others.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
            for path in others[RUNS_KEPT - 1 :]:
                path.unlink()


@contextmanager
def one_release_at_a_time(ledger: Path) -> Iterator[None]:
    """Of two answers that race on one request, only one is charged, and both would leave state."""
    with key_file(ledger).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
