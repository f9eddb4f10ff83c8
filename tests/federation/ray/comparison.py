"""What the tests of the Flower engine share."""

import time
from contextlib import suppress

import psutil
import pytest
import torch

SMALL = "model=linear clients.count=8 clients.per_round=4 train.batch_size=500 train.lr=0.1"
SMALL += " dp.noise_multiplier=0.125 dp.secure_rng=false"


def largest_difference(one, other):
    assert one.keys() == other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def saved_weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)


def assert_same_run(result, expected, tolerance=1e-5):
    assert largest_difference(result.state_dict, expected.state_dict) <= tolerance
    assert (result.status, result.privacy) == (expected.status, expected.privacy)
    for column in ("replies", "epsilon_server", "epsilon_public", "clipped_fraction"):
        assert [row[column] for row in result.metrics] == pytest.approx(
            [row[column] for row in expected.metrics]
        )


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return outcome


def living(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def names(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.add(process.name())
    return found
