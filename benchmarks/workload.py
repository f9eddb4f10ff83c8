"""The round that every contender runs, and how a contender reports its time."""

import json
import resource
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import nn

from fl_dp.config.schema import DataConfig
from fl_dp.data.examples import Examples
from fl_dp.data.loading import load_data
from fl_dp.learning.models import build_model

CLIENTS, COHORT, EXAMPLES, BATCH = 1200, 100, 50, 10
LEARNING_RATE, CLIP, NOISE = 0.1, 1.0, 0.125
# A DP-SGD round: one client, ten steps.
SGD_EXAMPLES, SGD_BATCH = 5000, 500


def training_set() -> Examples:
    return load_data(DataConfig(name="fashion_mnist")).train


def network(name: str) -> nn.Module:
    return build_model({"name": name}, (1, 28, 28), 10, seed=0)


def timed(work: Callable[[], object], rounds: int) -> list[float]:
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return seconds


def median_round(seconds: Sequence[float]) -> float:
    """The first round warms up, and is left out."""
    return statistics.median(seconds[1:])


def at_best_threads(measure: Callable[[], Sequence[float]]) -> dict[str, float]:
    """Try one thread, and double up to all of them."""
    most, results = torch.get_num_threads(), []
    for threads in sorted({min(2**power, most) for power in range(8)}):
        torch.set_num_threads(threads)
        results.append((median_round(measure()), threads))
    seconds, threads = min(results)
    return {"seconds": seconds, "threads": threads}


def report(figures: dict[str, float]) -> None:
    """The last line of output, which `compare.py` reads."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({**figures, "peak_mb": peak}))
