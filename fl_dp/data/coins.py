"""Coins that decide what is held out. Each follows from a name and a position, and from no data."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Places = NDArray[np.int64]

# Below it, a position in the first block would not fit a float.
_LEAST_FRACTION = 1e-12


def keys_of(names: Sequence[str]) -> Keys:
    digests = (xxh3_64_intdigest(name.encode(errors="surrogatepass")) for name in names)
    return np.fromiter(digests, np.uint64, len(names))


def held_names(keys: Keys, fraction: float, purpose: str) -> Mask:
    """A coin for each key. The names are public, so they may settle a side that has none."""
    coins = _uniform(_salted(keys, purpose), 0)
    held: Mask = coins < fraction
    if len(coins):
        held[coins == coins.min()] = True
        held[coins == coins.max()] = False
    return held


def held_positions(
    keys: Keys, positions: Places, fraction: float, purpose: str, *, both_sides: bool
) -> tuple[Mask, Places]:
    """Which rows are held out, and each other row's position among those that its unit keeps.

    A unit's positions fall into blocks, and one drawn from each block goes to the smaller side. So
    the shares are nearly exact, and in step with no order of the rows. With `both_sides`, the
    first position is always kept and the second held out.
    """
    keys, picks_held = _salted(keys, purpose), fraction <= 0.5
    share = max(min(fraction, 1 - fraction), _LEAST_FRACTION)
    # It varies the length of the first block, where 1/share is no whole number.
    phase = _uniform(keys, 0)

    def start(block: Places) -> Places:
        return np.ceil(block / share - phase).astype(np.int64)

    blocks = ((positions + phase) * share).astype(np.int64)
    first, length = start(blocks), start(blocks + 1) - start(blocks)
    picked = first + (_uniform(keys, blocks + 1) * length).astype(np.int64)
    if both_sides:
        picked[blocks == 0] = 1 if picks_held else 0
    if picks_held:
        return positions == picked, positions - blocks - (picked < positions)
    return positions != picked, blocks


def _salted(keys: Keys, purpose: str) -> Keys:
    return _mixed(keys ^ keys_of([purpose]))


def _uniform(keys: Keys, counters: Places | int) -> NDArray[np.float64]:
    """In [0, 1): output number `counters` of SplitMix64 (Steele, Lea and Flood 2014)."""
    steps = (np.atleast_1d(counters) + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_mixed(keys + steps) >> np.uint64(11)) * 2.0**-53


def _mixed(bits: Keys) -> Keys:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
