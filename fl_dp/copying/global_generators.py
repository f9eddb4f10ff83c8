"""The global generators that models and Datasets draw from: torch's, NumPy's and Python's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass
class Generators:
    """Their states at one moment."""

    device: torch.device
    _states: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        self._capture()

    def install(self) -> None:
        pythons, numpys, cpus, gpus = self._states
        random.setstate(pythons)
        np.random.set_state(numpys)
        torch.set_rng_state(cpus)
        if gpus is not None:
            torch.cuda.set_rng_state(gpus, self.device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Draw from these inside, and leave no trace on those outside."""
        outside = Generators(self.device)
        self.install()
        try:
            yield
        finally:
            self._capture()
            outside.install()

    def _capture(self) -> None:
        gpus = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        self._states = (random.getstate(), np.random.get_state(), torch.get_rng_state(), gpus)


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # With the same seed, NumPy's twister would give the same bits as torch's.
    np.random.seed(seed ^ 0x9E3779B9)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    outside = Generators(device)
    try:
        seed_globals(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield
    finally:
        outside.install()


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """A fifth of the cost of `seeded`, for code that draws from torch's CPU generator alone."""
    outside = torch.get_rng_state()
    try:
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        torch.set_rng_state(outside)


@contextmanager
def drawing_nothing() -> Iterator[None]:
    """vmap sees only torch's draws. One of NumPy's or Python's would serve a whole stack."""

    def states() -> tuple[Any, ...]:
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))

    before = states()
    yield
    if states() != before:
        raise RuntimeError("The model takes randomness from NumPy or Python. Use engine=inprocess.")
