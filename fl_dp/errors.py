"""How a run says that something is wrong."""

import sys


class InputError(ValueError):
    """A mistake in config or input. The message names the key or file, and the remedy."""


class RunError(RuntimeError):
    """A failure during a run. The message gives the cause."""


def cause_of(error: BaseException) -> str:
    """One message for the user: ours as written, and anyone else's with its type."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
