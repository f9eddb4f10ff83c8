"""A watcher that kills a process and its descendants once its own input closes or gets a line.

The input closes however the watcher's parent ends, so even SIGKILL leaves nothing behind.
"""

import select
import sys
import time
from contextlib import suppress

import psutil

_LOOK_SECONDS = 1
_DYING_SECONDS = 10


def watch(pid: int) -> None:
    # Remembered as they appear: a process whose parent has crashed can no longer be traced.
    family = _with_descendants({psutil.Process(pid)})
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        family = _with_descendants(family)
    kill_all(family)


def kill_all(processes: set[psutil.Process]) -> None:
    """Kill processes and their descendants, and wait. psutil never signals a reused id."""
    deadline = time.monotonic() + _DYING_SECONDS
    while (processes := _with_descendants(processes)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    """List those of the processes and their descendants that are alive."""
    family: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda process: process.pid):
        with suppress(psutil.Error):
            if process not in family and _lives(process):
                family |= {process, *filter(_lives, process.children(recursive=True))}
    return family


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    watch(int(sys.argv[1]))
