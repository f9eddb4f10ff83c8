"""How the CPU time of one round under Flower's SecAgg+ grows with the cohort.

python benchmarks/secure_sum.py [COHORT ...]
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from federation.ray.memory_grid import MemoryGrid


def round_seconds(cohort: int) -> float:
    """From the first message to the end of the run, with every client in this process."""
    first_message = []
    grid = MemoryGrid(cohort, fault=lambda *_: first_message.append(time.process_time()))
    overrides = f"rounds=1 dp.trust=distributed clients.per_round={cohort}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        grid.run(overrides, Path(folder, "run"))
    return time.process_time() - first_message[0]


if __name__ == "__main__":
    print("clients a round   CPU seconds   ms / clients³")
    for cohort in map(int, sys.argv[1:] or (5, 10, 20, 40)):
        seconds = round_seconds(cohort)
        print(f"{cohort:15}   {seconds:11.1f}   {1000 * seconds / cohort**3:13.2f}", flush=True)
