"""Reads Parquet as pandas, Spark and Hugging Face write it: one file, or a folder of parts."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, shown
from fl_dp.data.limits import check_bytes, check_depth, check_limit, check_table_size
from fl_dp.data.source import entries, reading
from fl_dp.data.tables.columns import Column, json_cells, wanted_columns
from fl_dp.data.tables.layouts import Wanted, named_keys, spread, typed_columns

# The parts of Spark and Dask, Arrow's, and the shards of one split from Hugging Face.
_PART = r"(?:part[-.]\d.*|[0-9a-f]{32}-\d+|(.+)-\d{5}-of-\d{5}.*)\.parquet"
_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}
# Text that cannot pass this is not measured.
_LITTLE = 1 << 20
# In the name of a folder of parts.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def read_parquet(path: Path, config: DataConfig, names: Sequence[str]) -> list[Column]:
    with reading(path, "Parquet"):
        table = _table(path)
        pandas = table.schema.pandas_metadata or {}
        index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
        coded = {
            column["name"]
            for column in pandas.get("columns", ())
            if column["pandas_type"] == "categorical"
        }
        levels = _class_labels(table)
    asked = named_keys(config, names)
    table = table.select(
        [
            place
            for place, name in enumerate(table.column_names)
            if folded(name) in asked or not (name in index or name.startswith("__index_level_"))
        ]
    )
    columns = [
        _with_levels(column, levels.get(column.name, ()))
        if column.name not in coded
        else replace(column, is_typed_text=True)
        for column in typed_columns(table, path, config, names)
    ]
    columns = [_checked_text(column, config.texts) for column in columns]
    # Folders put the rows in order by their values, so one row's value would move the others.
    if {*map(folded, _folder_keys(path))} <= {folded(config.client or "")}:
        return columns
    return [replace(column, is_irregular=True) for column in columns]


def _checked_text(column: Column, texts: Sequence[str]) -> Column:
    read, unfit = _as_text(column, texts)
    if unfit:
        raise InputError(
            f"{column.path}, row {column.row(unfit[0])}, column {shown(column.name)}, has a "
            "number or another value that is not stored as text. In Parquet one row can "
            "change the type of all others, and so respell them. Store such values as strings, or "
            "save the table as JSON Lines."
        )
    return read


def _as_text(column: Column, texts: Sequence[str]) -> tuple[Column, list[int]]:
    """If it is among `texts`, empty each cell that holds anything but strings. List those too.

    A writer gives a column one type, so a gap or a fraction in one row makes floats of all, and
    that cannot be undone. Strings alone stay as they were given.
    """
    kind = getattr(column.cells.type, "storage_type", column.cells.type)
    is_plain = (kind.value_type if pa.types.is_dictionary(kind) else kind) in _STRINGS
    if is_plain or column.levels or folded(column.name) not in map(folded, texts):
        return column, []
    if _has_guessed_types(kind):
        # Had one row not looked like a date, all would be strings. So none can be judged alone.
        raise InputError(
            f"{column.path}, column {shown(column.name)}, holds dates or bytes, which are not "
            "stored as text. One row can give all others such a type. Save it as JSON Lines."
        )
    values, unfit = [None] * len(column), []
    for row, cell in enumerate(column.cells):
        try:
            values[row] = _strings_in(cell.as_py())
        except (ValueError, TypeError, OverflowError):
            unfit.append(row)
    return replace(column, cells=json_cells(values), is_json=True), unfit


def _has_guessed_types(kind: pa.DataType) -> bool:
    inner = (kind.field(place).type for place in range(kind.num_fields))
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return is_bytes or pa.types.is_temporal(kind) or any(map(_has_guessed_types, inner))


def _strings_in(value: Any) -> Any:
    """Of a number beside a message's content, such as its weight, keep only whether it is zero."""
    if isinstance(value, list | tuple):
        return [*map(_strings_in, value)]
    if isinstance(value, dict):
        marks = value.keys() - {"content"} if value.get("role") else ()
        return {
            key: bool(part) if key in marks and isinstance(part, int | float) else _strings_in(part)
            for key, part in value.items()
        }
    if not isinstance(value, str | None):
        raise TypeError
    return value


def _folder_keys(path: Path) -> list[str]:
    """Name the columns whose values are in the names of a table's folders."""
    folders = _parts(path)[0].relative_to(path.absolute()).parts[:-1]
    return [unquote(name.partition("=")[0]) for name in folders]


