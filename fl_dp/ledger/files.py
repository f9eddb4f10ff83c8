"""Creating a ledger's file and its key so that neither a kill nor a race can half make them."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fl_dp.atomic import flush_to_drive
from fl_dp.errors import InputError


def key_file(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}.key")


def read_key(ledger: Path) -> bytes:
    with file_errors(ledger):
        return key_file(ledger).read_bytes()


def ensure_ledger(path: Path, key: bytes | None, empty: Callable[[bytes], bytes]) -> bytes:
    """Write `empty(key)` to `path` unless a ledger is there, and return the key.

    With no key, a random one is kept beside the ledger. It waits under a draft name until the
    ledger exists, so a key file on its own always means that a ledger was lost.
    """
    with file_errors(path):
        final = key_file(path)
        draft = path.with_name(f".{final.name}.new")
        # In this order: another process creates the ledger first and the key file second.
        had_key, had_ledger = final.exists(), os.path.lexists(path)
        if had_key and not had_ledger:
            raise InputError(
                f"The ledger {path} is missing, but its key {final} is there. "
                "Put the ledger back: a new one would forget what was spent."
            )
        if not had_ledger:
            path.parent.mkdir(parents=True, exist_ok=True)
        if key is not None:
            if not had_ledger:
                _create_once(path, empty(key))
            return key
        if not had_ledger:
            _create_once(draft, secrets.token_bytes(32))
            # The draft is gone only if another process has finished the job.
            with suppress(FileNotFoundError):
                _create_once(path, empty(draft.read_bytes()))
        with suppress(FileNotFoundError):
            _create_once(final, draft.read_bytes())
            draft.unlink()
        if not final.exists():
            raise InputError(
                f"The key {final} of the ledger {path} is missing. "
                "Put it back: the ledger cannot be verified without it."
            )
        return read_key(path)


@contextmanager
def file_errors(ledger: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot use the ledger {ledger}: {error}. Check the path and its permissions."
        ) from error


def _create_once(path: Path, content: bytes) -> None:
    """Make a whole, owner-only file appear. Unlike a rename, a link never replaces one."""
    descriptor, draft = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            flush_to_drive(descriptor)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        flush_to_drive(folder)
    finally:
        os.close(folder)
