"""Quotation marks in text tables: reads them, and refuses stray ones that would join rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_dp.base.errors import InputError
from fl_dp.data.keys import shown
from fl_dp.data.limits import LIMITS
from fl_dp.data.tables.columns import MISSING_MARKERS, Column, matches
from fl_dp.data.tables.layouts import is_number

_DOUBLED = rb'"(?:[^"]++|"")*+"'
_ESCAPED = rb'"(?:[^"\\]++|\\"|\\)*"'
# A column with more different numbers may hold any other.
_FEW_VALUES = 20
# A text with so many times the lines of any other is taken for several rows.
_MANY_TIMES = 10
# The lines of a lone column, as a CSV writer leaves them: no mark stands outside a quoted cell.
_WRITTEN = r'^(("([^"]|"")*"|[^"\r\n]*)([\r\n]|$))*$'
_ALL_QUOTED = r'^("[^"]*"|[\r\n])*$'


def csv_rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    # The module has one limit for the whole process, which is left no lower than it was.
    csv.field_size_limit(max(csv.field_size_limit(), LIMITS["bytes in one line"]))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def lines_of(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def plainly_quoted(
    path: Path, content: bytes, separator: str, may_be_text: bool
) -> tuple[bytes, str | bool]:
    """Return content that Arrow can cut, and its quotation mark, or False for none.

    A misplaced mark, which Arrow would pass over, is refused unless the marks `may_be_text`.
    """
    if b'"' not in content or (may_be_text and _leaves_quotes_open(content)):
        return content, False
    ends = f"{separator}\r\n"
    cell = f'("([^"]|"")*"| *([^ "{ends}][^{ends}]*)?)'
    quoted = memoryview(content)[: content.rindex(b'"') + 2]
    if _is_match(quoted, f"^({cell}[{ends}])*{cell}$"):
        return content, '"'
    tidy, row = io.StringIO(), 0
    try:
        for cells in csv_rows(lines_of(content), separator, strict=True):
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
    """Strip the marks of each wholly quoted cell, so that a stray one changes no other cell."""
    inside = pc.replace_substring_regex(cells, '^ *"(.*)"$', r"\1")
    is_quoted = pc.match_substring_regex(cells, '^ *"([^"]|"")*"$')
    return pc.if_else(is_quoted, pc.replace_substring(inside, '""', '"'), cells)


def with_doubled_quotes(content: bytes, separator: str) -> bytes:
    """Double the marks that R's write.table escapes with a backslash, cell by cell."""
    if b'\\"' not in content:
        return content
    ends = rb"[^%b\r\n]" % separator.encode()
    return re.sub(
        rb"(?<!%b)(?:(%b)|%b)(?!%b)" % (ends, _ESCAPED, _DOUBLED, ends),
        lambda cell: cell[1][:-1].replace(b'\\"', b'""') + b'"' if cell[1] else cell[0],
        content,
    )


def tabs_for_spaces(content: bytes) -> bytes:
    """Replace each run of spaces between cells, and not within a quoted one, by a tab."""
    gap = rb"(?<=\S) +(?=\S)"
    if b'"' not in content:
        return re.sub(gap, b"\t", content)
    return re.sub(rb"(?<!\S)(%b)(?!\S)|%b" % (_DOUBLED, gap), lambda m: m[1] or b"\t", content)


def refuse_swallowed_rows(columns: Sequence[Column], separator: str) -> None:
    """Refuse a cell whose lines look like rows, as two stray marks would make."""

    @cache
    def values(place: int) -> set[str]:
        return {*columns[place].distinct[0].to_pylist(), *MISSING_MARKERS}

    has_numbers = cache(lambda place: columns[place].has_number())

    def fits(place: int, cell: str, lines: int) -> bool:
        # A line of real text may well end in a year, which a column of few values tells apart.
        is_open = lines > 2 or len(columns[place].distinct[0]) > _FEW_VALUES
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
        counts = [rows_in(text, place) for text in texts]
        # Among real texts of several lines, one of two lines may look so by chance.
        for position, count in zip(broken, counts, strict=True):
            if count > 2 or (count and all(counts)):
                raise _swallowed(column, int(position), count)


def refuse_joined_texts(column: Column, content: bytes) -> None:
    """Refuse a text of several lines in a lone column, unless the file shows that it is meant.

    A line that starts with a mark and a later one that ends with a mark are valid CSV for one text.
    One row can make no more than one such text, so there must be a second and no stray mark,
    or else every line must be quoted.
    """
    broken = np.flatnonzero(matches(column.cells.fill_null(""), "[\r\n]"))
    counts = [len(text.splitlines()) for text in column.cells.take(broken).to_pylist()]
    if not counts:
        return
    is_meant = _is_match(content, _WRITTEN if counts[1:] else _ALL_QUOTED)
    if not is_meant or max(counts) > _MANY_TIMES * sorted([1, *counts])[-2]:
        error = _swallowed(column, int(broken[np.argmax(counts)]), max(counts))
        raise error if counts[1:] else InputError(f"{error} Quoting every line serves too.")


def _swallowed(column: Column, position: int, lines: int) -> InputError:
    return InputError(
        f"{column.path}, row {column.row(position)}, column {shown(column.name)}: a quotation mark "
        f"opens a cell that takes in {lines:,} lines, which look like rows. Delete the stray "
        "marks. If that is one text, save the table as JSON Lines or Parquet."
    )


def _is_match(content: bytes | memoryview, pattern: str) -> bool:
    """Match with Arrow's engine, which needs no stack for a whole file."""
    return bool(matches(pa.chunked_array([[content]], pa.large_binary()), pattern)[0])


def _leaves_quotes_open(content: bytes) -> bool:
    """Tell whether each line is a whole row of a TSV, and one leaves a mark open."""
    lines = [line for line in content.splitlines() if line.strip()]
    return len({line.count(b"\t") for line in lines}) == 1 and any(
        line.count(b'"') % 2 and (line.startswith(b'"') or b'\t"' in line) for line in lines
    )
