"""The round that every contender runs, and how a contender reports its time."""

import json
import math
import resource
import statistics
import time
from collections.abc import Callable, Sequence

import networks
import torch
from torch import nn

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data
from fl_dp.data.examples import Examples
from fl_dp.training.devices import choose_device
from fl_dp.training.models import BUILT_IN, build_model, seeded_weights

EXAMPLES, BATCH = 50, 10
DEVICE = choose_device("auto")
LEARNING_RATE, CLIP, NOISE = 0.1, 1.0, 0.125
# A DP-SGD round has one client. By model: its steps, and the expected size of a batch.
SGD = {"cnn": (10, 500), "residual_mlp": (48, 250), "small_lstm": (3, 250), "resnet": (2, 250)}


def cohort(name: str) -> int:
    return 100 if name in BUILT_IN else 20


def clients(name: str) -> int:
    return 12 * cohort(name)


def training_set(name: str = "mlp") -> Examples:
    """Fashion-MNIST, in the shape that the model takes."""
    examples = load_data(DataConfig(name="fashion_mnist")).train[: clients(name) * EXAMPLES]
    inputs = examples.inputs
    if name in networks.ON_IMAGES:
        inputs = nn.functional.pad(inputs, (2, 2, 2, 2)).repeat(1, 3, 1, 1)
    elif name in networks.ON_TOKENS:
        pixels = inputs.flatten(1)[:, 100::15][:, : networks.LENGTH]
        levels = torch.linspace(pixels.min(), pixels.max(), networks.VOCABULARY - 1)
        inputs = torch.bucketize(pixels.contiguous(), levels)
    elif name in networks.ON_ROWS:
        inputs = inputs.flatten(1)[:, 100::3][:, : networks.COLUMNS].contiguous()
    elif name in networks.ON_SERIES:
        pixels = inputs.flatten(1)[:, 72:][:, : networks.LENGTH * networks.CHANNELS]
        inputs = pixels.contiguous().view(-1, networks.LENGTH, networks.CHANNELS)
    return Examples(inputs, examples.targets)


def sgd_examples(name: str) -> Examples:
    return training_set(name)[: math.prod(SGD[name])]


def on_device(examples: Examples) -> Examples:
    """The peers and the floor get their data there beforehand."""
    return Examples(examples.inputs.to(DEVICE), examples.targets.to(DEVICE))


def network(name: str) -> nn.Module:
    if name in BUILT_IN:
        return build_model({"name": name}, (1, 28, 28), 10, seed=0)
    with seeded_weights(0):
        return networks.ALL[name]()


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


def thread_counts() -> list[int]:
    """One thread and, on a CPU, doubles up to all of them."""
    if DEVICE.type != "cpu":
        return [1]
    return sorted({min(2**power, torch.get_num_threads()) for power in range(8)})


def report(figures: dict[str, float], workers_mb: float = 0) -> None:
    """The last line of output, which `compare.py` reads."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({**figures, "peak_mb": peak + workers_mb}))
