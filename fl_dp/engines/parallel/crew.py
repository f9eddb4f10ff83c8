"""Worker processes, from their start to their end."""

import os
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import Any

from fl_dp.engines.parallel.mailbox import nameless_file
from fl_dp.engines.parallel.own_code import OwnCode
from fl_dp.engines.parallel.worker import IN_WORKER, READY, TICKET_BYTES, Desk, Work
from fl_dp.errors import RunError

# Lets the others go on past a slow job, and bounds the results that wait to be added.
_SLOTS_PER_PROCESS = 3
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
# Otherwise glibc gives each step's memory back, and every page of it faults again in the next.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_PROGRAM = "from fl_dp.engines.parallel.worker import main; main()"


class Crew:
    """They are new interpreters, since forks would share open files and their positions.

    None imports the caller's script or modules, whose classes and lambdas go to them by value.
    """

    def __init__(self, work: Work, sample: str, size: int, ending: ExitStack) -> None:
        """`ending` kills them, and frees all that they share."""
        self._ending = ending
        self._reports: list[Connection] = []
        self.any_ready = False
        tickets, self._issuing = map(self._owned, os.pipe())
        os.set_blocking(tickets, False)
        boxes = 1 + _SLOTS_PER_PROCESS * (size + 1)
        shared = [tickets, *(self._owned(nameless_file()) for _ in range(boxes))]
        self.desk = Desk.of(shared)
        lifeline, _ = map(self._owned, os.pipe())
        with open(nameless_file(), "wb") as brief:
            self.own_code = OwnCode((work, sample), brief, work.given)
            brief.flush()
            for _ in range(size):
                self._start(lifeline, brief.fileno(), shared)

    def issue(self, number: int, job: Any) -> None:
        self.desk.slot(number).put(job)
        os.write(self._issuing, number.to_bytes(TICKET_BYTES))

    def finished(self, *, waiting: bool = False) -> set[int]:
        """The jobs that were done since the last call. It raises if a worker has failed."""
        numbers = set()
        for reports in wait(self._reports, None if waiting else 0):
            assert isinstance(reports, Connection)
            try:
                report = reports.recv()
            except EOFError:
                raise RunError("a worker died, perhaps for lack of memory") from None
            if isinstance(report, str):
                raise RunError(report)
            self.any_ready = True
            numbers.add(report)
        return numbers - {READY}

    def _start(self, lifeline: int, brief: int, shared: list[int]) -> None:
        reading, writing = os.pipe()
        self._reports.append(self._ending.enter_context(Connection(reading, writable=False)))
        descriptors = [lifeline, writing, brief, *shared]
        environment = _KEEPING_MEMORY | os.environ | dict.fromkeys((*_ONE_THREAD, IN_WORKER), "1")
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            worker = subprocess.Popen(
                # Any warning shows in the parent too, which runs the same code.
                [sys.executable, "-uP", "-Wignore", "-c", _PROGRAM, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=descriptors,
                # Ctrl-C is for the parent, which has a result to write.
                start_new_session=True,
            )
        finally:
            os.close(writing)
        self._ending.callback(worker.wait)
        self._ending.callback(worker.kill)

    def _owned(self, descriptor: int) -> int:
        self._ending.callback(os.close, descriptor)
        return descriptor
