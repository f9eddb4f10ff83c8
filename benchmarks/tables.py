"""The cost of loading tables.

python benchmarks/tables.py [N]
    CPU time for N rows and 30 columns (a million by default), beside that of pandas.read_csv.
    Exits 1 above 3 times.
python benchmarks/tables.py growth [N]
    CPU time and peak memory for N and 10·N rows. Exits 1 if either grows over twelvefold.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from sklearn.datasets import load_breast_cancer

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data

FORMATS = ("csv", "parquet")
WORST_RATIO = 12
WORST_BESIDE_PANDAS = 3
CONTENTS = ("measurements", "whole numbers", "a third text", "5% missing")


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


def write_contents(path: str, rows: int, contents: str) -> None:
    """29 features and a label."""
    generator = np.random.default_rng(0)
    wards = pa.array(["north", "south", "east", "west"])
    columns = {}
    for place in range(29):
        values = generator.normal(100, 30, rows).round(4)
        if contents == "whole numbers":
            values = values.astype(int)
        gaps = generator.random(rows) < 0.05 * (contents == "5% missing")
        is_text = contents == "a third text" and place % 3 == 0
        cells = wards.take(generator.integers(4, size=rows)) if is_text else values
        columns[f"x{place}"] = cells if is_text else pa.array(cells, mask=gaps)
    table = pa.table(columns | {"y": generator.integers(2, size=rows)})
    pa.csv.write_csv(table, path, pa.csv.WriteOptions(quoting_style="none"))


def seconds_beside_pandas(path: str) -> tuple[float, float]:
    """The least of three turns each: ours, to the tensors, and pandas's, to a DataFrame."""
    config = DataConfig(name="file", path=path, label="y", missing="impute")
    turns = []
    for read in (lambda: load_data(config), lambda: pd.read_csv(path)) * 3:
        start = time.process_time()
        read()
        turns.append(time.process_time() - start)
    return min(turns[::2]), min(turns[1::2])


def beside_pandas(rows: int) -> int:
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for contents in CONTENTS:
            write_contents(f"{folder}/table.csv", rows, contents)
            ours, theirs = seconds_beside_pandas(f"{folder}/table.csv")
            worst = max(worst, ours / theirs)
            print(
                f"{contents:14}{ours:6.2f} s, pandas.read_csv {theirs:5.2f} s: {ours / theirs:.1f}×"
            )
    return int(worst > WORST_BESIDE_PANDAS)


def growth(rows: int) -> int:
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
    sizes = [int(word) for word in sys.argv[1:] if word != "growth"]
    if "growth" in sys.argv:
        sys.exit(growth(sizes[0] if sizes else 50_000))
    sys.exit(beside_pandas(sizes[0] if sizes else 1_000_000))
