"""Test and validation splits. They ignore the run's seed, so that runs can be compared."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fl_dp.config.schema import DataConfig
from fl_dp.errors import InputError
from fl_dp.notes import Note
from fl_dp.privacy.randomness import seeded_generator

Rows = NDArray[np.int64]


def stratified(strata: Rows, held: int) -> tuple[Rows, Rows]:
    """The rows kept, and `held` rows held out, in which each stratum has its share."""
    shuffled = seeded_generator(0, "split").permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_held = np.zeros(len(strata), dtype=bool)
    is_held[by_stratum[(2 * np.arange(held) + 1) * len(strata) // (2 * held)]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def validation_split(strata: Rows, fraction: float, unit: str = "examples") -> tuple[Rows, Rows]:
    held = round(fraction * len(strata))
    if not 0 < held < len(strata):
        raise InputError(
            f"data.validation={fraction} holds out {held} of {len(strata)} training {unit}. "
            "Choose a fraction that leaves some on both sides."
        )
    return stratified(strata, held)


def own_split(
    strata: Rows, config: DataConfig, *, has_test: bool, source: str, unit: str = "examples"
) -> tuple[Rows, Rows | None, list[Note]]:
    """The training rows of private data, the rows to evaluate on, and the caveats.

    The second is None where the user's test set serves. The test split is cut even when a
    validation split replaces it, so that tuning never sees it.
    """
    train: Rows = np.arange(len(strata))
    held_out, validation = None, config.validation
    if not has_test:
        if len(strata) < 2:
            raise InputError(f"{source} has too few {unit} to train and test on. Add more.")
        held_count = min(max(1, round(config.test_fraction * len(strata))), len(strata) - 1)
        train, held_out = stratified(strata, held_count)
    if validation:
        kept, held = validation_split(strata[train], validation, unit)
        train, held_out = train[kept], train[held]
    if held_out is None:
        return train, None, []
    return train, held_out, [Note("stratified_split", held_out=held_out_name(validation))]


def client_split(
    owners: Rows | None, config: DataConfig, *, has_test: bool, source: str
) -> tuple[Rows, Rows | None, list[Note]]:
    """`own_split` of the clients, each of which goes to one side with all of its rows."""
    if owners is None:
        raise InputError(
            f"data.split=clients holds whole clients out, and {source} names none. Set "
            "data.client, or give a table or a Dataset for each client."
        )
    clients = np.unique(owners)
    kept, held, caveats = own_split(
        np.zeros_like(clients), config, has_test=has_test, source=source, unit="clients"
    )

    def rows_of(chosen: Rows) -> Rows:
        return np.flatnonzero(np.isin(owners, clients[chosen]))

    return rows_of(kept), None if held is None else rows_of(held), caveats


def site_splits(
    strata: Rows, sites: dict[str, Rows], config: DataConfig, *, has_test: bool
) -> tuple[Rows, Rows | None, list[Note]]:
    """`own_split` within the rows of each site, so that no site's split depends on another."""
    kept, held, caveats = [], [], list[Note]()
    for name, rows in sites.items():
        try:
            train, held_out, caveats = own_split(
                strata[rows], config, has_test=has_test, source="It"
            )
        except InputError as error:
            raise InputError(f"The site {name!r} cannot be split. {error}") from None
        kept.append(rows[train])
        held += [] if held_out is None else [rows[held_out]]
    return np.concatenate(kept), np.concatenate(held) if held else None, caveats


def rows_by_name(codes: Rows, names: Sequence[str]) -> dict[str, Rows]:
    """The rows of each name that has any. A negative code is no one's."""
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[order], np.arange(len(names) + 1))
    spans = zip(names, starts[:-1], starts[1:], strict=True)
    return {name: order[start:end] for name, start, end in spans if end > start}


def held_out_name(validation: float) -> str:
    return "validation" if validation else "test"
