"""`data.stratify=true`: splits of exact size, in which one label or row can move many others.

Stored runs resume through them, so their rows must stay as they are.
"""

import numpy as np
from numpy.typing import NDArray

from fl_dp.config.schema import DataConfig
from fl_dp.errors import InputError
from fl_dp.privacy.randomness import seeded_generator

Rows = NDArray[np.int64]


def stratified(strata: Rows, held: int) -> tuple[Rows, Rows]:
    """The rows kept, and `held` rows held out, in which each stratum has its share."""
    shuffled = seeded_generator(0, "split").permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_held = np.zeros(len(strata), dtype=bool)
    is_held[by_stratum[(2 * np.arange(held) + 1) * len(strata) // (2 * held)]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def validation_size(fraction: float, size: int, unit: str) -> int:
    held = round(fraction * size)
    if not 0 < held < size:
        raise InputError(
            f"data.validation={fraction} holds out {held} of {size} training {unit}. "
            "Choose a fraction that leaves some on both sides."
        )
    return held


def by_stratum(
    strata: Rows, config: DataConfig, has_test: bool, source: str, unit: str = "examples"
) -> tuple[Rows, Rows]:
    train: Rows = np.arange(len(strata))
    held_out = train[:0]
    if not has_test:
        if len(strata) < 2:
            raise InputError(f"{source} has too few {unit} to train and test on. Add more.")
        held_count = min(max(1, round(config.test_fraction * len(strata))), len(strata) - 1)
        train, held_out = stratified(strata, held_count)
    if config.validation:
        kept, held = stratified(strata[train], validation_size(config.validation, len(train), unit))
        train, held_out = train[kept], train[held]
    return train, held_out


def by_client(owners: Rows, config: DataConfig, has_test: bool, source: str) -> tuple[Rows, Rows]:
    clients = np.unique(owners)
    sides = by_stratum(np.zeros_like(clients), config, has_test, source, "clients")
    kept, held = (np.flatnonzero(np.isin(owners, clients[side])) for side in sides)
    return kept, held


def by_site(
    strata: Rows, sites: dict[str, Rows], config: DataConfig, has_test: bool
) -> tuple[Rows, Rows]:
    kept, held = [], []
    for name, rows in sites.items():
        try:
            train, held_out = by_stratum(strata[rows], config, has_test, "It")
        except InputError as error:
            raise InputError(f"The site {name!r} cannot be split. {error}") from None
        kept.append(rows[train])
        held.append(rows[held_out])
    return np.concatenate(kept), np.concatenate(held)
