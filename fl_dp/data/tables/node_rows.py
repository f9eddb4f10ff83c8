"""A node's table. Whatever one row holds, it stops no reading and changes no other row."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded
from fl_dp.data.limits import LIMITS, check_bytes, check_table_size
from fl_dp.data.source import BLOCK_BYTES, format_suffix, reading, unpacked
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import Column, joined, lacking_columns, matches, wanted_columns
from fl_dp.data.tables.delimited import csv_rows
from fl_dp.data.tables.encoding import PublicTable, publicly_scaled
from fl_dp.data.tables.fields import MISSING, Choice, encoded
from fl_dp.data.tables.files import is_table, read_table
from fl_dp.data.tables.grids import HEAD_ROWS, reach
from fl_dp.data.tables.parquet import PARQUET_SUFFIXES, parquet_texts

_SEPARATORS = "\t;,| "
_JSON_LINES = (".jsonl", ".ndjson")
_BATCH_CHARACTERS = 1 << 24

# A line's number and the cells that are needed, or None if it cannot be cut into them.
Line = tuple[int, list[str] | None]


def check_size(path: Path, width: int, *, rows_apart: bool) -> None:
    size, lines, last = 0, 0, b"\n"
    with reading(path, "text"), unpacked(path) as file:
        stored = path.stat().st_size
        while block := file.read(BLOCK_BYTES):
            # Blank lines are no rows, and so must not decide whether the others are read.
            marks = last + block.translate(None, _SEPARATORS.encode())
            ends, last = np.isin(np.frombuffer(marks, np.uint8), (10, 13)), marks[-1:]
            lines += int(np.count_nonzero(ends[:-1] & ~ends[1:]))
            check_table_size(path, lines - 1, width)
            if not rows_apart:
                check_bytes(path, size := size + len(block), stored)


def cut_lines(
    path: Path, columns: Sequence[str], needed: Sequence[str], header: bool
) -> Iterator[Line]:
    """`columns` are those of a file without a `header`."""
    lines, keys = _texts(path), list(map(folded, needed))
    if format_suffix(path) in _JSON_LINES:
        yield from ((number, _record(line, keys)) for number, line in lines)
        return
    names, separators = list(map(folded, columns)), _SEPARATORS
    if header:
        separators, names = _header(path, (line for _, line in islice(lines, HEAD_ROWS)), needed)
    places, width = [names.index(key) for key in keys], reach(names)
    for number, line in lines:
        cuts = (_cut(line, separator) for separator in separators)
        cells = next((cut for cut in cuts if len(cut) >= width and _fits(cut, len(names))), None)
        chosen = None if cells is None else [cells[place] for place in places]
        # Files that were joined end to end repeat the header.
        if chosen is None or folded(chosen[-1]) != keys[-1] or [*map(folded, chosen)] != keys:
            yield number, chosen


def in_batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """So that the file's text is never held whole. The last may be empty."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += sum(len(cell) + 1 for cell in line[1] or [""])
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank. One past the limit is passed over in pieces, and is empty."""
    limit, mark = LIMITS["bytes in one line"], codecs.BOM_UTF8
    # In Latin-1 a character is a byte.
    with reading(path, "text"), io.TextIOWrapper(unpacked(path), "latin-1") as file:
        pieces = iter(partial(file.readline, limit + 1), "")
        for number, piece in enumerate(pieces, 1):
            line = piece.removesuffix("\n").encode("latin-1")
            if len(line) > limit:
                next((rest for rest in pieces if rest.endswith("\n")), None)
                yield number, ""
            elif (line := line.removeprefix(mark * (number == 1))).strip(_SEPARATORS.encode()):
                yield number, line.decode(errors="replace")


def _fits(cells: list[str], width: int) -> bool:
    return not "".join(cells[width:]).strip()


def _header(path: Path, lines: Iterable[str], needed: Sequence[str]) -> tuple[str, list[str]]:
    """The first line that names every column, so that no row below it has a say."""
    fewest = list(needed)
    for line in lines:
        for separator in _SEPARATORS:
            names = list(map(folded, _cut(line, separator)[: LIMITS["columns"]]))
            lacking = [name for name in needed if folded(name) not in names]
            if not lacking:
                for name in (name for name in needed if names.count(folded(name)) > 1):
                    raise InputError(f"{path} has two columns named {name!r}. Rename one.")
                return separator, names
            fewest = min(fewest, lacking, key=len)
    raise InputError(f"{lacking_columns(path, fewest, 'the schema')} The file must be UTF-8.")


def _cut(line: str, separator: str) -> list[str]:
    try:
        return next(csv_rows([line], separator))
    except csv.Error:
        return []


def _record(line: str, keys: Sequence[str]) -> list[str] | None:
    try:
        record = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
        cells = {folded(key): value for key, value in record.items() if value is not None}
        return [str(cells.get(key, "")).encode(errors="replace").decode() for key in keys]
    except (ValueError, AttributeError, RecursionError):
        return None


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
