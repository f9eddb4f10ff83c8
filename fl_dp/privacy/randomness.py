"""Random draws: reproducible ones for simulation, and secret ones from a cipher."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from concurrent.futures import Executor
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Below this a uniform draw has too few bits left to resolve a tail.
_TAIL = 2.0**-16


def seeded_generator(
    seed: int, purpose: str, client: int = 0, round_number: int = 0
) -> np.random.Generator:
    """The generator of one (seed, purpose, client, round), keyed by a 256-bit hash of all four."""
    key = _key(seed, purpose, client, round_number)
    return np.random.Generator(np.random.SFC64(np.frombuffer(key, "<u4")))


def training_generator(seed: int, client: int, round_number: int) -> np.random.Generator:
    """For the order of a client's examples. It is built in a quarter of the time."""
    state: Any = _HashedState(_key(seed, "training", client, round_number))
    return np.random.Generator(np.random.SFC64(state))


def dropout_key(seed: int, client: int, round_number: int) -> int:
    """Of the masks of a client that trains in a stack."""
    return int.from_bytes(_key(seed, "masks", client, round_number)[:7])


def _key(seed: int, purpose: str, client: int, round_number: int) -> bytes:
    return hashlib.sha256(f"{seed}/{purpose}/{client}/{round_number}".encode()).digest()


class _HashedState(np.random.bit_generator.ISeedSequence):
    """A hash is well mixed already, so NumPy need not mix it again."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key, dtype, n_words).copy()


class Stream(ABC):
    """Float64 draws from the distributions that mechanisms need."""

    @abstractmethod
    def uniform(self, size: int) -> Floats:
        """In [0, 1), with 53 random bits."""

    def exponential(self, size: int) -> Floats:
        """Always finite, and never cut off.

        The distribution is memoryless, so a draw that lands in the tail starts again from there.
        """
        uniform = self.uniform(size)
        draws = -np.log(np.maximum(uniform, _TAIL))
        in_tail = np.flatnonzero(uniform < _TAIL)
        if in_tail.size:
            draws[in_tail] += self.exponential(in_tail.size)
        return draws

    def laplace(self, size: int) -> Floats:
        return np.copysign(self.exponential(size), self.uniform(size) - 0.5)

    def normal(self, size: int) -> Floats:
        pairs = (size + 1) // 2
        radius = np.sqrt(2 * self.exponential(pairs))
        angle = 2 * math.pi * self.uniform(pairs)
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:size]

    def poisson_sample(self, population: int, rate: float) -> NDArray[np.int64]:
        """Each of `range(population)` independently with chance `rate`, in order.

        Drawing the gaps between members keeps the cost in proportion to the sample.
        """
        if rate >= 1:
            return np.arange(population)
        members = np.array([-1.0])
        while members[-1] < population:
            draws = self.exponential(int(1.2 * rate * population) + 16)
            gaps = np.floor(draws / -math.log1p(-rate)) + 1
            members = np.concatenate([members, members[-1] + np.cumsum(gaps)])
        return members[1:][members[1:] < population].astype(np.int64)


class SeededStream(Stream):
    """Reproducible, so anyone who knows the seed can subtract its noise."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator

    def uniform(self, size: int) -> Floats:
        return self.generator.random(size)

    def normal(self, size: int) -> Floats:
        return self.generator.standard_normal(size)


class SecureStream(Stream):
    """AES-256 in counter mode, under a key from the operating system that is never stored."""

    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def uniform(self, size: int) -> Floats:
        bits = np.frombuffer(self._cipher.update(bytes(8 * size)), np.uint64)
        return (bits >> np.uint64(11)) * 2.0**-53


class NoDraws(Stream):
    """For a release without noise, which need not pay for a generator."""

    def uniform(self, size: int) -> Floats:
        raise NotImplementedError("This release was planned without noise.")


class NormalsAhead(Stream):
    """One draw of `size` normals, which `helper` makes while the caller does something else."""

    def __init__(self, stream: Stream, size: int, helper: Executor) -> None:
        self._unused = {size: helper.submit(stream.normal, size)}

    def uniform(self, size: int) -> Floats:
        raise NotImplementedError("Only normals were drawn ahead.")

    def normal(self, size: int) -> Floats:
        return self._unused.pop(size).result()
