"""Test and validation splits. They ignore the run's seed, so that runs can be compared.

By default they look at no data: a row's side follows from its unit's name and its position there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_dp.config.schema import DataConfig
from fl_dp.data import stratified
from fl_dp.data.coins import Keys, Mask, held_names, held_positions, keys_of
from fl_dp.data.keys import identity
from fl_dp.errors import InputError
from fl_dp.notes import Note

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Units:
    """Whose rows these are, and where each lies: all that a split knows of them."""

    size: int
    # Each row's place among `names`, where the data names clients.
    owners: Rows | None = None
    names: Sequence[str] = ()
    # Whether each owner is a file of its own.
    by_site: bool = False
    # Where rows have no order of their own, as files in class folders: a name for each.
    row_names: Sequence[str] = ()


@dataclass(frozen=True)
class Split:
    train: Rows
    # None where the user's test set serves.
    held_out: Rows | None
    # The places among `Units.names` of those that train, in order.
    clients: Rows
    caveats: tuple[Note, ...]


def split(units: Units, strata: Rows, config: DataConfig, *, has_test: bool, source: str) -> Split:
    """The test split is cut even when a validation split replaces it, so tuning never sees it.

    Only `data.stratify` reads `strata`.
    """
    if config.split == "clients" and units.owners is None:
        raise InputError(
            f"data.split=clients holds whole clients out, and {source} names none. Set "
            "data.client, or give a table or a Dataset for each client."
        )
    if has_test and not config.validation:
        return Split(np.arange(units.size), None, np.arange(len(units.names)), ())
    code = "stratified_split" if config.stratify else "held_out_scores"
    caveats = (Note(code, held_out=held_out_name(config.validation)),)
    # A client takes part even if it is left no rows, as its number of rows may be private.
    clients = np.arange(len(units.names))
    if config.stratify:
        train, held = _stratified(units, strata, config, has_test, source)
        if units.owners is not None and config.split == "clients":
            clients = np.unique(units.owners[train])
        return Split(train, held, clients, caveats)
    if units.owners is not None and config.split == "clients":
        sides = _by_name(_keys(units.names, config), config, has_test, source, "clients")
        clients = np.flatnonzero(sides[0])
        sides = sides[0][units.owners], sides[1][units.owners]
    elif units.row_names:
        sides = _by_name(keys_of(units.row_names), config, has_test, source, "names of images")
    else:
        sides = _by_position(units, config, has_test)
    train, held = map(np.flatnonzero, sides)
    check_sides(train, held, config, source)
    return Split(train, held, clients, caveats)


def check_sides(train: Rows, held: Rows, config: DataConfig, source: str) -> None:
    if not (len(train) and len(held)):
        key = "validation" if config.validation else "test_fraction"
        raise InputError(
            f"{source} has too few examples to train and test on: data.{key}="
            f"{getattr(config, key)} leaves {len(train)} to train on and holds out {len(held)}. "
            "Add more, change that fraction, or give a test set and no data.validation."
        )


def rows_by_name(codes: Rows, names: Sequence[str]) -> dict[str, Rows]:
    """The rows of each name that has any. A negative code is no one's."""
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[order], np.arange(len(names) + 1))
    spans = zip(names, starts[:-1], starts[1:], strict=True)
    return {name: order[start:end] for name, start, end in spans if end > start}


def held_out_name(validation: float) -> str:
    return "validation" if validation else "test"


def _by_position(units: Units, config: DataConfig, has_test: bool) -> tuple[Mask, Mask]:
    if units.owners is None:
        keys, positions = keys_of([""]), np.arange(units.size)
    else:
        keys, positions = _keys(units.names, config)[units.owners], _positions_within(units.owners)
    # Among many small clients, a row from each would be far more than the fraction.
    both_sides = units.owners is None or units.by_site
    held = np.zeros(units.size, dtype=bool)
    if not has_test:
        held, positions = held_positions(
            keys, positions, config.test_fraction, "test", both_sides=both_sides
        )
    if not config.validation:
        return ~held, held
    stratified.validation_size(config.validation, int((~held).sum()), "examples")
    tuned, _ = held_positions(
        keys, positions, config.validation, "validation", both_sides=both_sides
    )
    return ~held & ~tuned, ~held & tuned


def _positions_within(owners: Rows) -> Rows:
    """How many earlier rows have the same owner."""
    order = np.argsort(owners, kind="stable")
    ordered, positions = owners[order], np.empty(len(owners), np.int64)
    positions[order] = np.arange(len(owners)) - np.searchsorted(ordered, ordered)
    return positions


def _by_name(
    keys: Keys, config: DataConfig, has_test: bool, source: str, unit: str
) -> tuple[Mask, Mask]:
    held = np.zeros(len(keys), bool) if has_test else held_names(keys, config.test_fraction, "test")
    kept = ~held
    if config.validation:
        stratified.validation_size(config.validation, int(kept.sum()), unit)
        held = np.zeros_like(kept)
        held[kept] = held_names(keys[kept], config.validation, "validation")
    if not held.any():
        raise InputError(f"{source} has too few {unit} to train and test on. Add more.")
    return kept & ~held, held


def _keys(names: Sequence[str], config: DataConfig) -> Keys:
    """The same for every spelling, as one row can change which of them names a client."""
    values = (identity(name, config.decimal == "comma")[1] for name in names)
    return keys_of(
        [v if isinstance(v, str) else "{:x}/{:x}".format(*v.as_integer_ratio()) for v in values]
    )


def _stratified(
    units: Units, strata: Rows, config: DataConfig, has_test: bool, source: str
) -> tuple[Rows, Rows]:
    if units.owners is not None and config.split == "clients":
        return stratified.by_client(units.owners, config, has_test, source)
    if units.owners is not None and units.by_site:
        return stratified.by_site(strata, rows_by_name(units.owners, units.names), config, has_test)
    return stratified.by_stratum(strata, config, has_test, source)
