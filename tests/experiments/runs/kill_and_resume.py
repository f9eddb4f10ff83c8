"""Kills real runs and resumes them. They fork from this process, which imports torch once."""

import json
import multiprocessing
import random
import signal
import sys
import time
from pathlib import Path

from experiments.runs.run_cases import STATEFUL, assert_same_run, resume, start

from fl_dp.results import checkpoint
from fl_dp.results.checkpoint import Checkpoint

ROUNDS = 8
SETTINGS = [
    "budget.max_releases=1 budget.period_rounds=4",
    "dp.trust=central clients.sampling=cyclic dp.bands=3",
    "dp.trust=central dp.adaptive.enabled=true",
    "dp=dp_sgd train.batch_size=9",
]


def kill(folder, overrides, after_round, delay):
    """SIGKILL `delay` seconds after a round, and never after the run has ended."""
    forking = multiprocessing.get_context("fork")
    reached = forking.Semaphore(0)

    def on_round(row):
        if row["round"] == after_round:
            reached.release()
        if row["round"] == ROUNDS:
            time.sleep(600)

    child = forking.Process(target=start, args=(folder, overrides), kwargs={"on_round": on_round})
    child.start()
    try:
        assert reached.acquire(timeout=300)
        time.sleep(delay)
    finally:
        child.kill()
        child.join()
    assert child.exitcode == -signal.SIGKILL


def main(base):
    # So that kills also fall among the journal's writes.
    checkpoint._BATCH = 1
    moments, rounds_at_kill = random.Random(0), []
    for index, setting in enumerate(SETTINGS):
        overrides = f"{STATEFUL} rounds={ROUNDS} device=cpu {setting}"
        times = []
        whole = start(
            base / f"{index}", overrides, on_round=lambda _, t=times: t.append(time.monotonic())
        )
        round_seconds = (times[-1] - times[0]) / (ROUNDS - 1)
        for trial in range(5):
            folder = base / f"{index}-{trial}"
            delay = moments.uniform(0, 2 * round_seconds)
            kill(folder, overrides, moments.randint(1, ROUNDS - 2), delay)
            rounds_at_kill.append(len(Checkpoint.load(folder).rows))
            assert_same_run(resume(folder), whole)
            assert not list(folder.glob(".*.tmp"))
    print(json.dumps(rounds_at_kill))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
