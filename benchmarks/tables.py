"""CPU time and peak memory to load N and 10·N rows. Exits 1 if either grows over twelvefold.

python benchmarks/tables.py [N]
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

from fl_dp.config.schema import DataConfig
from fl_dp.data.loading import load_data

FORMATS = ("csv", "parquet")
WORST_RATIO = 12


def write_tables(stem: Path, rows: int) -> None:
    """The breast cancer table, resampled and jittered, with a category and a client column."""
    cancer = load_breast_cancer(as_frame=True)
    generator = np.random.default_rng(0)
    chosen = generator.integers(len(cancer.target), size=rows)
    table = (cancer.data.iloc[chosen] * generator.uniform(0.9, 1.1, (rows, 30))).round(5)
    table["ward"] = generator.choice(["north", "south", "east"], rows)
    table["patient"] = generator.integers(rows // 4, size=rows)
    table["diagnosis"] = cancer.target_names[cancer.target.to_numpy()[chosen]]
    table.to_csv(f"{stem}.csv", index=False)
    table.to_parquet(f"{stem}.parquet", index=False)


def load(path: str) -> None:
    load_data(DataConfig(name="file", path=path, label="diagnosis", client="patient"))


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def cost(path: str, warm_up: str) -> tuple[float, float]:
    """Seconds and megabytes, beyond those that the imports and a tiny table need."""
    load(warm_up)
    memory, start = peak_megabytes(), time.process_time()
    load(path)
    return time.process_time() - start, peak_megabytes() - memory


def main(rows: int) -> int:
    worst = 0.0
    # A process for each task, as peak memory never falls.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for size in (100, rows, 10 * rows):
            pool.submit(write_tables, Path(folder, str(size)), size).result()
        for suffix in FORMATS:
            small, large = (
                pool.submit(cost, f"{folder}/{size}.{suffix}", f"{folder}/100.{suffix}").result()
                for size in (rows, 10 * rows)
            )
            for what, unit, few, many in zip(
                ("time", "memory"), ("s", "MB"), small, large, strict=True
            ):
                worst = max(worst, many / few)
                print(
                    f"{suffix:8}{what:7}{few:8.2f} {unit:2} for {rows:,} rows, "
                    f"{many:8.2f} {unit:2} for {10 * rows:,}: {many / few:.1f}×"
                )
    return int(worst > WORST_RATIO)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 50_000))
