"""Contenders take turns on the machine, so that a drift in its speed meets all of them alike."""

import statistics
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import torch

Variant = TypeVar("Variant", bound=Hashable)

# The first turns are not counted: caches fill and workers start during them.
TURNS, WARMING = 12, 3
WAITING = "Waiting for a turn.\n"


class Turns(Generic[Variant]):
    """Gives each of `variants` in each turn, and times it until the next is asked for."""

    def __init__(self, variants: Sequence[Variant]) -> None:
        self._variants = variants
        self._seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}

    def __len__(self) -> int:
        return TURNS * len(self._variants)

    def __iter__(self) -> Iterator[Variant]:
        for turn in range(TURNS):
            if not sys.stdin.isatty():
                print(WAITING, end="", flush=True)
                sys.stdin.readline()
            for variant in self._variants:
                started = time.perf_counter()
                yield variant
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                if turn >= WARMING:
                    self._seconds[variant].append(time.perf_counter() - started)

    def fastest(self) -> tuple[float, Variant]:
        medians = {variant: statistics.median(each) for variant, each in self._seconds.items()}
        best = min(medians, key=medians.__getitem__)
        return medians[best], best
