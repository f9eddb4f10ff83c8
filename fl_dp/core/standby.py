"""Whatever fails, a reply has its noise.

A node, the mod and the service each make a whole reply from public values and noise alone, before
they touch any data. If anything fails after that, this standby is sent, so nothing has to be
computed in a process that the failure may have damaged or left without memory.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fl_dp.signals import dying_of_sigterm, raise_if_stopped, stoppable

_log = logging.getLogger(__name__)

Release = TypeVar("Release")


def release_or(standby: Release, release: Callable[[], Release]) -> Release:
    """`release()`, which holds every step that sees data, or `standby` if it raises anything."""
    with contained("Training failed, so this round's update is zero, with the usual noise."):
        return release()
    return standby


@contextmanager
def contained(consequence: str) -> Iterator[None]:
    """Log any failure and go on. Only a real signal gets through, since no data can cause that."""
    with dying_of_sigterm(), stoppable():
        try:
            yield
        except BaseException:
            raise_if_stopped()
            # Even the error's text is the user's code.
            with suppress(BaseException):
                _log.exception(consequence)
