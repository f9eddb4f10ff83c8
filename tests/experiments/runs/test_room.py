"""Running out of memory, and refusing bands for which there is no room."""

import resource
import shutil
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from experiments.runs.run_cases import record_in, resume, start, tiny_model
from torch import nn

from fl_dp.base import machine
from fl_dp.base.errors import InputError, RunError
from fl_dp.results.checkpoint import Checkpoint

ALLOCATIONS = [
    lambda: torch.empty(2**55, dtype=torch.uint8),
    lambda: np.empty(2**55, np.uint8),
    lambda: bytearray(2**55),
]
BANDED = "dp.trust=central clients.sampling=cyclic clients.count=54 clients.per_round=1 dp.bands=51"


class Greedy(nn.Module):
    def __init__(self, allocate, only_in_training):
        super().__init__()
        self.allocate, self.only_in_training = allocate, only_in_training
        self.steps = 0

    def forward(self, inputs):
        # A copy in the trial takes one step.
        self.steps += self.training
        if self.steps > 1 or not self.only_in_training:
            self.allocate()
        return inputs


@pytest.mark.parametrize("allocate", ALLOCATIONS)
@pytest.mark.parametrize("in_a_round", [False, True])
def test_lack_of_memory_is_named_in_one_line(allocate, in_a_round, tmp_path):
    with pytest.raises(RunError, match=r"^[^\n]*Out of memory \(.*more memory\.$") as failure:
        model = nn.Sequential(tiny_model(), Greedy(allocate, in_a_round))
        start(tmp_path, "train.epochs=2", model=model)
    if in_a_round:
        assert record_in(tmp_path)["error"] == str(failure.value)


def test_a_retry_after_the_callers_own_lack_of_memory_keeps_its_refusal(tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(InputError, match="outputs"):
            start(tmp_path, model=nn.Linear(4, 2))


def wide_model():
    """A vector of its noise has 8 MB."""
    return nn.Sequential(nn.Linear(4, 125_000), nn.Linear(125_000, 3, bias=False))


@contextmanager
def address_space(spare):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_bands_beyond_a_limit_on_memory_are_refused_and_leave_nothing(tmp_path):
    start(tmp_path / "imports", f"{BANDED} rounds=1")
    with address_space(300_000_000), pytest.raises(InputError, match=r"400\.0 MB of memory"):
        start(tmp_path / "run", f"{BANDED} rounds=99", model=wide_model())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(line)
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("1000\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(
        psutil, "swap_memory", lambda real=psutil.swap_memory: real()._replace(free=0)
    )
    with pytest.raises(InputError, match=r"dp\.bands=51 needs .* of memory"):
        start(tmp_path / "run", BANDED)


def test_the_disk_needs_room_for_two_checkpoints_of_the_rounds_that_will_run(tmp_path, monkeypatch):
    # The tiny model has 43 values.
    usage = shutil.disk_usage(tmp_path)._replace(free=2 * 5 * 43 * 8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(
        InputError, match=r"dp\.bands=51 needs .* of disk in .* 6 vectors of past noise"
    ):
        start(tmp_path / "refused", f"{BANDED} rounds=6")
    assert start(tmp_path / "silent", f"{BANDED} rounds=6 dp.noise_multiplier=0").metrics
    assert start(tmp_path / "fits", f"{BANDED} rounds=5").status == "finished"
    # Its own checkpoint makes way.
    assert resume(tmp_path / "fits", "rounds=6").status == "finished"


def test_saving_and_loading_copy_no_tensor(tmp_path):
    small = Checkpoint.load(start(tmp_path, "rounds=0").folder)
    noise = torch.ones(2**21, dtype=torch.float64)
    tracemalloc.start()
    try:
        replace(small, strategy={"noise": noise}).save(tmp_path)
        loaded = Checkpoint.load(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < noise.nbytes / 4 and torch.equal(loaded.strategy["noise"], noise)
