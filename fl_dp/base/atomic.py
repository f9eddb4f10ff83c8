"""Writing files so that a kill leaves them whole or absent, or, for a log, only cut short.

Most hold scores, diagnostics or figures from the data, so by default only their owner reads them.
"""

import fcntl
import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

OWNER_ONLY = 0o600


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. `Path.expanduser` would raise for a file whose name begins with one."""
    return Path(os.path.expanduser(path))


def owner_only(name: str, flags: int) -> int:
    """Open a file that only its owner may read. It is an `opener` for `open`."""
    return os.open(name, flags, OWNER_ONLY)


def share(folder: Path) -> None:
    """Let whoever may read `folder` read the files in it, as far as the umask allows."""
    os.umask(umask := os.umask(0o077))
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666 & ~umask)


def flush_to_drive(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's cache. Network folders have nothing else.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")


def set_aside(path: Path) -> Path:
    """Rename a file that may hold the user's changes to NAME.old, and return that path."""
    names = (f"{path.name}.old{number or ''}" for number in count())
    return path.rename(next(p for p in map(path.with_name, names) if not os.path.lexists(p)))


def remove_drafts(path: Path) -> None:
    """Remove the drafts of `path` that a killed process left."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
        draft.unlink()


@contextmanager
def replacing(path: Path, *, secret: bool = True) -> Iterator[BinaryIO]:
    """Open a draft that atomically replaces `path` once written, with no right that `path` lacked.

    Only its owner can read a `secret` one.
    """
    draft = draft_of(path)
    try:
        with open(draft, "xb", opener=owner_only if secret else None) as file:
            rights = draft.stat().st_mode
            if path.exists() and rights & ~path.stat().st_mode & 0o777:
                draft.chmod(rights & path.stat().st_mode & 0o777)
            yield file
            file.flush()
            flush_to_drive(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        # A full disk names no file, and the draft's name would mean nothing.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        # A path in the text may hold bytes that the locale could not decode.
        file.write(text.encode(errors="surrogateescape"))


class GrowingFile:
    """Appends while the file is as it was left. At first, or if it is not, replaces it whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._contents = bytearray()
        self._left_as: tuple[int, ...] | None = None

    def append(self, data: bytes) -> None:
        as_left = bool(self._contents) and not self.disturbed()
        self._contents += data
        if as_left and os.access(self._path, os.W_OK):
            with open(self._path, "ab", opener=owner_only) as file:
                file.write(data)
                file.flush()
                flush_to_drive(file.fileno())
        else:
            with replacing(self._path) as whole:
                whole.write(self._contents)
        self._left_as = self._stamp()

    def disturbed(self) -> bool:
        """Whether someone else has changed or deleted what was written."""
        return bool(self._contents) and self._stamp() != self._left_as

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
