"""Parquet as pandas, Spark and Hugging Face write it."""

import json
import re
from collections.abc import Sequence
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
from fl_dp.data.keys import folded
from fl_dp.data.limits import check_bytes, check_depth, check_limit, check_table_size
from fl_dp.data.source import entries, reading
from fl_dp.data.tables.columns import Column, wanted_columns
from fl_dp.data.tables.typed import named_keys, typed_columns

_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}
# Text that cannot pass this is not measured.
_LITTLE = 1 << 20


def check_contents(source: Path, files: Sequence[Path]) -> None:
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


PARQUET_SUFFIXES = (".parquet", ".pq")
# The parts of Spark and Dask, Arrow's, and the shards of one split from Hugging Face.
_PART = r"(?:part[-.]\d.*|[0-9a-f]{32}-\d+|(.+)-\d{5}-of-\d{5}.*)\.parquet"


def is_parquet(path: Path) -> bool:
    return is_parquet_folder(path) if path.is_dir() else path.suffix.lower() in PARQUET_SUFFIXES


def is_parquet_folder(folder: Path) -> bool:
    """Whether `folder` holds the parts of one table, perhaps in folders named column=value."""
    inside = _parts(folder)
    if inside and all("=" in entry.name and entry.is_dir() for entry in inside):
        return any(folder.rglob("*.parquet"))
    parts = [re.fullmatch(_PART, entry.name) for entry in inside]
    return all(parts) and len({part[1] for part in parts if part}) == 1


def parquet_schema(path: Path) -> pa.Schema:
    with reading(path, "Parquet"):
        return pq.ParquetDataset(path).schema if path.is_dir() else pq.read_schema(path)


def read_parquet(path: Path, config: DataConfig, names: Sequence[str] = ()) -> list[Column]:
    with reading(path, "Parquet"):
        table = _table(path, rows_apart=False)
        pandas = table.schema.pandas_metadata or {}
        index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
        coded = {
            column["name"]
            for column in pandas.get("columns", ())
            if column["pandas_type"] == "categorical"
        }
        features = _hub_features(table)
    asked = named_keys(config, names)
    table = table.select(
        [
            place
            for place, name in enumerate(table.column_names)
            if folded(name) in asked or not (name in index or name.startswith("__index_level_"))
        ]
    )
    return [
        _with_levels(column, features.get(column.name))
        if column.name not in coded
        else replace(column, is_typed_text=True)
        for column in typed_columns(table, path, config, names)
    ]


def parquet_texts(
    path: Path, needed: Sequence[str], wanter: str, *, rows_apart: bool
) -> list[pa.ChunkedArray]:
    """Each cell by itself. `read_parquet` judges every column by all of its cells."""
    with reading(path, "Parquet"):
        table = _table(path, rows_apart=rows_apart)
        features = _hub_features(table)
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Add the examples.")
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    named = zip(table.column_names, table.columns, strict=True)
    columns = wanted_columns([Column(n.strip(), cells, path) for n, cells in named], needed, wanter)
    return [_cell_texts(column, features.get(column.name)) for column in columns.values()]


def _cell_texts(column: Column, feature: Any) -> pa.ChunkedArray:
    cells = column.cells
    levels = [*map(str, feature.get("names") or ())] if isinstance(feature, dict) else []
    if pa.types.is_integer(cells.type) and 0 < len(levels) == len({*map(folded, levels)}):
        # A ClassLabel's numbers stand for its names, and -1 for no label.
        names, codes = dict(enumerate(levels)), cells.to_pylist()
        texts = ["" if code is None or code < 0 else names.get(code, "\ufffd") for code in codes]
        return pa.chunked_array([texts], pa.string())
    # Of the types that cast to bytes, each may hold some that are not UTF-8.
    with suppress(pa.ArrowNotImplementedError):
        raw = cells.cast(pa.binary()).fill_null(b"").to_pylist()
        return pa.chunked_array([[cell.decode(errors="replace") for cell in raw]], pa.string())
    return column.text()


def _hub_features(table: pa.Table) -> Any:
    hub = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    return hub.get("info", {}).get("features", {})


def _parts(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if not entry.name.startswith("_")]


def _table(path: Path, *, rows_apart: bool) -> pa.Table:
    """With `rows_apart`, a file is held only to the limits that no row's values bear on."""
    if path.is_file():
        with pq.ParquetFile(path) as file:
            check_table_size(path, file.metadata.num_rows, len(file.schema_arrow))
            if not rows_apart:
                check_contents(path, [path])
            return file.read()
    from pyarrow.dataset import dataset, partitioning

    # Arrow would put part.10 before part.2, and read site=007 as 7.
    files = sorted(dataset(path.absolute(), format="parquet").files, key=_counting_order)
    folders = Path(files[0]).relative_to(path.absolute()).parts[:-1]
    keys = pa.schema([(unquote(name.partition("=")[0]), pa.string()) for name in folders])
    parts = dataset(
        files,
        format="parquet",
        partitioning=partitioning(keys, flavor="hive"),
        partition_base_dir=path.absolute().as_posix(),
    )
    check_table_size(path, parts.count_rows(), len(parts.schema))
    check_contents(path, list(map(Path, files)))
    for part in parts.get_fragments():
        # Arrow would drop a column that the first part lacks.
        if extra := set(part.physical_schema.names) - set(parts.schema.names):
            raise ValueError(f"only some parts have the column {min(extra)!r}")
    return parts.to_table()


def _counting_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file)


def _with_levels(column: Column, feature: Any) -> Column:
    """A ClassLabel's numbers stand for its names, and -1 for no label."""
    levels = feature.get("names") if isinstance(feature, dict) else None
    if not levels or not pa.types.is_integer(column.cells.type):
        return column
    cells = pc.if_else(pc.less(column.cells, 0), None, column.cells)
    names = tuple(map(str, levels))
    if len({*map(folded, names)}) < len(names) or (pc.max(cells).as_py() or 0) >= len(names):
        names = ()
    return replace(column, cells=cells, is_typed_text=True, levels=names)
