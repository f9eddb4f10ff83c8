"""Printing on a terminal whose encoding may have no ε."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# What Python does on standard error.
_ESCAPE = "backslashreplace"


@contextmanager
def escaping_output() -> Iterator[None]:
    """Make standard output escape what it cannot encode, in place of raising."""
    stream = sys.stdout
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    errors = stream.errors
    stream.reconfigure(errors=_ESCAPE)
    try:
        yield
    finally:
        # This flushes, and the reader of a pipe may have gone.
        with suppress(OSError):
            stream.reconfigure(errors=errors)


def printable(text: str) -> str:
    """Escape what standard output cannot encode, where that stream is not ours to change."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _ESCAPE).decode(encoding)
