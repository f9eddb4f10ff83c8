"""The rows of a run's tables: which are kept, which are for testing, and whose they are."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.keys import folded, identity, listed, shown
from fl_dp.data.slots import Slots
from fl_dp.data.source import Source
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import Column, Table
from fl_dp.data.tables.fields import UNLISTED, codes_of
from fl_dp.data.tables.files import is_table, site_tables
from fl_dp.data.tables.labels import named_owners

FILLING_CAVEAT = Note("filled")

Mask = NDArray[np.bool_]


def dropped_caveat(mode: str) -> Note:
    return Note("dropped_rows", lack="a missing value" if mode == "drop" else "no label or client")


def absent(column: Column, exact: bool) -> Mask:
    """Where values are taken as written, only an empty cell is missing."""
    if exact and not column.is_typed_number:
        return pc.equal(column.text(), "").to_numpy()
    return column.missing()


def kept_rows(table: Table, gaps: dict[str, Mask], essential: Collection[str], mode: str) -> Mask:
    """Which rows of `table` `mode` keeps. Nothing can be filled in for an `essential` column."""
    dropped = np.zeros(len(next(iter(table.values()))), dtype=bool)
    for key, gap in gaps.items():
        if mode == "refuse" and gap.any():
            remedy = "Set data.missing=drop to leave such rows out, or "
            remedy += (
                "fill it in. data.categorical takes a column's values as they are written."
                if key in essential
                else "data.missing=impute to fill them in, or drop the column with data.ignore."
            )
            raise table[key].refusal(gap, f"is a missing value. {remedy}")
        if mode == "drop" or key in essential:
            dropped |= gap
    if not dropped.any():
        return ~dropped
    worst = table[max(gaps if mode == "drop" else essential, key=lambda key: gaps[key].sum())]
    if dropped.all():
        raise InputError(
            f"{worst.path}: every row has a missing value, most often in {worst.name!r}. Fill it "
            "in; for a feature, set data.missing=impute or drop it with data.ignore."
        )
    warnings.warn(
        f"{worst.path}: {dropped.sum():,} of {len(dropped):,} rows were dropped for a missing "
        f"value, most often in {worst.name!r}.",
        stacklevel=1,
    )
    return ~dropped


def warn_of_gaps(columns: Sequence[Column], gaps: Sequence[Mask]) -> None:
    """For new rows, which all get a prediction."""
    path, rows = columns[0].path, columns[0].rows
    if empty := [column.name for column, gap in zip(columns, gaps, strict=True) if gap.all()]:
        warnings.warn(
            f"{path} has no value in any row for {listed(empty)}, so the predictions lack what "
            "the model learned from that. Check how the table was made.",
            stacklevel=1,
        )
    if len(blank := np.flatnonzero(np.logical_and.reduce(gaps))):
        others = f" (and {len(blank) - 1:,} more)" * (len(blank) > 1)
        warnings.warn(
            f"{path}, row {blank[0] + 1 if rows is None else rows[blank[0]]}{others}, has no value "
            "that the model uses. It gets a prediction all the same, so that later rows line up.",
            stacklevel=1,
        )


MISSING_GROUP = "(missing)"
_MOST_GROUPS = 100


def read_groups(columns: Sequence[Column], exact: bool) -> tuple[Rows, tuple[str, ...]]:
    """The index of each cell's group, and the groups' names."""
    cells = pa.chunked_array(
        [
            chunk
            for column in columns
            for chunk in pc.if_else(absent(column, exact), MISSING_GROUP, column.text()).chunks
        ]
    )
    counted = pc.value_counts(cells)
    spellings, counts = (counted.field(part).to_pylist() for part in ("values", "counts"))
    comma = columns[0].decimal == "comma"
    keys = [(t == MISSING_GROUP, identity(t, comma), t if exact else "") for t in spellings]
    # Sites spell alike values their own way. The shortest names the group: 1, and not 1.0.
    names: dict[Any, str] = {}
    for place in sorted(range(len(keys)), key=lambda i: (keys[i], len(spellings[i]), -counts[i])):
        names.setdefault(keys[place], spellings[place])
    if len(names) > _MOST_GROUPS:
        raise InputError(
            f"data.groups names {shown(columns[0].name)}, which has {len(names):,} different "
            f"values, and the limit is {_MOST_GROUPS}. Add a column of bands, and name that."
        )
    position = {key: index for index, key in enumerate(names)}
    codes = np.array([position[key] for key in keys], dtype=np.int64)
    return codes[pc.index_in(cells, counted.field("values")).to_numpy()], tuple(names.values())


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
