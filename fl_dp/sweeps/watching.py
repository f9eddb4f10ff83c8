"""One bar for all the jobs of a study, wherever they run."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fl_dp.sweeps.notes import read_notes
from fl_dp.sweeps.start import begun

_SECONDS_BETWEEN_LOOKS = 0.5


@contextmanager
def one_bar() -> Iterator[None]:
    """It counts the jobs' notes. Where there is no terminal, it is printed once, at the end."""
    columns = (
        "Runs",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    # Held now, because a job in this process sends its own output elsewhere.
    console = Console(file=sys.stdout)
    bar = Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    task, ended = bar.add_task("", total=None), threading.Event()

    def look() -> None:
        with suppress(OSError, ValueError):
            if begun and (notes := read_notes(begun[0].folder)):
                done = sum(note.status != "unfinished" for note in notes)
                bar.update(task, completed=done, total=len(begun[0].jobs) or None)
                bar.start()
                bar.refresh()

    def watch() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            look()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        look()
        if bar.live.is_started:
            with suppress(OSError):
                bar.stop()
