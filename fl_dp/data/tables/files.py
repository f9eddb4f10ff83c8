"""Reads a table of any format into columns, for training, nodes and `predict`.

To add a format, write its reader in a file of its own, and give it a line in `FORMATS`.
"""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed
from fl_dp.data.limits import check_table_size
from fl_dp.data.source import entries, format_suffix, is_leaf_file, unpacked_name
from fl_dp.data.tables.columns import Column, wanted_columns
from fl_dp.data.tables.delimited import read_text, read_text_rows
from fl_dp.data.tables.excel import read_workbook
from fl_dp.data.tables.json_records import read_record_rows, read_records
from fl_dp.data.tables.layouts import Grid, Wanted
from fl_dp.data.tables.parquet import is_parquet_folder, read_parquet, read_parquet_rows


class Format(NamedTuple):
    # With their dots, and without that of any compression.
    suffixes: str
    # read(path, config, names) gives the columns, or a `Grid` if the header must still be found.
    # `typed_columns` makes the first from an Arrow table.
    read: Callable[[Path, DataConfig, Sequence[str]], list[Column] | Grid]
    # For a node: the wanted columns as text, in one batch of rows or more. No row's content may
    # raise, or change another row. Without it a node uses `read`, and refuses dp_sgd.
    read_rows: Callable[[Path, Wanted], Iterator[list[Column]]] | None = None


FORMATS = {
    "text": Format(".csv .tsv .txt .tab .data .dat .train .test", read_text, read_text_rows),
    "excel": Format(".xlsx .xlsm", read_workbook),
    "json lines": Format(".jsonl .ndjson", read_records, read_record_rows),
    "json": Format(".json", read_records),
    "parquet": Format(".parquet .pq", read_parquet, read_parquet_rows),
}

# What programs, editors and authors leave beside their tables.
_CLUTTER = re.compile(
    r"(_|~\$).*|.*(~|\.(md|ya?ml|names|pdf|html))"
    r"|(read_?me|licen[cs]e|notice|changelog|citation|(md5|sha\d+)sums)(\..*)?",
    re.IGNORECASE,
)
_SPLITS = {"train", "training"}, {"test", "testing", "val", "valid", "validation"}


def read_table(
    path: Path, config: DataConfig, names: Sequence[str] = (), *, keeps_blank: bool = False
) -> list[Column]:
    """Read the columns of a table, in its order.

    `names` are those that the caller expects. They name the columns under `data.header=false`
    unless `data.columns` does, and otherwise show which row is the header. Parquet and JSON always
    name their own columns, and keep a row that has no values. Text and sheets keep one only with
    `keeps_blank`.
    """
    if config.columns and config.header:
        raise InputError(
            "data.columns names the columns of a file without a header. Add data.header=false, "
            "or leave it out."
        )
    table = FORMATS[format_of(path)].read(path, config, names)
    return table.columns(config, names, keeps_blank) if isinstance(table, Grid) else table


def read_rows(path: Path, config: DataConfig, wanted: Wanted) -> Iterator[list[Column]]:
    """Yield the `wanted` columns of a node's table in batches, by `Format.read_rows` if it can."""
    if not is_table(path):
        raise InputError(f"{path} is not a table of a known type. Save it as CSV.")
    if read := FORMATS[format_of(path)].read_rows:
        yield from read(path, wanted)
    else:
        columns = read_table(path, config, wanted.unheaded or wanted.names)
        check_table_size(path, len(columns[0]), wanted.width)
        yield [*wanted_columns(columns, wanted.names, "the schema").values()]


def first_row(path: Path, config: DataConfig, names: Sequence[str] = ()) -> list[str]:
    """Return the row that holds the label's name or `names`, or else the first example.

    It has a cell for each column, so its length tells whether a file without a header lacks one.
    """
    table = FORMATS[format_of(path)].read(path, config, names)
    return table.first_row(config, names) if isinstance(table, Grid) else [c.name for c in table]


def format_of(path: Path) -> str:
    """Return the key in `FORMATS` that a table's name shows, or "" if there is none."""
    if path.is_dir():
        return "parquet" if is_parquet_folder(path) else ""
    suffix = format_suffix(path)
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes.split()), "")


def is_table(path: Path) -> bool:
    """Tell whether `path` is one table: a file, or the folder of a table written in parts."""
    return bool(format_of(path)) and not is_leaf_file(path)


def table_suffixes() -> list[str]:
    return [suffix for known in FORMATS.values() for suffix in known.suffixes.split()]


def table_stem(path: Path) -> str:
    """Return the name without the suffixes of its format and compression."""
    return Path(unpacked_name(path)).stem if format_suffix(path) in table_suffixes() else path.name


def holds_tables(folder: Path) -> bool:
    return any(map(is_table, _entries(folder)))


def site_tables(folder: Path, others: Sequence[Path] = ()) -> dict[str, Path]:
    """Find each site's table, by name and in order. `others`, such as a test set, are none."""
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
