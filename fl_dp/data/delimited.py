"""CSV, TSV and their kin, cut into columns of text by Arrow."""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column, DecimalMarkError, matches
from fl_dp.data.dialects import Dialect, dialect_of
from fl_dp.data.grids import Grid, filled, reach, rows_holding
from fl_dp.data.limits import LIMITS, check_empty_cells, check_table_size
from fl_dp.data.packing import BLOCK_BYTES, Text, read_within_limits
from fl_dp.data.quoting import plainly_quoted, records, refuse_swallowed_rows, unquoted
from fl_dp.data.source import reading
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError


def open_grid(path: Path, config: DataConfig, names: Sequence[str]) -> Grid:
    text = _text(path)
    content, dialect = dialect_of(path, text.content, config, names)
    body = partial(_body, path, text._replace(content=content), dialect, config)
    return Grid(path, dialect.head, body)


def _text(path: Path) -> Text:
    with reading(path, "text"):
        text = read_within_limits(path)
    whole = text.content.removeprefix(codecs.BOM_UTF8)
    try:
        if not whole.isascii():
            whole.decode()
            # Files that were joined end to end each bring their own.
            whole = whole.replace(b"\n" + codecs.BOM_UTF8, b"\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    return text._replace(content=whole)


def _body(
    path: Path,
    text: Text,
    dialect: Dialect,
    config: DataConfig,
    start: int,
    header: list[str],
    keeps_blank: bool,
) -> tuple[list[Column], Rows]:
    separator = dialect.separator
    check_table_size(path, text.lines - 1, len(header))
    # A cell that the file holds takes a byte at least.
    check_empty_cells(path, text.lines * len(header) - len(text.content))
    # Under a schema, one row's quotation marks must not change how the others are read.
    may_be_text = separator == "\t" and config.schema is None and not dialect.has_row_names
    content, quote = (
        (text.content, False)
        if dialect.is_by_line
        else plainly_quoted(path, text.content, separator, may_be_text)
    )
    text = text._replace(content=content)
    table, rows = _table(path, text, separator, quote, start, header, keeps_blank)
    # A run of an earlier version must find the texts that it was trained on.
    if config.text and not quote and not config.stratify:
        table = pa.table(list(map(unquoted, table.columns)), names=table.column_names)
    columns = [
        Column(name.strip(), cells, path, rows, config.decimal)
        for name, cells in zip(header, table.columns, strict=True)
    ]
    if quote and len(rows) and rows[-1] < text.lines + (content[-1:] not in b"\r\n"):
        refuse_swallowed_rows(columns, separator)
    if keeps_blank:
        columns, rows = _without_empty_lines(columns, rows, content, separator, quote)
    if dialect.is_from_r and not header[0]:
        # R's row names may look like fractions: a row that is drawn twice is 3 and 3.1.
        columns[0] = replace(columns[0], is_typed_text=True)
    if separator == ";" and config.decimal is None:
        _refuse_ambiguous_points(columns)
        if dialect.is_from_r and _are_decimal_commas(columns[not header[0] :]):
            columns = [replace(column, has_decimal_commas=True) for column in columns]
    return columns, rows


def _table(
    path: Path,
    text: Text,
    separator: str,
    quote: str | bool,
    start: int,
    header: list[str],
    keeps_blank: bool,
) -> tuple[pa.Table, Rows]:
    """The rows from `start` on, and their numbers."""
    width, needed = len(header), reach(header)
    keys, uneven = list(map(str, range(width))), []
    evened: dict[int, list[str]] = {}
    faults: list[InputError] = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        uneven.append(row.number)
        if row.number < start:
            return "skip"
        line = row.text
        cells = next(records(line.encode(), separator), []) if quote else line.split(separator)
        # A row may differ from the header by blank cells at its end.
        if "".join(cells[width:]).strip() or (len(cells) < needed and filled(cells)):
            faults.append(_misfit(path, row.number, len(cells), width, separator))
            return "error"
        if filled(cells[:width]) or (keeps_blank and len(cells) > 1):
            evened[row.number] = (cells + [""] * width)[:width]
        return "skip"

    # Small blocks stay in the cache, but each must hold a whole row, which quotes may prolong.
    longest = LIMITS["bytes in one line"] if quote else text.longest
    block = max(BLOCK_BYTES, 256 * len(text.content) // max(text.lines, 1), longest + 2)
    with reading(path, "a table"):
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(text.content),
                # Arrow numbers the rows only on one thread.
                pa.csv.ReadOptions(
                    use_threads=False, block_size=min(block, 1 << 30), column_names=keys
                ),
                pa.csv.ParseOptions(
                    delimiter=separator,
                    quote_char=quote,
                    newlines_in_values=bool(quote),
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(keys, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            if "straddling" in str(error):
                faults.append(
                    InputError(
                        f"{path} has a quoted cell that takes its row past the limit of "
                        f"{LIMITS['bytes in one line']:,} bytes. Shorten it, or look for a stray "
                        "quotation mark."
                    )
                )
            raise (faults[0] if faults else error) from None
    rows = np.delete(np.arange(len(table) + len(uneven) + 1), [0, *uneven])
    table, rows = table[np.searchsorted(rows, start) :], rows[rows >= start]
    if evened:
        more = pa.table(list(map(list, zip(*evened.values(), strict=True))), names=keys)
        rows = np.concatenate([rows, list(evened)])
        table, rows = pa.concat_tables([table, more]).take(rows.argsort()), np.sort(rows)
    return table, rows


def _misfit(path: Path, row: int, cells: int, width: int, separator: str) -> InputError:
    names = " If the first cell is the row's name, give it one in the header too."
    return InputError(
        f"{path}, row {row}, has {cells} cells, but the table has {width} columns. Give each row "
        f"a cell for each column, quote cells that hold {separator!r}, and delete notes among the "
        f"rows.{names * (cells == width + 1)}"
    )


def _without_empty_lines(
    columns: list[Column], rows: Rows, content: bytes, separator: str, quote: str | bool
) -> tuple[list[Column], Rows]:
    """Arrow reads one as a row of empty cells, which it is only within a lone column."""
    if not len(rows_holding(columns, [""] * len(columns))):
        return columns, rows
    lines = records(content, separator) if quote else content.splitlines()
    written = [number for number, line in enumerate(lines, 1) if line]
    kept = np.isin(rows, written) if columns[1:] else rows <= written[-1]
    return [column.take(kept) for column in columns], rows[kept]


def _are_decimal_commas(columns: list[Column]) -> bool:
    """As R's write.csv2 has them: no number has a point, and some comma cannot mark thousands."""
    texts = [column.text() for column in columns]
    return not any(matches(text, r"^[+-]?\d*\.\d+([eE].*)?$").any() for text in texts) and any(
        matches(text, r"^[+-]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d,\d+[eE][+-]?\d+)$").any()
        for text in texts
    )


def _refuse_ambiguous_points(columns: list[Column]) -> None:
    """Where semicolons are the custom, 1.234 is often a thousand and more."""
    doubt = None
    for column in columns:
        text = column.text()
        grouped = matches(text, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        if (matches(text, r"^[+-]?\d*\.\d+([eE].*)?$") & ~grouped).any():
            return
        if doubt is None and grouped.any():
            doubt = column.refusal(grouped, "may hold a decimal point or a thousands mark.")
    if doubt:
        raise DecimalMarkError(
            doubt, "Set data.decimal=point for the first, or data.decimal=comma for the second."
        )
