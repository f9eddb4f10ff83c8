"""Eight single-threaded jobs, one after another and under joblib.

python benchmarks/sweeps.py [OVERRIDES]

Exits 1 if the weights differ, or if joblib is less than 1.5 times sooner. Needs two idle cores.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

JOBS = 8
LEAST_SPEED_UP = 1.5


def seconds(folder: Path, overrides: list[str]) -> float:
    sweep = ["-m", *overrides, f"seed=range({JOBS})", f"hydra.sweep.dir='{folder}'"]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "fl_dp", *sweep],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start


def same_weights(first: Path, second: Path) -> bool:
    ours, theirs = (torch.load(run / "model.pt", weights_only=True) for run in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def main() -> int:
    overrides = sys.argv[1:] or ["rounds=15"]
    with tempfile.TemporaryDirectory() as scratch:
        serial, parallel = Path(scratch, "serial"), Path(scratch, "parallel")
        alone = seconds(serial, overrides)
        paired = seconds(parallel, [*overrides, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"])
        same = all(same_weights(serial / str(job), parallel / str(job)) for job in range(JOBS))
    print("| Serial, s | joblib with 2 workers, s | Speed-up | Same weights |\n|---|---|---|---|")
    print(f"| {alone:.1f} | {paired:.1f} | {alone / paired:.2f}× | {'yes' if same else 'no'} |")
    return int(not same or alone / paired < LEAST_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
