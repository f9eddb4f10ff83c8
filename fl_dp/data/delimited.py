"""CSV, TSV and their kin, cut into columns of text by Arrow."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median_low

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column, DecimalMarkError, matches
from fl_dp.data.grids import Grid, Record, filled, head_of, header_in, reach, text_columns
from fl_dp.data.limits import check_table_size
from fl_dp.data.packing import unpacked
from fl_dp.data.source import reading
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError

_BLOCK_BYTES = 1 << 20


def open_grid(path: Path, config: DataConfig, names: Sequence[str]) -> Grid:
    content, lines = _content(path)
    heads = {separator: _head(content, separator) for separator in ",;\t|"}
    if not heads[","]:
        raise InputError(f"{path} is empty. Give it a header and a row for each example.")
    separator = _separator(heads, config, config.columns or names)
    uncut = all(len(cells) == 1 for _, cells in heads[separator])
    if (
        uncut
        and not config.text
        and len(config.columns or names) != 1
        and (names or not config.header)
    ):
        # Older sets line their columns up with spaces.
        content, separator = re.sub(rb"(?<=\S) +(?=\S)", b"\t", content), "\t"
    body = partial(_body, path, content, lines, separator, config)
    return Grid(path, _head(content, separator), body)


def _content(path: Path) -> tuple[bytes, int]:
    """Counting lines is far quicker than parsing them, so a huge file is refused at once."""
    content, lines = io.BytesIO(), 0
    with reading(path, "text"), unpacked(path) as file:
        while block := file.read(_BLOCK_BYTES):
            content.write(block)
            feeds = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            lines += feeds or block.count(b"\r")
            check_table_size(path, lines - 1, 1)
    whole = content.getvalue().removeprefix(codecs.BOM_UTF8)
    try:
        if not whole.isascii():
            whole.decode()
            # Files that were joined end to end each bring their own.
            whole = whole.replace(b"\n" + codecs.BOM_UTF8, b"\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    return whole, lines


def _records(content: bytes, separator: str, strict: bool = False) -> Iterator[list[str]]:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    return csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)


def _head(content: bytes, separator: str) -> list[Record]:
    head: list[Record] = []
    with suppress(csv.Error):
        head.extend(head_of(_records(content, separator)))
    return head


def _separator(heads: dict[str, list[Record]], config: DataConfig, names: Sequence[str]) -> str:
    """The one under which the header is widest, or else one that cuts most rows."""
    found = {mark: header_in(head, config, names) for mark, head in heads.items()}
    headers = {mark: filled(record[1]) for mark, record in found.items() if record}
    if config.text and max(headers.values() if config.header else [len(names)], default=0) == 1:
        # A lone column of text has no separator, so take one that leaves its rows whole.
        return min(heads, key=lambda mark: sum(len(cells) for _, cells in heads[mark]))
    if headers and config.header:
        return max(headers, key=headers.__getitem__)
    widths = {mark: median_low([len(c) for _, c in heads[mark][-9:]] or [1]) for mark in "\t;,|"}
    # Commas come after semicolons, as they may be decimal commas.
    return max(widths, key=lambda mark: (widths[mark] == len(names) > 1, widths[mark] > 1))


def _body(
    path: Path,
    content: bytes,
    lines: int,
    separator: str,
    config: DataConfig,
    start: int,
    header: list[str],
) -> tuple[list[Column], Rows]:
    width = len(header)
    check_table_size(path, lines - 1, width)
    # Under a schema, one row's quotation marks must not change how the others are read.
    may_be_text = separator == "\t" and config.schema is None
    content, quote = _plainly_quoted(path, content, separator, may_be_text)
    keys, uneven = list(map(str, range(width))), {}

    # Small blocks stay in the cache, but each must hold whole rows.
    block = min(max(_BLOCK_BYTES, 256 * len(content) // max(lines, 1)), 1 << 30)

    def set_aside(row: pa.csv.InvalidRow) -> str:
        uneven[row.number] = row.text
        return "skip"

    with reading(path, "a table"):
        table = pa.csv.read_csv(
            pa.BufferReader(content),
            # Arrow numbers the rows only on one thread.
            pa.csv.ReadOptions(use_threads=False, block_size=block, column_names=keys),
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
    rows = np.delete(np.arange(len(table) + len(uneven) + 1), [0, *uneven])
    table, rows = table[np.searchsorted(rows, start) :], rows[rows >= start]
    # A row may differ from the header by blank cells at its end.
    evened, needed = {}, reach(header)
    for row, text in uneven.items():
        with reading(path, "a table"):
            cells = next(_records(text.encode(), separator), []) if quote else text.split(separator)
        if row >= start and filled(cells):
            if len(cells) < needed or filled(cells[width:]):
                raise InputError(
                    f"{path}, row {row}, has {len(cells)} cells, but the table has {width} "
                    f"columns. Give each row a cell for each column, quote cells that hold "
                    f"{separator!r}, and delete notes among the rows."
                )
            evened[row] = (cells + [""] * width)[:width]
    if evened:
        more = pa.table(list(map(list, zip(*evened.values(), strict=True))), names=keys)
        rows = np.concatenate([rows, list(evened)])
        table, rows = pa.concat_tables([table, more]).take(rows.argsort()), np.sort(rows)
    # A run of an earlier version must find the texts that it was trained on.
    if config.text and not quote and not config.stratify:
        table = pa.table(list(map(_unquoted, table.columns)), names=keys)
    columns = text_columns(table, header, path, rows, config.decimal)
    if separator == ";" and config.decimal is None:
        _refuse_ambiguous_points(columns)
    return columns, rows


def _plainly_quoted(
    path: Path, content: bytes, separator: str, may_be_text: bool
) -> tuple[bytes, str | bool]:
    """The content and its quotation mark. Arrow would pass over a misplaced one in silence."""
    if b'"' not in content or (may_be_text and _leaves_quotes_open(content)):
        return content, False
    ends = f"{separator}\r\n"
    cell = f'("([^"]|"")*"| *([^ "{ends}][^{ends}]*)?)'
    quoted = memoryview(content)[: content.rindex(b'"') + 2]
    if matches(pa.chunked_array([[quoted]], pa.large_binary()), f"^({cell}[{ends}])*{cell}$")[0]:
        return content, '"'
    tidy, row = io.StringIO(), 0
    try:
        for cells in _records(content, separator, strict=True):
            csv.writer(tidy, delimiter=separator).writerow(cells)
            row += 1
    except csv.Error as error:
        if may_be_text:
            # Most writers of TSV never quote, so that the marks are part of the text.
            return content, False
        raise InputError(
            f"{path}, row {row + 1}: {error}. Look for a quotation mark that is out of place or "
            "never closed."
        ) from None
    return tidy.getvalue().encode(), '"'


def _unquoted(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """As if the file were read as quoted, so that one row's stray mark changes no other's text."""
    inside = pc.replace_substring_regex(cells, '^ *"(.*)"$', r"\1")
    is_quoted = pc.match_substring_regex(cells, '^ *"([^"]|"")*"$')
    return pc.if_else(is_quoted, pc.replace_substring(inside, '""', '"'), cells)


def _leaves_quotes_open(content: bytes) -> bool:
    """Whether each line is a whole row, so that a quotation which runs on would swallow some."""
    lines = [line for line in content.splitlines() if line.strip()]
    return len({line.count(b"\t") for line in lines}) == 1 and any(
        line.count(b'"') % 2 and (line.startswith(b'"') or b'\t"' in line) for line in lines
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
