"""Importing large libraries without the garbage collector, which would add a fifth to the time.

They make hundreds of thousands of objects that last, and it would search them again and again.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports(*, for_good: bool = False) -> Iterator[None]:
    """Pause the collector for the imports inside.

    `for_good` also keeps all that exists by then out of later collections, the one at exit too. It
    is for fl-dp's own processes, before any of a user's code runs: a cycle of theirs must be freed.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if for_good and len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
