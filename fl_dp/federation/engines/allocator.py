"""Has glibc keep freed memory for a while.

Otherwise it gives each step's memory back, and every page of it faults again in the next step.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The options of `mallopt`: the free memory that is kept, and the least block that is never kept.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# glibc raises the second as far as this by itself, and the first to twice as much.
_USUAL_BLOCK = 2**25
_LARGEST_BLOCK, _MOST_KEPT = 2**26, 2**28


@contextmanager
def keeping_memory() -> Iterator[None]:
    """It leaves alone an allocator that the user has tuned."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Before 2.35, glibc refuses more than the usual.
    mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK) or mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
    mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, _USUAL_BLOCK)
        mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BLOCK)
