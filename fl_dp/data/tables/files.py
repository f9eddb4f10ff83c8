"""Tables in any format as columns: from one file, or from a folder with a file for each site."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed
from fl_dp.data.source import entries, format_suffix, is_leaf_file, unpacked_name
from fl_dp.data.tables import delimited
from fl_dp.data.tables import excel as workbooks
from fl_dp.data.tables.columns import Column
from fl_dp.data.tables.grids import Grid
from fl_dp.data.tables.json_records import read_records
from fl_dp.data.tables.parquet import PARQUET_SUFFIXES, is_parquet_folder, read_parquet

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


# What programs, editors and authors leave beside their tables.
_CLUTTER = re.compile(
    r"(_|~\$).*|.*(~|\.(md|ya?ml|names|pdf|html))"
    r"|(read_?me|licen[cs]e|notice|changelog|citation|(md5|sha\d+)sums)(\..*)?",
    re.IGNORECASE,
)
_SPLITS = {"train", "training"}, {"test", "testing", "val", "valid", "validation"}


def holds_tables(folder: Path) -> bool:
    return any(map(is_table, _entries(folder)))


def site_tables(folder: Path, others: Sequence[Path] = ()) -> dict[str, Path]:
    """Each site's table by its name, in order. `others`, such as a test set, are no sites."""
    sites: dict[str, tuple[str, Path]] = {}
    passed_over = []
    for entry in _entries(folder):
        if entry.exists() and any(map(entry.samefile, others)):
            continue
        if not is_table(entry):
            passed_over.append(entry.name)
            continue
        # macOS spells accents in file names its own way.
        name = unicodedata.normalize("NFC", table_stem(entry))
        if (twin := sites.setdefault(folded(name), (name, entry))[1]) != entry:
            raise InputError(f"{twin} and {entry} name one site. Remove one, or rename it.")
    if not sites:
        raise InputError(f"{folder} has no table of a known type. Save each site's as CSV.")
    # Hugging Face numbers the shards of each split.
    stems = {re.sub(r"-\d{5}-of-\d{5}.*", "", key) for key in sites}
    if all(names & stems for names in _SPLITS):
        raise InputError(
            f"The tables in {folder} are splits, not sites. Set data.path to the one for "
            "training, and data.test_path to the one for testing."
        )
    if passed_over:
        warnings.warn(
            f"{folder}: no site was made of {listed(passed_over)}, as only tables of a known type "
            "are read.",
            stacklevel=1,
        )
    return dict(sites[key] for key in sorted(sites))


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if not _CLUTTER.fullmatch(entry.name)]
