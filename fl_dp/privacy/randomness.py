"""Random draws: noise, Poisson samples, and the cohort of each round.

A `SecureStream` is secret, and the guarantee needs one. A `SeededStream` repeats, for experiments.
Both are NumPy generators. Their tails are drawn here, because NumPy's samplers end where their
bits run out, and a release from beyond the end of the noise would rule a neighbour out.
"""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from randomgen import AESCounter

Floats = NDArray[np.float64]

# Below this a uniform draw has too few bits left to resolve a tail.
_TAIL = 2.0**-16
# Beyond this NumPy's normals thin out, and near 12 they end.
_NORMAL_TAIL = 6.0


class Stream(ABC):
    """Float64 draws from the distributions that mechanisms need."""

    @abstractmethod
    def uniform(self, size: int) -> Floats:
        """Draw from [0, 1), with 53 random bits."""

    def exponential(self, size: int) -> Floats:
        """Draw exponentials of mean 1, which are always finite and never cut off.

        The distribution is memoryless, so a draw that lands in the tail starts again from there.
        """
        uniform = self.uniform(size)
        draws = -np.log(np.maximum(uniform, _TAIL))
        in_tail = np.flatnonzero(uniform < _TAIL)
        if in_tail.size:
            draws[in_tail] += self.exponential(in_tail.size)
        return draws

    def laplace(self, size: int) -> Floats:
        """Draw Laplace noise of scale 1."""
        return np.copysign(self.exponential(size), self.uniform(size) - 0.5)

    @abstractmethod
    def normal(self, size: int) -> Floats:
        """Draw standard normals."""

    def poisson_sample(self, population: int, rate: float) -> NDArray[np.int64]:
        """Include each of `range(population)` independently with chance `rate`, in rising order.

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


class SecureStream(Stream):
    """AES in counter mode, under a 128-bit key from the operating system that is never stored."""

    def __init__(self) -> None:
        self._generator = np.random.Generator(AESCounter(key=secrets.randbits(128)))

    def uniform(self, size: int) -> Floats:
        return self._generator.random(size)

    def normal(self, size: int) -> Floats:
        return self._filled(np.empty(size))

    def normal_on_threads(self, size: int, threads: int) -> Floats:
        """Draw as `normal` does, in parts that each have a thread and a key of their own."""
        draws = np.empty(size)
        own, *others = np.array_split(draws, threads)
        with ThreadPoolExecutor(threads) as pool:
            started = [pool.submit(SecureStream()._filled, part) for part in others]
            self._filled(own)
        for part in started:
            part.result()
        return draws

    def _filled(self, draws: Floats) -> Floats:
        self._generator.standard_normal(out=draws)
        if max(draws.max(initial=0), -draws.min(initial=0)) > _NORMAL_TAIL:
            far = np.flatnonzero(np.abs(draws) > _NORMAL_TAIL)
            draws[far] = np.copysign([self._normal_tail() for _ in far], draws[far])
        return draws

    def _normal_tail(self) -> float:
        """Draw a normal's magnitude, given that it lies in the tail (Marsaglia 1964)."""
        while True:
            first, second = self.exponential(2)
            if 2 * second > (excess := first / _NORMAL_TAIL) ** 2:
                return float(_NORMAL_TAIL + excess)


class SeededStream(Stream):
    """Reproducible, so anyone who knows the seed can subtract its noise."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator

    def uniform(self, size: int) -> Floats:
        return self.generator.random(size)

    def normal(self, size: int) -> Floats:
        return self.generator.standard_normal(size)


class NoDraws(Stream):
    """For a release without noise, which need not pay for a generator."""

    def uniform(self, size: int) -> Floats:
        raise NotImplementedError("This release was planned without noise.")

    normal = uniform


class NormalsAhead(Stream):
    """One draw of `size` normals, which `helper` makes while the caller does something else."""

    def __init__(self, stream: Stream, size: int, helper: Executor) -> None:
        self._unused = {size: helper.submit(stream.normal, size)}

    def uniform(self, size: int) -> Floats:
        raise NotImplementedError("Only normals were drawn ahead.")

    def normal(self, size: int) -> Floats:
        return self._unused.pop(size).result()


@dataclass(frozen=True)
class Sampler:
    """Chooses each round's clients.

    With `poisson`, each is included independently and in secret, which amplifies privacy.
    Otherwise one public permutation is walked `per_round` at a time, which bounds each one's turns.
    """

    population: int
    per_round: int
    poisson: bool
    seed: int

    @property
    def rate(self) -> float:
        return self.per_round / self.population

    @property
    def gap(self) -> int:
        """The least number of rounds from one of a client's turns to its next."""
        return 1 if self.poisson else max(1, self.population // self.per_round)

    def cohort(self, round_number: int, stream: Stream) -> list[int]:
        """Return a round's clients in rising order. Rounds count from 1."""
        if self.poisson:
            return stream.poisson_sample(self.population, self.rate).tolist()
        first = (round_number - 1) * self.per_round
        places = np.arange(first, first + self.per_round) % self.population
        return np.sort(self._order[places]).tolist()

    def turns(self, rounds: int) -> NDArray[np.int64]:
        """Count how often the cyclic walk asks each client."""
        laps, remainder = divmod(rounds * self.per_round, self.population)
        turns = np.full(self.population, laps)
        turns[self._order[:remainder]] += 1
        return turns

    def most_turns(self, rounds: int) -> int:
        return -(-rounds * self.per_round // self.population)

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        return seeded_generator(self.seed, "schedule").permutation(self.population)


def seeded_generator(
    seed: int, purpose: str, client: int = 0, round_number: int = 0
) -> np.random.Generator:
    """Make the generator of one (seed, purpose, client, round), from a 256-bit hash of them."""
    key = _key(seed, purpose, client, round_number)
    return np.random.Generator(np.random.SFC64(np.frombuffer(key, "<u4")))


def training_generator(seed: int, client: int, round_number: int) -> np.random.Generator:
    """Make the generator that shuffles a client's examples. It is four times as quick to make."""
    state: Any = _HashedState(_key(seed, "training", client, round_number))
    return np.random.Generator(np.random.SFC64(state))


def dropout_key(seed: int, client: int, round_number: int) -> int:
    """Return the key of the dropout masks of a client that trains in a stack."""
    return int.from_bytes(_key(seed, "masks", client, round_number)[:7])


def _key(seed: int, purpose: str, client: int, round_number: int) -> bytes:
    return hashlib.sha256(f"{seed}/{purpose}/{client}/{round_number}".encode()).digest()


class _HashedState(np.random.bit_generator.ISeedSequence):
    """A hash is well mixed already, so NumPy need not mix it again."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key, dtype, n_words).copy()
