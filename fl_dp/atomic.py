"""Files that are either whole or absent, and files that a kill can only cut short.

Most hold scores, diagnostics or figures from the data, so by default only their owner reads them.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

OWNER_ONLY = 0o600


def owner_only(name: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(name, flags, OWNER_ONLY)


def share(folder: Path) -> None:
    """Let whoever may read `folder` read the files in it."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def replacing(path: Path, *, secret: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once written. Only its owner can read a secret one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb", opener=owner_only if secret else None) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        # A path in the text may hold bytes that the locale could not decode.
        file.write(text.encode(errors="surrogateescape"))


class GrowingFile:
    """Appends while the file is as it was left. At first, or if it is not, replaces it whole."""

    def __init__(self, path: Path, *, secret: bool = True) -> None:
        self._path, self._secret = path, secret
        self._contents = bytearray()
        self._left_as: tuple[int, ...] | None = None

    def append(self, data: bytes) -> None:
        as_left = bool(self._contents) and not self.disturbed()
        self._contents += data
        if as_left:
            with open(self._path, "ab", opener=owner_only) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        else:
            with replacing(self._path, secret=self._secret) as whole:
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