def read_parquet_rows(path: Path, wanted: Wanted) -> Iterator[list[Column]]:
    """Read a node's table cell by cell, where `read_parquet` judges a column by all its cells.

    Each row group is a batch of its own: joining two can fail over one cell's type or category.
    """
    with reading(path, "Parquet"):
        files = _parts(path)
        sizes = [pq.read_metadata(file) for file in files]
    if not (rows := sum(size.num_rows for size in sizes)):
        raise InputError(f"{path} has no rows. Add the examples.")
    check_table_size(path, rows, max(wanted.width, *(size.num_columns for size in sizes)))
    with reading(path, "Parquet"):
        if wanted.limits_bytes:
            _check_contents(path, files)
        for table in (table for file in files for table in _row_groups(file, path)):
            yield _wanted_texts(table, path, wanted)


def _row_groups(file: Path, source: Path) -> Iterator[pa.Table]:
    """Yield those that have rows, with a column for each folder named column=value."""
    folders = [name.partition("=") for name in file.relative_to(source.absolute()).parts[:-1]]
    with pq.ParquetFile(file) as opened:
        for table in filter(len, map(opened.read_row_group, range(opened.num_row_groups))):
            for name, _, value in folders:
                if (name := unquote(name)) not in table.column_names:
                    text = "" if value == _NO_VALUE else unquote(value)
                    table = table.append_column(name, pa.repeat(text, len(table)))
            yield table


def _wanted_texts(table: pa.Table, path: Path, wanted: Wanted) -> list[Column]:
    levels = _class_labels(table)
    keys = set(map(folded, wanted.names))

    def places(column: Column) -> int:
        # The schema says how long a list is, and no row does.
        pattern = re.escape(folded(column.name)) + r"\[(\d+)\]"
        return max((int(m[1]) + 1 for key in keys if (m := re.match(pattern, key))), default=0)

    columns = [
        part
        for name, cells in zip(table.column_names, table.columns, strict=True)
        for part in spread(Column(name.strip(), cells, path), keys, places)
    ]
    found = wanted_columns(columns, wanted.names, "the schema").values()
    read = (
        column if column.name in levels else _as_text(column, wanted.texts)[0] for column in found
    )
    return [replace(c, cells=_cell_texts(c, levels.get(c.name, ()))) for c in read]


def is_parquet_folder(folder: Path) -> bool:
    """Tell whether it holds one table's parts, perhaps in folders named column=value."""
    inside = [entry for entry in entries(folder) if not entry.name.startswith("_")]
    if inside and all("=" in entry.name and entry.is_dir() for entry in inside):
        return any(folder.rglob("*.parquet"))
    parts = [re.fullmatch(_PART, entry.name) for entry in inside]
    return all(parts) and len({part[1] for part in parts if part}) == 1


def parquet_schema(path: Path) -> pa.Schema:
    with reading(path, "Parquet"):
        return pq.ParquetDataset(path).schema if path.is_dir() else pq.read_schema(path)


def _parts(path: Path) -> list[Path]:
    """List the files of a table. Arrow would put part.10 before part.2."""
    if path.is_file():
        return [path.absolute()]
    from pyarrow.dataset import dataset

    return [
        *map(Path, sorted(dataset(path.absolute(), format="parquet").files, key=_counting_order))
    ]


def _table(path: Path) -> pa.Table:
    if path.is_file():
        with pq.ParquetFile(path) as file:
            check_table_size(path, file.metadata.num_rows, len(file.schema_arrow))
            _check_contents(path, [path])
            return file.read()
    from pyarrow.dataset import dataset, partitioning

    files = _parts(path)
    # Arrow would read site=007 as 7.
    keys = pa.schema([(name, pa.string()) for name in _folder_keys(path)])
    parts = dataset(
        list(map(str, files)),
        format="parquet",
        partitioning=partitioning(keys, flavor="hive"),
        partition_base_dir=path.absolute().as_posix(),
    )
    check_table_size(path, parts.count_rows(), len(parts.schema))
    _check_contents(path, files)
    for part in parts.get_fragments():
        # Arrow would drop a column that the first part lacks.
        if extra := set(part.physical_schema.names) - set(parts.schema.names):
            raise ValueError(f"only some parts have the column {min(extra)!r}")
    return parts.to_table()


def _counting_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file)


