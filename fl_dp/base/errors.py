"""The errors and warnings that users see, and the wording of other libraries' errors."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MEMORY_REMEDY = (
    "Use a smaller model, data set or train.batch_size, run fewer workers at once, or give it "
    "more memory."
)
# torch raises a RuntimeError, and a library that there is no room to load an ImportError.
_FAILED_ALLOCATION = re.compile(
    r"(can't|cannot|could not) allocate (memory|bytes)|not enough memory|std::bad_alloc"
    r"|(cuda|hip|mps backend|xpu)( error:)? out of memory|_alloc_failed|failed to map segment",
    re.IGNORECASE,
)


class InputError(ValueError):
    """A mistake in config or input. The message names the key or file, and the remedy."""


class TooManyClients(InputError):
    """The data cannot be divided among `clients.count`, which may still be planned for."""


class NotTheSameRun(InputError):
    """What a resumed run was given is not what it began with."""


class RunError(RuntimeError):
    """A failure during a run. The message gives the cause."""


class Overflowed(RunError):
    """The global model is no longer finite. That follows from noised values alone."""


def cause_of(error: BaseException) -> str:
    """Word an error for the user: ours as written, and anyone else's with its type."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if is_out_of_memory(error):
        detail = re.sub(r"^\[enforce fail.*?\] (err == 0\. )?", "", str(error)).partition("\n")[0]
        return f"Out of memory ({detail or type(error).__name__}). {MEMORY_REMEDY}"
    if "device-side assert" in str(error):
        return (
            "The GPU met a value out of range, such as a label or a token, and this process can no "
            "longer use it. Run again with device=cpu, which names the cause."
        )
    return f"{type(error).__name__}: {error}"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError | ImportError | OSError) and not isinstance(error, RunError):
        return bool(_FAILED_ALLOCATION.search(str(error)))
    return isinstance(error, MemoryError)


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """Report an error that running out of memory caused as that, whatever it was wrapped in."""
    callers_own = sys.exception()
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not callers_own:
            if is_out_of_memory(cause):
                raise RunError(cause_of(cause)) from error
            cause = cause.__context__
        raise


def check_working_directory() -> None:
    """Refuse a deleted working directory, on which Hydra and torch fail obscurely."""
    try:
        os.getcwd()
    except FileNotFoundError:
        raise InputError(
            "The working directory has been deleted. Change to one that exists."
        ) from None


def unwritable(folder: Path, error: OSError, key: str) -> InputError:
    """Word the error for a folder that cannot be written. `key` is the override that sets it."""
    return InputError(
        f"Cannot write to {folder.absolute()}: {error.strerror}. Work in a directory that you can "
        f"write to, or choose another {key}."
    )


@contextmanager
def naming_rights() -> Iterator[None]:
    """Report a file that may not be used as the user's mistake, which no retry mends."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS) or error.filename is None:
            raise
        raise InputError(
            f"Cannot use {error.filename}: {error.strerror}. Let this user read and write it, and "
            "its folder."
        ) from None


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
