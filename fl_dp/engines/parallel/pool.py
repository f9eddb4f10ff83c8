"""Shares a round's jobs among this process and its workers.

A result is always what this process would have computed alone. So workers start only once a run
has proved long, join when they are ready, and can be dropped at any time.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from fl_dp.engines.parallel.crew import Crew
from fl_dp.engines.parallel.worker import Work
from fl_dp.errors import cause_of, warn

# Workers take a second or two to start, so a run that is over sooner has no use for them.
_SECONDS_ALONE = 0.3


class Pool:
    def __init__(self, work: Work, size: Callable[[], int]) -> None:
        """`size` gives the number of workers, and is asked once some jobs have been done."""
        self._work, self._size = work, size
        self._ending = ExitStack()
        self._crew: Crew | None = None
        self._may_hire, self._seconds_alone = True, 0.0
        self._trouble = self._code = ""
        # Now, since a trial at a moment that the clock chose could change a seeded run.
        self._sample = work.sample()
        self._repeats = work.sample() == self._sample

    def close(self) -> None:
        self._crew, self._may_hire = None, False
        self._ending.close()

    def results(self, asked: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """In the order of `jobs`. Each lasts only until the next is asked for."""
        done = 0
        if self._crew and not self._work.is_built_in and self._has_changed():
            self._dismiss("your code has changed how it trains, which workers would not see")
        while done < len(jobs):
            if len(jobs) - done > 1 and (crew := self._ready_crew()):
                for result in self._shared(crew, asked, jobs[done:]):
                    done += 1
                    yield result
                continue
            started = time.perf_counter()
            result = self._work(asked, jobs[done])
            self._seconds_alone += time.perf_counter() - started
            done += 1
            yield result
        # Taken now, so that a cache which training fills does not count as a change.
        self._code = self._code_digest()
        # Only now is it clear that the fault was not a client's, which would have been raised.
        if self._trouble:
            warn(f"engine=parallel goes on with one core, and the same result: {self._trouble}.")
            self._trouble = ""

    def _has_changed(self) -> bool:
        """The trial adds what no digest shows, such as a library's settings."""
        return self._code_digest() != self._code or self._work.sample() != self._sample

    def _code_digest(self) -> str:
        try:
            return self._crew.own_code.digest() if self._crew and not self._work.is_built_in else ""
        except Exception as error:
            self._dismiss(f"your code can no longer be copied ({cause_of(error).rstrip('.')})")
            return ""

    def _ready_crew(self) -> Crew | None:
        try:
            if self._may_hire and self._seconds_alone >= _SECONDS_ALONE:
                self._hire()
            if self._crew is not None:
                self._crew.finished()
        except Exception as error:
            self._dismiss(f"its workers could not start ({cause_of(error).rstrip('.')})")
        return self._crew if self._crew and self._crew.any_ready else None

    def _hire(self) -> None:
        self._may_hire, size = False, self._size()
        if size and self._repeats:
            self._crew = Crew(self._work, self._sample, size, self._ending)
        elif size:
            self._dismiss(
                "training the same client twice gave two results, so the model, the task or the "
                "data keeps a counter or a generator in a global variable"
            )

    def _shared(self, crew: Crew, asked: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """At any fault it stops early, and leaves the rest to be done in order."""
        desk, issued, finished, own = crew.desk, 0, set[int](), dict[int, Any]()
        try:
            desk.board.put(asked)
            for number in range(len(jobs)):
                while issued < min(len(jobs), number + len(desk.slots)):
                    crew.issue(issued, jobs[issued])
                    issued += 1
                finished |= crew.finished()
                while number not in own and number not in finished:
                    if (taken := desk.take()) is not None:
                        own[taken] = self._work(asked, jobs[taken])
                    finished |= crew.finished(waiting=taken is None)
                yield own.pop(number) if number in own else desk.slot(number).get()
        except GeneratorExit:
            # Jobs of this round would otherwise be taken for the next one's.
            self.close()
            raise
        except Exception as error:
            self._dismiss(cause_of(error).rstrip("."))

    def _dismiss(self, reason: str) -> None:
        self.close()
        self._trouble = reason
