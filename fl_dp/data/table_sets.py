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
from fl_dp.data.missing import DROPPED_CAVEAT, UNLABELLED_CAVEAT
from fl_dp.data.named_columns import Table
from fl_dp.data.sites import site_tables
from fl_dp.data.source import Source
from fl_dp.data.table_files import is_table


@dataclass(frozen=True)
class Tables:
    """Those for training, and then any for testing."""

    tables: list[Table]
    training: int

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
    if config.missing == "drop":
        source = replace(source, caveats=(*source.caveats, DROPPED_CAVEAT))
    elif tables.sizes[: tables.training] != whole.sizes[: tables.training]:
        source = replace(source, caveats=(*source.caveats, UNLABELLED_CAVEAT))
    exact = set(map(folded, config.categorical))
    groups = {name: read_groups(tables[name], folded(name) in exact) for name in config.groups}
    return _with_owners(replace(source, groups=groups), tables, config, sets)


def _with_owners(
    source: Source, tables: Tables, config: DataConfig, sets: Sequence[dict[str, Path]]
) -> Source:
    """A column of clients comes before the names of a folder's files."""
    training, sizes = tables.training, tables.sizes
    if config.client:
        key = folded(config.client)
        exact = key in map(folded, config.categorical)
        owners, names = named_owners([table[key] for table in tables.tables[:training]], exact)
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
        owners=np.repeat(np.arange(training), sizes[:training]),
        owner_names=tuple(sets[0]),
        test_owners=np.repeat(tested_places, sizes[training:]) if test_sites else None,
        by_site=True,
    )
