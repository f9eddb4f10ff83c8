"""The columns of formats that have types of their own: Parquet and JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded
from fl_dp.data.limits import LIMITS, check_table_size
from fl_dp.data.tables.columns import Column, is_numeric, matches
from fl_dp.data.tables.labels import mostly_distinct


def named_keys(config: DataConfig, names: Sequence[str]) -> set[str]:
    """The columns that the user or the caller asks for by name."""
    roles = [
        *config.labels,
        config.client or "",
        config.text or "",
        *config.ignore,
        *config.categorical,
    ]
    return set(map(folded, [*roles, *config.groups, *names])) - {""}


def typed_columns(
    table: pa.Table, path: Path, config: DataConfig, names: Sequence[str]
) -> list[Column]:
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Add the examples.")
    whole = named_keys(config, names) - set(map(folded, config.labels))
    columns = [
        part
        for name, cells in zip(table.column_names, table.columns, strict=True)
        for part in _spread(Column(name.strip(), cells, path, decimal=config.decimal), whole)
    ]
    check_table_size(path, table.num_rows, len(columns))
    # A writer that was given no types stores every column as text.
    has_types = any(column.is_typed_number for column in columns)
    return [
        replace(column, is_typed_text=True) if _holds_codes(column, has_types) else column
        for column in columns
    ]


def is_image(kind: pa.DataType) -> bool:
    """Hugging Face stores an image file's `bytes` beside its `path`."""
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _spread(column: Column, whole: set[str]) -> Iterator[Column]:
    """A plain column for each field of an object, and for each place in lists of one length."""
    cells, kind = column.cells, column.cells.type
    if folded(column.name) in whole or not pa.types.is_nested(kind) or is_image(kind):
        yield column
    elif pa.types.is_struct(kind):
        for field, part in zip(kind, cells.flatten(), strict=True):
            yield from _spread(
                replace(column, name=f"{column.name}.{field.name}", cells=part), whole
            )
    elif width := _list_width(cells):
        check_table_size(column.path, len(cells), width)
        values, absent = pc.list_flatten(cells).combine_chunks(), cells.is_null().to_numpy()
        starts = (np.cumsum(~absent) - 1) * width
        for place in range(width):
            part = pa.chunked_array([values.take(pa.array(starts + place, mask=absent))])
            yield from _spread(replace(column, name=f"{column.name}[{place}]", cells=part), whole)
    else:
        yield column


def _list_width(cells: pa.ChunkedArray) -> int:
    """The length that all the lists of numbers share, or 0."""
    inner = cells.type
    while hasattr(inner, "value_type"):
        inner = inner.value_type
    if not is_numeric(inner) and inner != pa.bool_():
        return 0
    lengths = pc.unique(pc.list_value_length(cells).drop_null()).to_pylist()
    return lengths[0] if len(lengths) == 1 else 0


def _holds_codes(column: Column, has_types: bool) -> bool:
    """Whether text that could pass for numbers is meant as text, like postcodes or 007."""
    if column.cells.type not in (pa.string(), pa.large_string()):
        return False
    distinct = pa.chunked_array([pc.unique(column.text())])
    if matches(distinct, r"^0\d+$").any():
        return True
    few = len(distinct) <= LIMITS["categories"] and not mostly_distinct(len(distinct), len(column))
    return has_types and few and bool(matches(distinct, r"^\d*$").all())
