"""Tables in any format, as columns."""

from collections.abc import Sequence
from pathlib import Path

from fl_dp.config.schema import DataConfig
from fl_dp.data import delimited, workbooks
from fl_dp.data.columns import Column
from fl_dp.data.grids import Grid
from fl_dp.data.packing import format_suffix, is_leaf_file, unpacked_name
from fl_dp.data.parquet import PARQUET_SUFFIXES, is_parquet_folder, read_parquet
from fl_dp.data.records import read_records
from fl_dp.errors import InputError

_TEXT = (".csv", ".tsv", ".txt", ".tab", ".data", ".dat", ".train", ".test")
_WORKBOOKS = (".xlsx", ".xlsm")
_JSON = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*_TEXT, *_WORKBOOKS, *_JSON, *PARQUET_SUFFIXES)


def is_table(path: Path) -> bool:
    """Whether `path` is one table: a file, or the folder of a table written in parts."""
    if path.is_dir():
        return is_parquet_folder(path)
    return format_suffix(path) in TABLE_SUFFIXES and not is_leaf_file(path)


def table_stem(path: Path) -> str:
    """The name without the suffixes of its format and compression."""
    return Path(unpacked_name(path)).stem if format_suffix(path) in TABLE_SUFFIXES else path.name


def read_table(
    path: Path, config: DataConfig, names: Sequence[str] = (), *, keeps_blank: bool = False
) -> list[Column]:
    """The columns of a table, in its order.

    `names` are those that the caller expects. They name the columns under `data.header=false`
    unless `data.columns` does, and otherwise show which row is the header if the label is absent.
    Parquet and JSON always name their own columns, and keep a row that has no values. Text and
    sheets keep one only with `keeps_blank`.
    """
    if config.columns and config.header:
        raise InputError(
            "data.columns names the columns of a file without a header. Add data.header=false, "
            "or leave it out."
        )
    if grid := _grid(path, config, names):
        return grid.columns(config, names, keeps_blank)
    read = read_records if format_suffix(path) in _JSON and path.is_file() else read_parquet
    return read(path, config, names)


def first_row(path: Path, config: DataConfig, names: Sequence[str] = ()) -> list[str]:
    """The row that holds the label's name or `names`, or failing that the first below any title.

    It has a cell for each column, so its length tells whether a file without a header lacks one.
    """
    if grid := _grid(path, config, names):
        return grid.first_row(config, names)
    return [column.name for column in read_table(path, config, names)]


def _grid(path: Path, config: DataConfig, names: Sequence[str]) -> Grid | None:
    if path.is_dir() or format_suffix(path) in (*_JSON, *PARQUET_SUFFIXES):
        return None
    module = workbooks if format_suffix(path) in _WORKBOOKS else delimited
    grid: Grid = module.open_grid(path, config, names)
    return grid
