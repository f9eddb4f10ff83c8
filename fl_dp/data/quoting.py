"""Quotation marks in a text table: those that enclose a cell, and those that are astray."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_dp.data.columns import MISSING_MARKERS, Column, matches
from fl_dp.data.grids import is_number
from fl_dp.data.keys import shown
from fl_dp.data.limits import LIMITS
from fl_dp.errors import InputError

_DOUBLED = rb'"(?:[^"]++|"")*+"'
_ESCAPED = rb'"(?:[^"\\]++|\\"|\\)*"'
# A column with more different numbers may hold any other.
_FEW_VALUES = 20
_MANY_TIMES = 10


def csv_rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    # The module has one limit for the whole process, which is left no lower than it was.
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes in one line"]))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def records(content: bytes, separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    return csv_rows(text, separator, strict=strict)


def with_doubled_marks(content: bytes, separator: str) -> bytes:
    """R's write.table escapes a mark as \\". Each cell is judged by itself."""
    if b'\\"' not in content:
        return content
    ends = rb"[^%b\r\n]" % separator.encode()
    return re.sub(
        rb"(?<!%b)(?:(%b)|%b)(?!%b)" % (ends, _ESCAPED, _DOUBLED, ends),
        lambda cell: cell[1][:-1].replace(b'\\"', b'""') + b'"' if cell[1] else cell[0],
        content,
    )


def tabs_for_spaces(content: bytes) -> bytes:
    """Between the cells, and not within a quoted one."""
    gap = rb"(?<=\S) +(?=\S)"
    if b'"' not in content:
        return re.sub(gap, b"\t", content)
    return re.sub(rb"(?<!\S)(%b)(?!\S)|%b" % (_DOUBLED, gap), lambda m: m[1] or b"\t", content)


def plainly_quoted(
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
        for cells in records(content, separator, strict=True):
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


def unquoted(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """As if the file were read as quoted, so that one row's stray mark changes no other's text."""
    inside = pc.replace_substring_regex(cells, '^ *"(.*)"$', r"\1")
    is_quoted = pc.match_substring_regex(cells, '^ *"([^"]|"")*"$')
    return pc.if_else(is_quoted, pc.replace_substring(inside, '""', '"'), cells)


def refuse_swallowed_rows(columns: Sequence[Column], separator: str) -> None:
    """Two stray marks make one valid cell of all the rows between them."""

    @cache
    def values(place: int) -> set[str]:
        return {*columns[place].distinct()[0].to_pylist(), *MISSING_MARKERS}

    has_numbers = cache(lambda place: columns[place].has_number())

    def fits(place: int, cell: str, lines: int) -> bool:
        # A line of real text may well end in a year, which a column of few values tells apart.
        is_open = lines > 2 or len(columns[place].distinct()[0]) > _FEW_VALUES
        return cell.strip() in values(place) or (is_open and has_numbers(place) and is_number(cell))

    def rows_in(text: str, place: int) -> int:
        """How many rows the cell's lines would make without its marks, if nearly all would."""
        width = len(columns)
        around = separator * place + text + separator * (width - 1 - place)
        lines = re.split("[\r\n]+", around)
        rows = [line.split(separator) for line in lines if line.count(separator) == width - 1]
        if len(rows) < 0.75 * len(lines):
            return 0
        found = [(n, c) for row in rows for n, c in enumerate(row) if n != place and c.strip()]
        fitting = sum(fits(n, cell, len(rows)) for n, cell in found)
        return len(rows) * (0 < len(found) <= 2 * fitting)

    for place, column in enumerate(columns):
        broken = np.flatnonzero(matches(column.cells.fill_null(""), "[\r\n]"))
        texts = column.cells.take(broken).to_pylist()
        counts = [rows_in(text, place) for text in texts] if columns[1:] else _outliers(texts)
        # Among real texts of several lines, one of two lines may look so by chance.
        for position, count in zip(broken, counts, strict=True):
            if count > 2 or (count and all(counts)):
                assert column.rows is not None
                raise InputError(
                    f"{column.path}, row {column.rows[position]}, column {shown(column.name)}: a "
                    f"quotation mark opens a cell that takes in {count:,} lines, which look like "
                    "rows. Delete the stray marks. If that is one text, save the table as JSON "
                    "Lines or Parquet."
                )


def _outliers(texts: list[str]) -> list[int]:
    """In a lone column any line could be a row. So count those of a text that has far the most."""
    counts = [len(text.splitlines()) for text in texts]
    second = sorted([1, 1, *counts])[-2]
    return [count * (count > _MANY_TIMES * second) for count in counts]


def _leaves_quotes_open(content: bytes) -> bool:
    """Whether each line is a whole row, so that a quotation which runs on would swallow some."""
    lines = [line for line in content.splitlines() if line.strip()]
    return len({line.count(b"\t") for line in lines}) == 1 and any(
        line.count(b'"') % 2 and (line.startswith(b'"') or b'\t"' in line) for line in lines
    )
