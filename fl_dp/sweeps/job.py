"""One job of a sweep, in whichever process the launcher runs it."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig

from fl_dp.errors import InputError, cause_of, warn
from fl_dp.results.folder import write_stub
from fl_dp.results.objective import DIRECTIONS, value_of
from fl_dp.results.scores import headline_text
from fl_dp.signals import stoppable, uninterrupted
from fl_dp.sweeps.notes import Note, write_note
from fl_dp.terminal import escaping_output

if TYPE_CHECKING:
    from fl_dp.results.outcome import Result


@escaping_output()
@stoppable()
@uninterrupted()
def run_job(train: Callable[[], "Result"], objective: Any, *, quiet: bool = False) -> float:
    """Run the current job of a sweep, and return its objective. Only an interruption is raised."""
    direction = _direction(HydraConfig.get().sweeper)
    with _silenced() if quiet else nullcontext():
        if direction and DIRECTIONS.get(str(objective)) == -direction:
            warn(f"hydra.sweeper.direction looks for the worst {objective}. Turn it round.")
        result = _noted(train)
        if direction and result is not None and result.evaluated_on == "test":
            warn("The sweeper chooses by the test set, which flatters it. Set data.validation.")
    scores = {} if result is None else result.scores
    return value_of(scores, None if objective is None else str(objective), direction or 1)


def _direction(sweeper: Any) -> int | None:
    """1 if the sweeper looks for the greatest value, or None if it chooses nothing."""
    if "direction" not in sweeper:
        return None
    return 1 if "maximize" in str(sweeper.direction) else -1


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def _noted(train: Callable[[], "Result"]) -> "Result | None":
    job, result = HydraConfig.get(), None
    sweep, number = Path(job.runtime.cwd, str(job.sweep.dir)), job.job.num
    note = Note(list(job.overrides.task), job.runtime.output_dir, os.getpid())
    write_note(sweep, number, note)
    print(f"Job {number}: {' '.join(note.overrides)}", flush=True)
    sharing = _beside_others(job.launcher.n_jobs) if "n_jobs" in job.launcher else nullcontext()
    try:
        with stoppable(), sharing:
            result = train()
        note = replace(note, status=result.status, folder=str(result.folder))
        print(f"Job {number}: {_brief(result)}", flush=True)
    except KeyboardInterrupt:
        note = replace(note, status="interrupted")
        raise
    # A user's model may call sys.exit.
    except (Exception, SystemExit) as error:
        note = replace(note, status="failed", error=cause_of(error))
        print(f"Job {number} failed: {note.error}", flush=True)
        with suppress(InputError, OSError):
            write_stub(Path(note.folder), note.overrides, cause_of(error))
    finally:
        write_note(sweep, number, note)
    return result


def _brief(result: "Result") -> str:
    from fl_dp.results.progress import epsilons_text

    epsilons = (result.privacy[adversary]["epsilon"] for adversary in ("server", "public"))
    return f"{result.status}, {headline_text(result.scores)}, {epsilons_text(*epsilons)}"


@contextmanager
def _beside_others(jobs: int) -> Iterator[None]:
    """For one of joblib's workers: its share of the cores, and no bar over those of the others."""
    import torch
    from joblib import cpu_count

    # joblib shares them out too, but not once OMP_NUM_THREADS is set.
    share = max(1, cpu_count() // (jobs if jobs > 0 else max(1, cpu_count() + 1 + jobs)))
    torch.set_num_threads(min(torch.get_num_threads(), share))
    with redirect_stdout(io.StringIO()):
        yield
