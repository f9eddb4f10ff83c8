"""Random draws: noise and Poisson samples.

A `SecureStream` is secret, and the guarantee needs one. A `SeededStream` repeats, for experiments.
Tails are drawn here, because NumPy's samplers end where their bits run out, and a release from
beyond the end of the noise would rule a neighbour out.
"""

import hashlib
import math
import os
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Below this a uniform draw has too few bits left to resolve a tail.
_TAIL = 2.0**-16
# Choosing a layer takes 11 bits of a word, which leaves a normal its sign and 52 bits.
_LAYERS = 2**11
_BLOCK = 2**16
# What the cipher encrypts, so that it gives its keystream.
_ZEROS = memoryview(bytes(8 * _BLOCK))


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
    """AES in counter mode, under a key from the operating system that is never stored.

    Each call has a key of its own, so no copy, fork or thread of a stream can repeat a draw.
    """

    def uniform(self, size: int) -> Floats:
        draws = np.empty(size)
        for part, words in _with_secret_words(draws):
            np.multiply(words.view(np.uint64) >> 11, 2.0**-53, out=part)
        return draws

    def normal(self, size: int) -> Floats:
        return self._filled(np.empty(size))

    def normal_on_threads(self, size: int, threads: int) -> Floats:
        """Draw as `normal` does, in parts that each have a thread."""
        draws = np.empty(size)
        own, *others = np.array_split(draws, threads)
        with ThreadPoolExecutor(threads) as pool:
            started = [pool.submit(self._filled, part) for part in others]
            self._filled(own)
        for part in started:
            part.result()
        return draws

    def _filled(self, draws: Floats) -> Floats:
        """Fill with normals by McFarland's (2016) ziggurat, at a third of NumPy's cost.

        Its layers lie wholly under the curve, so a draw is uniform across the layer that it picks.
        They have equal areas, and the few that do not fit stand for all that they leave uncovered.
        """
        ziggurat = _ziggurat(_LAYERS)
        for part, words in _with_secret_words(draws):
            ziggurat.scales.take(words & (_LAYERS - 1), out=part, mode="clip")
            part *= words
        outside = np.flatnonzero(np.isnan(draws))
        while len(outside):
            found = self._uncovered(ziggurat, 2 * len(outside) + 32)[: len(outside)]
            draws[outside[: len(found)]], outside = found, outside[len(found) :]
        return draws

    def _uncovered(self, ziggurat: "_Ziggurat", tries: int) -> Floats:
        """Draw points in boxes around what the layers leave, and keep those under the curve."""
        choices, across, up, signs = self.uniform(4 * tries).reshape(4, tries)
        boxes = ziggurat.shares.searchsorted(choices, side="right")
        left, width, bottom, height = ziggurat.boxes[boxes].T
        points = left + width * across
        kept = bottom + height * up < np.exp(-0.5 * points**2)
        if len(tail := np.flatnonzero(boxes == 0)):
            # Under an exponential, which has no end (Marsaglia 1964).
            first, second = self.exponential(2 * len(tail)).reshape(2, -1)
            excess = first * width[tail]
            points[tail], kept[tail] = left[tail] + excess, 2 * second > excess**2
        return np.asarray(np.copysign(points, signs - 0.5)[kept])


def _with_secret_words(draws: Floats) -> Iterator[tuple[Floats, NDArray[np.int64]]]:
    """Yield `draws` block by block, with a random word for each value that lasts until the next."""
    key, counter = secrets.token_bytes(16), secrets.token_bytes(16)
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    # The library may ask for room for one more of the cipher's blocks.
    words = np.empty(min(len(draws), _BLOCK) + 2, np.int64)
    for start in range(0, len(draws), _BLOCK):
        part = draws[start : start + _BLOCK]
        cipher.update_into(_ZEROS[: part.nbytes], words.view(np.uint8).data)
        yield part, words[: len(part)]


class _Ziggurat(NamedTuple):
    """Layers under exp(-x²/2), from the bottom up, and boxes around the rest of it."""

    # What takes a signed word to a place across each layer, and then NaN for all that do not fit.
    scales: Floats
    # Each box's left, width, bottom and height. The first has the area of the tail's exponential.
    boxes: Floats
    # The running share of their area.
    shares: Floats


@cache
def _ziggurat(layers: int) -> _Ziggurat:
    area, rights, tops = math.sqrt(math.pi / 2) / layers, [40.0], [0.0]
    while right := _corner(area, tops[-1], rights[-1]):
        rights.append(right)
        tops.append(tops[-1] + area / right)
    x, y = np.array([*rights[1:], 0]), np.array([*tops[1:], 1])
    wedges = np.column_stack([x[1:], -np.diff(x), y[:-1], np.diff(y)])
    boxes = np.vstack([[x[0], 1 / x[0], 0, y[0]], wedges])
    areas = np.cumsum(boxes[:, 1] * boxes[:, 3])
    return _Ziggurat(np.append(x[:-1], np.nan) * 2.0**-63, boxes, areas / areas[-1])


def _corner(area: float, bottom: float, right: float) -> float:
    """Narrow a layer from `right` until its top corner is on the curve. 0 if it does not fit."""
    while (top := bottom + area / right) < 1:
        if (narrower := math.sqrt(-2 * math.log(top))) >= right:
            return right
        right = narrower
    return 0.0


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
    """One draw of `size` seeded normals, which `helper` makes while the caller trains."""

    def __init__(self, stream: Stream, size: int, helper: Executor) -> None:
        self._unused = {size: helper.submit(stream.normal, size)}

    def uniform(self, size: int) -> Floats:
        raise NotImplementedError("Only normals were drawn ahead.")

    def normal(self, size: int) -> Floats:
        return self._unused.pop(size).result()


class SecureStreamAhead(SecureStream):
    """Has `helper` draw normals `batch` at a time, and hands each of them out once."""

    def __init__(self, helper: Executor, batch: int) -> None:
        self._helper, self._batch, self._owner = helper, batch, _this_thread()
        self._unused = np.empty(0)
        self._coming = [self._begun()]

    def normal(self, size: int) -> Floats:
        # A fork has the same normals, and another thread could take them at the same moment.
        if size > self._batch or _this_thread() != self._owner:
            return super().normal(size)
        if size > len(self._unused):
            self._coming.append(self._begun())
            self._unused = self._coming.pop(0).result()
        draws, self._unused = self._unused[:size], self._unused[size:]
        return draws

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets none of the normals."""
        return SecureStream, ()

    def _begun(self) -> Future[Floats]:
        return self._helper.submit(SecureStream().normal, self._batch)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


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
