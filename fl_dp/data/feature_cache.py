"""Features on disk: computed once, checked at every use, and shared between jobs.

An entry holds float32 rows and then a checksum. It is mapped into memory rather than read, so
parallel jobs share its pages too.
"""

import math
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock, Timeout
from torch import Tensor

from fl_dp.atomic import remove_drafts, replacing
from fl_dp.errors import InputError

# Part of each file's name, so that no release opens an entry in another's format.
FORMAT = 1
_CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fl-dp" / "features"


def cached(key: str, shape: tuple[int, ...], batches: Iterable[Tensor]) -> Tensor:
    """The rows stored under `key`. `batches` is read only if they are missing or damaged."""
    path = cache_folder() / f"{key}.v{FORMAT}"
    try:
        rows = _read(path, shape)
        if rows is None:
            rows = _build(path, shape, batches)
    except OSError as error:
        raise InputError(
            f"Cannot keep features in {path.parent}: {error.strerror or error}. Set XDG_CACHE_HOME "
            f"to a folder that you can write, with {4e-6 * math.prod(shape):,.0f} MB free."
        ) from error
    return rows


def _build(path: Path, shape: tuple[int, ...], batches: Iterable[Tensor]) -> Tensor:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _acquired(FileLock(path.with_suffix(".lock"), mode=0o600)):
        # Another job may have held the lock, and done the work.
        rows = _read(path, shape)
        if rows is None:
            _write(path, batches)
            rows = _read(path, shape)
    if rows is None:
        raise OSError("what was written does not read back")
    return rows


def _acquired(lock: FileLock) -> AbstractContextManager[object]:
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another job that is computing the same features.", file=sys.stderr)
        return lock.acquire()


def _write(path: Path, batches: Iterable[Tensor]) -> None:
    # Under the lock, any draft belongs to a job that was killed.
    remove_drafts(path)
    checksum = xxhash.xxh3_128(path.name.encode())
    with replacing(path) as file:
        for batch in batches:
            values = batch.contiguous().numpy().data
            checksum.update(values)
            file.write(values)
        file.write(checksum.digest())


def _read(path: Path, shape: tuple[int, ...]) -> Tensor | None:
    size = 4 * math.prod(shape)
    if not path.is_file() or path.stat().st_size != size + _CHECKSUM_BYTES:
        return None
    # Copy-on-write: a caller that changes its tensor does not change the file.
    stored = np.memmap(path, np.uint8, mode="c")
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(stored[:size].data)
    if checksum.digest() != stored[size:].tobytes():
        return None
    return torch.from_numpy(stored[:size].view(np.float32).reshape(shape))