def _class_labels(table: pa.Table) -> dict[str, tuple[str, ...]]:
    """Return the names that the numbers in each of Hugging Face's ClassLabel columns stand for."""
    hub = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = hub.get("info", {}).get("features", {})
    levels = {}
    for field in table.schema:
        kind, feature = field.type, features.get(field.name)
        if isinstance(feature, dict) and "feature" in feature:
            # A list of them, as of a sentence's tags.
            kind, feature = getattr(kind, "value_type", kind), feature["feature"]
        if pa.types.is_integer(kind) and isinstance(feature, dict) and feature.get("names"):
            levels[field.name] = tuple(map(str, feature["names"]))
    return levels


def _with_levels(column: Column, names: tuple[str, ...]) -> Column:
    """Give a ClassLabel its names, if they tell all its numbers apart. -1 is no label."""
    if not names:
        return column
    if pa.types.is_nested(column.cells.type):
        return replace(column, levels=names)
    cells = pc.if_else(pc.less(column.cells, 0), None, column.cells)
    if len({*map(folded, names)}) < len(names) or (pc.max(cells).as_py() or 0) >= len(names):
        return replace(column, cells=cells, is_typed_text=True, is_irregular=True)
    return replace(column, cells=cells, is_typed_text=True, levels=names)


def _cell_texts(column: Column, levels: tuple[str, ...]) -> pa.ChunkedArray:
    """Turn each cell into text, with U+FFFD for what cannot be read."""
    if pa.types.is_nested(column.cells.type):
        return pa.chunked_array(
            [[_nested_text(cell, levels) for cell in column.cells]], pa.string()
        )
    if 0 < len(levels) == len({*map(folded, levels)}):
        names, codes = dict(enumerate(levels)), column.cells.to_pylist()
        texts = ["" if code is None or code < 0 else names.get(code, "\ufffd") for code in codes]
        return pa.chunked_array([texts], pa.string())
    # Of the types that cast to bytes, each may hold some that are not UTF-8.
    with suppress(pa.ArrowNotImplementedError):
        raw = column.cells.cast(pa.binary()).fill_null(b"").to_pylist()
        return pa.chunked_array([[cell.decode(errors="replace") for cell in raw]], pa.string())
    return column.text()


def _nested_text(cell: pa.Scalar, levels: tuple[str, ...]) -> str | None:
    try:
        return json_cells([cell.as_py()], levels)[0].as_py()
    except (ValueError, TypeError, OverflowError):
        return "\ufffd"


def _check_contents(source: Path, files: Sequence[Path]) -> None:
    """Check how many values and bytes the files would unpack to."""
    stored, values, size = sum(file.stat().st_size for file in files), 0, 0
    for file in files:
        metadata = pq.read_metadata(file)
        _check_types(source, metadata.schema.to_arrow_schema().types)
        repeated = []
        for group in range(metadata.num_row_groups):
            for place in range(metadata.num_columns):
                chunk, column = metadata.row_group(group).column(place), metadata.schema[place]
                count, packed = chunk.num_values, chunk.total_uncompressed_size
                values += count
                size += max(packed, count * (column.length or _WIDTHS.get(chunk.physical_type, 4)))
                is_coded = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
                if is_coded and count * packed > _LITTLE:
                    repeated.append((group, column.path, packed))
        check_limit("values", values, str(source), "Use fewer rows or columns.")
        check_bytes(source, size, stored)
        # A text is stored once, however many rows hold it, and no header tells its length.
        with pq.ParquetFile(file, read_dictionary={name for _, name, _ in repeated}) as coded:
            for group, name, packed in repeated:
                columns = coded.read_row_group(group, [name]).columns
                decoded = sum(_text_bytes(chunk) for cells in columns for chunk in cells.chunks)
                check_bytes(source, size := size + max(0, decoded - packed), stored)


def _check_types(source: Path, kinds: Sequence[pa.DataType]) -> None:
    depth = 0
    while kinds:
        check_depth(source, depth := depth + 1)
        kinds = [kind.field(place).type for kind in kinds for place in range(kind.num_fields)]


def _text_bytes(cells: pa.Array) -> int:
    if pa.types.is_dictionary(cells.type):
        return pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
    if pa.types.is_struct(cells.type):
        return sum(map(_text_bytes, cells.flatten()))
    return _text_bytes(cells.values) if hasattr(cells, "values") else 0
