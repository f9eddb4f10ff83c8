"""A worker process: it shows that it computes what its parent does, and then takes jobs."""

import io
import mmap
import os
import select
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch

from fl_dp.engines.parallel.mailbox import Mailbox
from fl_dp.errors import RunError, cause_of
from fl_dp.machine import strict_float32

# Set in a worker's environment.
IN_WORKER = "FL_DP_WORKER"
READY = -1
TICKET_BYTES = 8
# Linux has it. /dev/fd on macOS only duplicates a descriptor.
_OWN_FILES = Path("/proc/self/fd")


class Work(Protocol):
    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of the user's code, whose globals could change during a run."""

    @property
    def given(self) -> list[Any]:
        """The objects that the user still holds, and could change."""

    def __call__(self, asked: Any, job: Any) -> Any:
        """The same result in any process, whatever it did before."""

    def sample(self) -> str:
        """The digest of a small trial."""


@dataclass(frozen=True)
class Desk:
    """What all processes share. A job's result takes its place in its slot."""

    # A pipe with the number of each job that waits. Whoever reads one does that job.
    tickets: int
    # What all jobs of a round have in common.
    board: Mailbox
    slots: list[Mailbox]

    @classmethod
    def of(cls, descriptors: list[int]) -> "Desk":
        tickets, board, *slots = descriptors
        return cls(tickets, Mailbox(board), [Mailbox(slot) for slot in slots])

    def slot(self, number: int) -> Mailbox:
        return self.slots[number % len(self.slots)]

    def take(self) -> int | None:
        try:
            return int.from_bytes(os.read(self.tickets, TICKET_BYTES))
        except BlockingIOError:
            return None


def check_not_in_worker() -> None:
    if IN_WORKER in os.environ:
        raise RunError(
            "a module that a worker must import starts a run. Move that call to a function, or "
            'under `if __name__ == "__main__":`'
        )


def _serve(reports: Connection, work: Work, sample: str, desk: Desk) -> None:
    if work.sample() != sample:
        raise RunError(
            "a trial gave another result in a worker, which imports libraries afresh, and so "
            "lacks the settings that you have changed in them"
        )
    reports.send(READY)
    waiting = select.poll()
    waiting.register(desk.tickets, select.POLLIN)
    while waiting.poll():
        if (number := desk.take()) is not None:
            slot = desk.slot(number)
            slot.put(work(desk.board.get(), slot.get()))
            reports.send(number)


def _loaded(descriptor: int) -> Any:
    """All workers share the descriptor and its position, so each reads in a way of its own."""
    if (reopened := _OWN_FILES / str(descriptor)).exists():
        # Mapped, so that they share one copy of the data.
        return torch.load(reopened, mmap=True, weights_only=False)
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as memory:
        return torch.load(io.BytesIO(memory), weights_only=False)


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def main() -> None:
    lifeline, reporting, brief, *shared = map(int, sys.argv[1:])
    del sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    torch.set_num_threads(1)
    reports = Connection(reporting, readable=False)
    try:
        work, sample = _loaded(brief)
        with strict_float32(torch.device("cpu")):
            _serve(reports, work, sample, Desk.of(shared))
    except BaseException as error:
        reports.send(cause_of(error))
    finally:
        os._exit(1)
