"""Worker processes, which share a round's jobs with their parent.

A result is always what this process would have computed alone. So workers start only once a run
has proved long, join when they are ready, and can be dropped at any time.
"""

import io
import mmap
import os
import pickle
import select
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, BinaryIO, Protocol, cast

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_128

from fl_dp.base.errors import RunError, cause_of, warn
from fl_dp.base.machine import strict_float32
from fl_dp.federation.engines.allocator import keeping_memory
from fl_dp.privacy.copying.checksums import digest_of

_ALIGNMENT = 64

# Set in a worker's environment.
IN_WORKER = "FL_DP_WORKER"
READY = -1
TICKET_BYTES = 8
# Linux has it. /dev/fd on macOS only duplicates a descriptor.
_OWN_FILES = Path("/proc/self/fd")

# Lets the others go on past a slow job, and bounds the results that wait to be added.
_SLOTS_PER_PROCESS = 3
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_PROGRAM = """
from fl_dp.base.imports import quick_imports
with quick_imports(for_good=True):
    from fl_dp.federation.engines import fast, workers
workers.main()
"""

# So long shows the pace of a run. Workers take about ten times as long to start, and slow their
# parent meanwhile, so a run that will be over by then starts none.
_SECONDS_ALONE, _TIMES_AS_LONG = 0.3, 10


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fl-dp")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Mailbox:
    """Holds one value. The arrays that `get` gives are views, which last until the next `put`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = np.empty(0, np.uint8)

    def put(self, value: Any) -> None:
        head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(value)
        parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
        index = np.array([len(parts), *map(len, parts)], np.int64)
        places = _places(index)
        if places[-1].stop > os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, places[-1].stop + mmap.PAGESIZE)
        memory = self._mapped()
        memory[: index.nbytes] = index.view(np.uint8)
        for place, part in zip(places, parts, strict=True):
            memory[place] = np.frombuffer(part, np.uint8)

    def get(self) -> Any:
        memory = self._mapped()
        (count,) = memory[:8].view(np.int64)
        index = memory[: 8 * (count + 1)].view(np.int64)
        head, *buffers = (memory[place].data for place in _places(index))
        return pickle.loads(head, buffers=buffers)

    def _mapped(self) -> Any:
        if (size := os.fstat(self.descriptor).st_size) > len(self._memory):
            self._memory = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        return self._memory


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickle leaves an array's values where they are, and would copy a tensor's twice.
        if type(value) is torch.Tensor:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _places(index: Any) -> list[slice]:
    places, end = [], index.nbytes
    for length in index[1:].tolist():
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + length
        places.append(slice(start, end))
    return places


class UserCode:
    """Pickle `value`, and record the user's objects in it, beside those that are `given`."""

    def __init__(self, value: Any, file: BinaryIO, given: Iterable[Any]) -> None:
        met, own_modules = list(given), _own_modules()

        class Noting(cloudpickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                # A run trains a copy of the model, which the user's other code cannot reach.
                if not isinstance(part, torch.nn.Module) and _is_users(part, own_modules):
                    met.append(part)
                return super().reducer_override(part)

        with _by_value(own_modules):
            pickling = SimpleNamespace(__name__="cloudpickle", Pickler=Noting)
            torch.save(value, file, pickle_module=pickling)
        self._parts, self._own_modules = met, own_modules

    def digest(self) -> str:
        """Digest those objects, with the globals and closures that they read."""
        checksum = xxh3_128()
        sink = cast(BinaryIO, SimpleNamespace(write=checksum.update))
        with _by_value(self._own_modules):
            _Digesting(sink, protocol=5).dump(self._parts)
        return checksum.hexdigest()


class _Digesting(cloudpickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return str, (f"{part.shape} {part.dtype} {digest_of(part.to_dense())}",)
        return super().reducer_override(part)


def _is_users(part: Any, own_modules: set[str]) -> bool:
    home = (part if isinstance(part, type | FunctionType) else type(part)).__module__
    is_installed = home in sys.modules and home not in own_modules and home != "__main__"
    return not is_installed or isinstance(part, Dataset)


def _own_modules() -> set[str]:
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    names = set()
    for name, module in list(sys.modules.items()):
        facts = getattr(module, "__dict__", {})
        file = str(facts.get("__file__"))
        is_own = file.endswith(".py") and os.path.isabs(file) and not file.startswith(installed)
        is_wanted = name.partition(".")[0] not in ("fl_dp", "__main__", "__mp_main__")
        if is_own and is_wanted and facts.get("__name__") == name:
            names.add(name)
    return names


@contextmanager
def _by_value(names: set[str]) -> Iterator[None]:
    """Pickle these modules by value: imported afresh, they would lack what a script has set."""
    with ExitStack() as undo:
        for name in (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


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
class SharedBuffers:
    """What all processes share. A job's result takes its place in its slot."""

    # A pipe with the number of each job that waits. Whoever reads one does that job.
    tickets: int
    # What all jobs of a round have in common.
    common: Mailbox
    slots: list[Mailbox]

    @classmethod
    def of(cls, descriptors: list[int]) -> "SharedBuffers":
        tickets, common, *slots = descriptors
        return cls(tickets, Mailbox(common), [Mailbox(slot) for slot in slots])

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


def _serve(reports: Connection, work: Work, sample: str, buffers: SharedBuffers) -> None:
    if work.sample() != sample:
        raise RunError(
            "a trial gave another result in a worker, which imports libraries afresh, and so "
            "lacks the settings that you have changed in them"
        )
    reports.send(READY)
    waiting = select.poll()
    waiting.register(buffers.tickets, select.POLLIN)
    while waiting.poll():
        if (number := buffers.take()) is not None:
            slot = buffers.slot(number)
            slot.put(work(buffers.common.get(), slot.get()))
            reports.send(number)


def _loaded(descriptor: int) -> Any:
    """Load the work, without moving the file position that all workers share."""
    if (reopened := _OWN_FILES / str(descriptor)).exists():
        # Mapped, so that they share one copy of the data.
        return torch.load(reopened, mmap=True, weights_only=False)
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as memory:
        return torch.load(io.BytesIO(memory), weights_only=False)


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def main() -> None:
    lifeline, reporting, work_file, *shared = map(int, sys.argv[1:])
    del sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    torch.set_num_threads(1)
    reports = Connection(reporting, readable=False)
    try:
        work, sample = _loaded(work_file)
        with strict_float32(torch.device("cpu")), keeping_memory():
            _serve(reports, work, sample, SharedBuffers.of(shared))
    except BaseException as error:
        reports.send(cause_of(error))
    finally:
        os._exit(1)


class Workers:
    """The worker processes. They are new interpreters, since forks would share open files.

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
        self.buffers = SharedBuffers.of(shared)
        lifeline, _ = map(self._owned, os.pipe())
        with open(nameless_file(), "wb") as work_file:
            self.user_code = UserCode((work, sample), work_file, work.given)
            work_file.flush()
            for _ in range(size):
                self._start(lifeline, work_file.fileno(), shared)

    def issue(self, number: int, job: Any) -> None:
        self.buffers.slot(number).put(job)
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

    def _start(self, lifeline: int, work_file: int, shared: list[int]) -> None:
        reading, writing = os.pipe()
        self._reports.append(self._ending.enter_context(Connection(reading, writable=False)))
        descriptors = [lifeline, writing, work_file, *shared]
        environment = os.environ | dict.fromkeys((*_ONE_THREAD, IN_WORKER), "1")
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


class Pool:
    """Shares a round's jobs among this process and its workers."""

    def __init__(self, work: Work, size: Callable[[], int], rounds: int) -> None:
        """`size` gives the number of workers, and is asked once some jobs have been done."""
        self._work, self._size, self._rounds = work, size, rounds
        self._ending = ExitStack()
        self._workers: Workers | None = None
        self._may_start, self._seconds_alone = True, 0.0
        self._rounds_alone = 0.0
        self._trouble = self._code = ""
        # Now, since a trial at a moment that the clock chose could change a seeded run.
        self._sample = work.sample()
        self._repeats = work.sample() == self._sample

    def close(self) -> None:
        self._workers, self._may_start = None, False
        self._ending.close()

    def results(self, asked: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Yield the result of each job, in order. Each lasts only until the next is asked for."""
        done = 0
        if self._workers and not self._work.is_built_in and self._has_changed():
            self._stop_workers("your code has changed how it trains, which workers would not see")
        while done < len(jobs):
            if len(jobs) - done > 1 and (workers := self._ready_workers()):
                for result in self._shared(workers, asked, jobs[done:]):
                    done += 1
                    yield result
                continue
            started = time.perf_counter()
            result = self._work(asked, jobs[done])
            self._seconds_alone += time.perf_counter() - started
            self._rounds_alone += 1 / len(jobs)
            done += 1
            yield result
        # Taken now, so that a cache which training fills does not count as a change.
        self._code = self._code_digest()
        # Only now is it clear that the fault was not a client's, which would have been raised.
        if self._trouble:
            warn(f"engine=parallel goes on with one core, and the same result: {self._trouble}.")
            self._trouble = ""

    def _has_changed(self) -> bool:
        """Whether the user's code, or a library's settings, changed since workers started."""
        return self._code_digest() != self._code or self._work.sample() != self._sample

    def _code_digest(self) -> str:
        try:
            return (
                self._workers.user_code.digest()
                if self._workers and not self._work.is_built_in
                else ""
            )
        except Exception as error:
            self._stop_workers(f"your code can no longer be copied ({cause_of(error).rstrip('.')})")
            return ""

    def _ready_workers(self) -> Workers | None:
        try:
            if self._may_start and self._is_long():
                self._start_workers()
            if self._workers is not None:
                self._workers.finished()
        except Exception as error:
            self._stop_workers(f"its workers could not start ({cause_of(error).rstrip('.')})")
        return self._workers if self._workers and self._workers.any_ready else None

    def _is_long(self) -> bool:
        whole = self._seconds_alone * max(1, self._rounds / (self._rounds_alone or 1))
        return min(self._seconds_alone, whole / _TIMES_AS_LONG) >= _SECONDS_ALONE

    def _start_workers(self) -> None:
        self._may_start, size = False, self._size()
        if size and self._repeats:
            self._workers = Workers(self._work, self._sample, size, self._ending)
        elif size:
            self._stop_workers(
                "training the same client twice gave two results, so the model, the task or the "
                "data keeps a counter or a generator in a global variable"
            )

    def _shared(self, workers: Workers, asked: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """Do jobs together with the workers. At any fault it stops, and leaves the rest undone."""
        buffers, issued, finished, own = workers.buffers, 0, set[int](), dict[int, Any]()
        try:
            buffers.common.put(asked)
            for number in range(len(jobs)):
                while issued < min(len(jobs), number + len(buffers.slots)):
                    workers.issue(issued, jobs[issued])
                    issued += 1
                finished |= workers.finished()
                while number not in own and number not in finished:
                    if (taken := buffers.take()) is not None:
                        own[taken] = self._work(asked, jobs[taken])
                    finished |= workers.finished(waiting=taken is None)
                yield own.pop(number) if number in own else buffers.slot(number).get()
        except GeneratorExit:
            # Jobs of this round would otherwise be taken for the next one's.
            self.close()
            raise
        except Exception as error:
            self._stop_workers(cause_of(error).rstrip("."))

    def _stop_workers(self, reason: str) -> None:
        self.close()
        self._trouble = reason
