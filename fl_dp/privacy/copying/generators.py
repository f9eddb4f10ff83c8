"""The random generators that a model or a Dataset draws from: its own, and the global ones."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

KINDS = torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
# These are seeded for each client, so a copy goes on using them.
_NUMPYS = np.random.mtrand._rand
GLOBAL = torch.default_generator, _NUMPYS, _NUMPYS._bit_generator, vars(random)["_inst"]
# The place of the Mersenne twister's words in the state of torch's CPU generator.
_TWISTER_START, TWISTER_WORDS = 3, 624

Key = Sequence[int]


def drawn_keys(count: int) -> list[Key]:
    """Draw keys from torch's generator, so they repeat, or are secret, just as dropout is."""
    keys: list[Key] = torch.randint(2**62, (count, 4), device="cpu").tolist()
    return keys


def next_key() -> Key:
    """Return the key that `drawn_keys` would give next, without advancing torch's generator."""
    state = torch.get_rng_state()
    (key,) = drawn_keys(1)
    torch.set_rng_state(state)
    return key


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.state)


def streams_of(generators: Sequence[Any]) -> list[int]:
    """Number the generators. Equal ones share a number, as they may keep two draws in step."""
    numbers: dict[bytes, int] = {}
    if len(generators) == 1:
        return [0]
    return [numbers.setdefault(state_of(each), len(numbers)) for each in generators]


def reseed(generator: Any, key: Key) -> None:
    """Give a generator of any of the `KINDS` a state that follows from `key` alone."""
    seeds = np.random.SeedSequence(key)
    if isinstance(generator, np.random.BitGenerator):
        # In place, and with the seeds that `spawn` starts from.
        cast(Any, generator).__setstate__((type(generator)(seeds).state, seeds))
    elif isinstance(generator, np.random.RandomState):
        bits = type(generator._bit_generator)(seeds)
        generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seeds.generate_state(8).tobytes())
    else:
        generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        if generator.device.type == "cpu":
            words = np.random.SFC64(seeds).random_raw(TWISTER_WORDS) >> np.uint64(32)
            fill_twister(generator, words)


def fill_twister(generator: torch.Generator, words: NDArray[np.uint64]) -> None:
    """Set the whole state of a CPU generator. A seed sets only 32 bits, few enough to try all."""
    state = generator.get_state()
    state.numpy().view(np.uint64)[_TWISTER_START:][:TWISTER_WORDS] = words
    generator.set_state(state)


@dataclass
class Generators:
    """A snapshot of the global generators of Python, NumPy and torch."""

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
    """Seed all global generators inside, and restore them afterwards."""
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
    """Do as `seeded` for torch's CPU generator alone, at a fifth of the cost."""
    outside = torch.get_rng_state()
    try:
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        torch.set_rng_state(outside)


@contextmanager
def drawing_nothing() -> Iterator[None]:
    """Raise if NumPy or Python draws inside. Under vmap one draw would serve a whole stack."""

    def states() -> tuple[Any, ...]:
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))

    before = states()
    yield
    if states() != before:
        raise RuntimeError("The model takes randomness from NumPy or Python. Use engine=inprocess.")
