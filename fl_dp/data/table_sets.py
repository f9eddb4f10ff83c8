"""The tables of a run, for training and for testing, and whose rows they hold."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column
from fl_dp.data.fields import UNLISTED, codes_of
from fl_dp.data.groups import read_groups
from fl_dp.data.keys import folded, listed
from fl_dp.data.labels import named_owners
from fl_dp.data.missing import Mask, absent, dropped_caveat
from fl_dp.data.named_columns import Table
from fl_dp.data.sites import site_tables
from fl_dp.data.slots import Slots
from fl_dp.data.source import Source
from fl_dp.data.splits import Rows
from fl_dp.data.table_files import is_table


@dataclass(frozen=True)
class Tables:
    """Those for training, and then any for testing."""

    tables: list[Table]
    training: int
    # Which rows of each file these are, once `data.missing` has had its say.
    kept: Sequence[Mask] = ()

    def only(self, kept: Sequence[Mask]) -> "Tables":
        tables = [
            table if rows.all() else {key: column.take(rows) for key, column in table.items()}
            for table, rows in zip(self.tables, kept, strict=True)
        ]
        return Tables(tables, self.training, kept)

    def __getitem__(self, name: str) -> list[Column]:
        return [table[folded(name)] for table in self.tables]

    @property
    def sizes(self) -> list[int]:
        return [len(next(iter(table.values()))) for table in self.tables]

    @property
    def test_size(self) -> int:
        return sum(self.sizes[self.training :])


def table_sets(paths: Sequence[Path]) -> list[dict[str, Path]]:
    """For each path, its sites' tables by name. A lone table is no site, and so has no name."""
    return [{"": path} if is_table(path) else site_tables(path, paths) for path in paths]


def finished_source(
    source: Source,
    whole: Tables,
    tables: Tables,
    config: DataConfig,
    sets: Sequence[dict[str, Path]],
) -> Source:
    """With its groups and owners. `tables` are what `data.missing` has left of the `whole`."""
    exact = set(map(folded, config.categorical))
    groups = {name: read_groups(tables[name], folded(name) in exact) for name in config.groups}
    source = _with_owners(replace(source, groups=groups), whole, tables, config, sets)
    kept, owners = np.concatenate(tables.kept[: tables.training]), source.owners
    if config.missing != "drop" and kept.all():
        return source
    source = replace(source, owners=None if owners is None else owners[kept])
    if config.stratify:
        return replace(source, caveats=(*source.caveats, dropped_caveat(config.missing)))
    slots = Slots(kept, owners)
    # A row that names no client is nobody's, and has no slot.
    return replace(source, slots=slots if owners is None else slots[np.flatnonzero(owners >= 0)])


def _with_owners(
    source: Source,
    whole: Tables,
    tables: Tables,
    config: DataConfig,
    sets: Sequence[dict[str, Path]],
) -> Source:
    """Of the `whole`. A column of clients comes before the names of a folder's files."""
    training, sizes = tables.training, tables.sizes
    if config.client:
        key = folded(config.client)
        exact = key in map(folded, config.categorical)
        owners, names = _owners([table[key] for table in whole.tables[:training]], exact)
        spellings = [(name,) for name in names]
        tested = [
            codes_of(table[key], spellings, exact) if key in table else np.full(size, UNLISTED)
            for table, size in zip(tables.tables[training:], sizes[training:], strict=True)
        ]
        test_owners = np.concatenate(tested) if tested else None
        return replace(source, owners=owners, owner_names=names, test_owners=test_owners)
    if "" in sets[0]:
        return source
    places = {folded(name): place for place, name in enumerate(sets[0])}
    test_sites = [name for sites in sets[1:] for name in sites]
    if strangers := [name for name in test_sites if name and folded(name) not in places]:
        warnings.warn(
            f"data.path has no site named {listed(strangers)}, so those test rows count only in "
            "the overall scores.",
            stacklevel=1,
        )
    tested_places = [places.get(folded(name), UNLISTED) for name in test_sites]
    return replace(
        source,
        owners=np.repeat(np.arange(training), whole.sizes[:training]),
        owner_names=tuple(sets[0]),
        test_owners=np.repeat(tested_places, sizes[training:]) if test_sites else None,
        by_site=True,
    )


def _owners(columns: Sequence[Column], exact: bool) -> tuple[Rows, tuple[str, ...]]:
    """A row that names no client has -1."""
    named = [~absent(column, exact) for column in columns]
    present = [c if rows.all() else c.take(rows) for c, rows in zip(columns, named, strict=True)]
    owners = np.full(sum(map(len, columns)), -1)
    owners[np.concatenate(named)], names = named_owners(present, exact)
    return owners, names
