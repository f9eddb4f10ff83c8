"""Which held-out examples the trial before round 1 takes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Data, Examples
from fl_dp.privacy.choices import mechanism_of

_SIZE, _MOST_FURTHER = 4, 15


@dataclass(frozen=True)
class Samples:
    first: AnyExamples
    # Tried only where the first leaves a doubt.
    further: tuple[AnyExamples, ...] = ()
    # Of other units than the first, where both are protected. What the trial settles shows in the
    # released model, so the two must agree on it: then no one unit has settled it.
    witness: AnyExamples | None = None

    @classmethod
    def of(cls, data: Data, config: Config) -> "Samples":
        held_out, rows = data.held_out, np.arange(len(data.held_out))
        count = min(len(rows) // _SIZE, _MOST_FURTHER)
        # The examples may be sorted.
        spread = np.linspace(0, len(rows) - 1, count * _SIZE).astype(int)
        further = tuple(held_out[spread[start::count]] for start in range(count))
        is_protected = any(note.code == "held_out_scores" for note in data.caveats)
        if not (is_protected and mechanism_of(config.dp).private):
            return cls(_few(data, rows), further)
        if config.data.split == "clients":
            return cls(_few(data, rows), further, data.train[np.arange(_SIZE) % len(data.train)])
        units = data.held_out_owners
        if units is None or mechanism_of(config.dp).clips_examples:
            units = rows
        is_other = (units - units[0]) % 2 == 1
        return cls(_few(data, rows[~is_other]), further, _few(data, rows[is_other]))


def _few(data: Data, rows: NDArray[np.int64]) -> AnyExamples:
    """The first few of `rows` or, if those are of one class, half from others."""
    chosen = rows[:_SIZE].copy()
    if len(rows) and data.classes and isinstance(data.held_out, Examples):
        labels = data.held_out.targets.reshape(-1).numpy()
        others = rows[labels[rows] != labels[rows[0]]][: len(chosen) // 2]
        if len(others) and (labels[chosen] == labels[rows[0]]).all():
            chosen[-len(others) :] = others
    # Always as many, since a layer may treat a lone example in another way.
    return data.held_out[np.resize(chosen, _SIZE) if len(chosen) else chosen]
