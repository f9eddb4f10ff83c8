"""A node's table. Whatever one row holds, it stops no reading and changes no other row."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column, joined, matches
from fl_dp.data.fields import MISSING, Choice, encoded
from fl_dp.data.limits import check_table_size
from fl_dp.data.lines import check_size, cut_lines, in_batches
from fl_dp.data.named_columns import wanted_columns
from fl_dp.data.packing import format_suffix
from fl_dp.data.parquet import PARQUET_SUFFIXES, parquet_texts
from fl_dp.data.public_table import PublicTable, publicly_scaled
from fl_dp.data.splits import Rows
from fl_dp.data.table_files import is_table, read_table
from fl_dp.errors import InputError

_NOT_BY_LINE = (*PARQUET_SUFFIXES, ".xlsx", ".xlsm", ".json")


@dataclass(frozen=True)
class LenientTable:
    inputs: NDArray[np.float32]
    # Class indices, or a float32 column for each target, scaled as the schema says.
    targets: NDArray[np.int64 | np.float32]
    # These rows have zeros for inputs and targets.
    unusable: NDArray[np.bool_]
    # Where each row stands in the file.
    rows: Rows


def read_leniently(
    path: Path,
    public: PublicTable,
    *,
    header: bool = True,
    decimal: str | None = None,
    fills: bool = True,
    clamps_targets: bool = True,
    rows_apart: bool = True,
) -> LenientTable:
    """Raises only over the file as a whole. In a text file, each line is one row.

    A row is unusable if it has no label that the schema lists, text for a number, text that is
    not UTF-8, the wrong number of cells, too long a line, or a missing value unless `fills`.
    With `rows_apart` the file's bytes have no limit, as one row could take it past that.
    """
    if not is_table(path):
        raise InputError(f"{path} is not a table of a known type. Save it as CSV.")
    parts = [
        _encoded(path, public, rows, cells, decimal, fills, clamps_targets)
        for rows, cells in _batches(path, public, header, rows_apart)
    ]
    return LenientTable(*map(joined, zip(*parts, strict=True)))


def _batches(
    path: Path, public: PublicTable, header: bool, rows_apart: bool
) -> Iterator[tuple[Rows, list[Any]]]:
    """At least one, with the numbers of its rows and the chunks of each needed column."""
    needed, wanter = _needed(public), f"the schema {public.schema.path}"
    if path.is_file() and format_suffix(path) in PARQUET_SUFFIXES and not names_lists(public):
        texts = parquet_texts(path, needed, wanter, rows_apart=rows_apart)
        check_table_size(path, len(texts[0]), public.width)
        yield np.arange(len(texts[0])) + 1, [text.chunks for text in texts]
    elif path.is_dir() or format_suffix(path) in _NOT_BY_LINE:
        config = DataConfig(
            name="file", header=header, label=list(public.labels), schema=str(public.schema.path)
        )
        read = read_table(path, config, tuple(public.schema.columns))
        check_table_size(path, len(read[0]), public.width)
        columns = list(wanted_columns(read, needed, wanter).values())
        rows = np.arange(len(read[0])) + 1 if read[0].rows is None else read[0].rows
        yield rows, [column.text().chunks for column in columns]
    else:
        check_size(path, public.width, rows_apart=rows_apart)
        for lines in in_batches(cut_lines(path, list(public.schema.columns), needed, header)):
            rows = np.array([number for number, _ in lines], dtype=np.int64)
            yield rows, [[[c[n] if c else "" for _, c in lines]] for n in range(len(needed))]


def _needed(public: PublicTable) -> list[str]:
    return [*(field.name for field in public.fields), *public.labels]


def _encoded(
    path: Path,
    public: PublicTable,
    rows: Rows,
    cells: list[Any],
    decimal: str | None,
    fills: bool,
    clamps_targets: bool,
) -> tuple[NDArray[Any], ...]:
    """The fields of a `LenientTable`."""
    # A last cell of text keeps every column from the parser's quick path, which is chosen by the
    # whole column and takes a few more spellings.
    columns = [
        Column(name, pa.chunked_array([*chunks, ["text"]], pa.string()), path, decimal=decimal)
        for name, chunks in zip(_needed(public), cells, strict=True)
    ]
    features, labels = columns[: len(public.fields)], columns[len(public.fields) :]
    values = [field.read(column) for field, column in zip(public.fields, features, strict=True)]
    label_values = [public.target_values(column.name, column)[:-1] for column in labels]
    unusable = np.asarray(np.isnan(label_values).any(axis=0))
    for field, column, read_values in zip(public.fields, features, values, strict=True):
        if isinstance(field, Choice):
            # Bytes that are not UTF-8 would pass for a category that the schema lacks.
            unfit = matches(column.text(), "\ufffd") | ((read_values == MISSING) & (not fills))
        else:
            unfit = np.isnan(read_values) & ~(column.missing() & fills)
        unusable |= unfit[:-1]
    inputs = encoded(public.fields, values, np.arange(len(rows)))
    targets = public.targets([np.where(unusable, 0, label) for label in label_values])
    if public.target_ranges:
        clamped = len(rows) if clamps_targets else 0
        targets = publicly_scaled(targets, public.target_ranges, clamped, public.normalize)
    if not public.classes:
        with np.errstate(over="ignore"):
            targets = targets.astype(np.float32)
        unusable |= ~np.isfinite(targets).all(axis=1)
    inputs[unusable], targets[unusable] = 0, 0
    return inputs, targets, unusable, rows


def names_lists(public: PublicTable) -> bool:
    """Parquet's lists become columns only if all are of one length."""
    return any("[" in name for name in public.schema.columns)
