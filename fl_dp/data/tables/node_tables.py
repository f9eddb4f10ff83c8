"""Reads a node's table. A row follows from its own cells alone, and a fault in it only marks it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.keys import folded
from fl_dp.data.limits import LIMITS, check_table_size
from fl_dp.data.splits import Mask, Rows
from fl_dp.data.tables.columns import Column, Table, joined
from fl_dp.data.tables.encoding import PublicTable, encoded
from fl_dp.data.tables.files import read_rows
from fl_dp.data.tables.layouts import Wanted
from fl_dp.data.tables.persons import person_codes


@dataclass(frozen=True)
class NodeTable:
    inputs: NDArray[np.float32]
    # Class indices, or a float32 column for each target, scaled as the schema says.
    targets: NDArray[np.int64 | np.float32]
    # These rows have zeros for inputs and targets.
    unusable: Mask
    # Where each row stands in the file.
    rows: Rows
    # Each row's cell of the policy's `person`, or else nothing.
    persons: NDArray[np.object_]


def read_node_table(
    path: Path,
    public: PublicTable,
    *,
    header: bool = True,
    decimal: str | None = None,
    rows_apart: bool = True,
    person: str | None = None,
) -> NodeTable:
    """Encode a node's table, marking each row that a run would refuse the file for.

    A row is unusable if it has no label that the schema lists, text for a number, text that is
    not UTF-8, the wrong number of cells, or too long a line. Only the file as a whole can raise.
    With `rows_apart` its bytes have no limit, as one row could take it past that.
    """
    how: Any = {"header": header, "decimal": decimal, "rows_apart": rows_apart, "person": person}
    batches = read_node_columns(path, public, **how)
    if person:
        batches = _first_rows([*batches], folded(person), path, public.width)
    parts = [vars(encoded_rows(public, columns, person)).values() for columns in batches]
    return NodeTable(*map(joined, zip(*parts, strict=True)))


def _first_rows(batches: list[Table], person: str, path: Path, width: int) -> Iterator[Table]:
    """Keep as many rows of each person as the limit on values would allow to all.

    How many rows people have is private, so it must not decide whether the table can be read.
    """
    codes, names = person_codes([batch[person] for batch in batches])
    check_table_size(path, len(names) + 1, width)
    order = np.argsort(codes, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - codes[order].searchsorted(codes[order])
    kept = places < LIMITS["values"] // (width * (len(names) + 1))
    ends = np.cumsum([len(batch[person]) for batch in batches])
    for batch, own in zip(batches, np.split(kept, ends), strict=False):
        yield {key: column.take(own) for key, column in batch.items()}


def read_node_columns(
    path: Path,
    public: PublicTable,
    *,
    header: bool,
    decimal: str | None,
    rows_apart: bool,
    person: str | None = None,
) -> Iterator[Table]:
    """Yield the columns that `public` needs, in batches of rows, with each cell read by itself."""
    schema = public.schema
    config = DataConfig(name="file", header=header, label=[*public.labels], schema=str(schema.path))
    names = [*public.needed, *filter(None, [person])]
    width = 1 if person else public.width
    wanted = Wanted(names, () if header else [*schema.columns], width, not rows_apart)
    for columns in read_rows(path, config, wanted):
        yield {folded(column.name): by_cell(column, decimal) for column in columns}


def by_cell(column: Column, decimal: str | None) -> Column:
    """Keep only the text of a column, and nothing that its reader judged from all its cells."""
    rows = np.arange(len(column)) + 1 if column.rows is None else column.rows
    return Column(column.name, column.text(), column.path, rows, decimal, is_read_by_cell=True)


def encoded_rows(public: PublicTable, table: Table, person: str | None = None) -> NodeTable:
    """Encode each row by its own cells, and mark those that are unusable."""
    found = [public.target_values(name, table[folded(name)]) for name in public.labels]
    values, unusable = [], np.asarray(np.isnan(found).any(axis=0))
    for field in public.fields:
        values.append(field.read(column := table[folded(field.name)]))
        unusable |= public.unreadable(field, column)
    inputs = encoded(public.fields, values, np.arange(len(unusable)))
    targets = public.targets([np.where(unusable, 0, label) for label in found])
    targets = public.scaled(targets, len(targets))
    targets = targets if public.classes else targets.astype(np.float32)
    inputs[unusable], targets[unusable] = 0, 0
    rows = np.arange(len(column)) + 1 if column.rows is None else column.rows
    ids = table[folded(person)].text().to_pylist() if person else []
    return NodeTable(inputs, targets, unusable, rows, np.array(ids, object))
