"""Reads CSV, TSV and their kin: guesses the file's dialect, and has Arrow cut it into columns.

On a node each line is cut by itself instead, and only the header chooses the separator.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median_low

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded
from fl_dp.data.limits import LIMITS, check_empty_cells, check_table_size
from fl_dp.data.source import (
    BLOCK_BYTES,
    Text,
    format_suffix,
    lines_apart,
    read_within_limits,
    reading,
    unpacked,
)
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import Column, DecimalMarkError, lacking_columns, matches
from fl_dp.data.tables.layouts import (
    HEAD_ROWS,
    Grid,
    Record,
    Wanted,
    filled,
    header_in,
    in_batches,
    is_number,
    lacking,
    needed_names,
    reach,
    rows_holding,
)
from fl_dp.data.tables.quotes import (
    csv_rows,
    lines_of,
    plainly_quoted,
    refuse_joined_texts,
    refuse_swallowed_rows,
    tabs_for_spaces,
    unquoted,
    with_doubled_quotes,
)

_SEPARATORS = "\t;,| "
# The separator of a lone column: ASCII's own, which no text has.
_NONE = "\x1f"
_NAME = rb'"(?:[^"\\\r\n]|\\"?|"")*+"'
# R quotes every name. Below a lone one, the first row's name shows the separator.
_R_HEADER = re.compile(
    rb'%b(?:([,;\t| ])%b(?:\1%b)*+[\r\n]|[\r\n]+"\d+"([,;\t| ]))' % (_NAME, _NAME, _NAME)
)
_POINT_NUMBER = r"^[+-]?\d*\.\d+([eE].*)?$"


@dataclass(frozen=True)
class Dialect:
    """How a text file is cut into cells."""

    # A space stands for any run of them.
    separator: str
    # Whether it starts as R's tables do, with every name quoted.
    is_from_r: bool = False
    # Whether it is one text a line, in which no quotation mark joins lines.
    is_by_line: bool = False
    # Whether it has row names and no cell for them in the header.
    has_row_names: bool = False


def read_text(path: Path, config: DataConfig, names: Sequence[str]) -> Grid:
    """Open a text table in the dialect that it seems to have, and find its header."""
    text, names = _utf8(path), config.columns or names
    content, dialect = text.content, guess_dialect(path, text.content, config, names)
    if dialect.is_from_r:
        content = with_doubled_quotes(content, dialect.separator)
    if dialect.separator == " ":
        content, dialect = tabs_for_spaces(content), replace(dialect, separator="\t")
    if not (head := _head(content, dialect.separator)) or not _head(content, ",", 1):
        raise InputError(f"{path} is empty. Give it a header and a row for each example.")
    check_table_size(path, 0, max(len(cells) for _, cells in head))
    header = header_in(head, config, names)
    first = header or (None if names else head[0])
    if first and config.header and _has_row_names(path, content, dialect, head, first):
        # The header, as `head` holds it, gets a cell for them.
        first[1].insert(0, "")
        dialect = replace(dialect, has_row_names=True)
    body = partial(_body, path, text._replace(content=content), dialect, config)
    return Grid(path, head, header, body)


def read_text_rows(path: Path, wanted: Wanted) -> Iterator[list[Column]]:
    """Read a node's file, in which each line is one row whatever it holds."""
    lines = lines_apart(path, wanted.width, limits_bytes=wanted.limits_bytes)
    # Without a header, each line is cut by the first separator that fits it.
    separators, header = _SEPARATORS, list(wanted.unheaded)
    if not header:
        separators, header = _stated_header((line for _, line in lines), wanted.names)
        if absent := lacking(header, wanted.names):
            error = lacking_columns(path, absent, "the schema")
            raise InputError(f"{error} The file must be UTF-8.")
    names, keys = list(map(folded, header)), list(map(folded, wanted.names))
    for name in (name for name in wanted.names if names.count(folded(name)) > 1):
        raise InputError(f"{path} has two columns named {name!r}. Rename one.")
    places, least = [names.index(key) for key in keys], reach(names)

    def chosen(line: str) -> list[str] | None:
        for separator in separators:
            cells = _cut(line, separator)
            if len(cells) >= least and not filled(cells[len(names) :]):
                return [cells[place] for place in places]
        return None

    def is_header(cells: list[str] | None) -> bool:
        # Files that were joined end to end repeat it.
        return cells is not None and folded(cells[-1]) == keys[-1] and [*map(folded, cells)] == keys

    rows = ((number, chosen(line)) for number, line in lines)
    return in_batches(path, wanted, (row for row in rows if not is_header(row[1])))


def first_line_cells(path: Path, needed: Sequence[str]) -> list[str]:
    """Cut a node's first line as `read_text_rows` cuts a header. No later line is looked at."""
    with reading(path, "text"), io.TextIOWrapper(unpacked(path), "latin-1") as file:
        line = file.readline(LIMITS["bytes in one line"]).removesuffix("\n").encode("latin-1")
    return _stated_header([line.decode("utf-8-sig", errors="replace")], needed)[1]


def guess_dialect(path: Path, content: bytes, config: DataConfig, names: Sequence[str]) -> Dialect:
    """Choose the separator by the header where that settles it, and otherwise by the first rows."""
    if config.header and (from_r := _R_HEADER.match(content)):
        return Dialect((from_r[1] or from_r[2]).decode(), is_from_r=True)
    if config.header and (needed := needed_names(config, names)):
        separator, header = _stated_header(filter(str.strip, lines_of(content)), needed)
        # Cut at its spaces, a title could name the columns too.
        if separator != " " and not lacking(header, needed):
            return Dialect(separator)
    heads = {separator: _head(content, separator) for separator in ",;\t|"}
    found = {separator: header_in(head, config, names) for separator, head in heads.items()}
    headers = {separator: row for separator, row in found.items() if row and config.header}
    if _is_lone_text(headers, config, names):
        # The rows are free text, so they have no say in how they are cut.
        has_quoted_header = config.header and content[:1] == b'"'
        is_quoted = has_quoted_header or format_suffix(path) in (".csv", ".tsv")
        return Dialect(_NONE, is_by_line=not is_quoted)
    named = {mark: (-row, filled(cells)) for mark, (row, cells) in headers.items()}
    if config.keeps_rows_apart and (named := {m: n for m, n in named.items() if n[1] > 1}):
        return Dialect(max(named, key=named.__getitem__))
    separator = _likeliest_separator(heads, headers, config, names)
    return Dialect(" " if _is_lined_up(content, heads[separator], config, names) else separator)


def _stated_header(lines: Iterable[str], needed: Sequence[str]) -> tuple[str, list[str]]:
    """Return the separator and cells of the first line that names all that is `needed`.

    No line below it is read. If there is none, return the line that comes nearest.
    """
    nearest: tuple[str, list[str]] = ",", []
    fewest = len(needed)
    for line in islice(lines, HEAD_ROWS):
        for separator in _SEPARATORS:
            cells = _cut(line, separator)[: LIMITS["columns"]]
            if (count := len(lacking(cells, needed))) < fewest:
                nearest, fewest = (separator, cells), count
            if not fewest:
                return nearest
    return nearest


def _is_lone_text(headers: dict[str, Record], config: DataConfig, names: Sequence[str]) -> bool:
    if not (config.text and config.header):
        return bool(config.text) and len(names) == 1
    # A text below the header may hold the column's name too.
    first = min((row for row, _ in headers.values()), default=0)
    widths = {filled(cells) for row, cells in headers.values() if row == first}
    return widths == {1} and not (config.labels or config.texts[1:])


def _likeliest_separator(
    heads: dict[str, list[Record]],
    headers: dict[str, Record],
    config: DataConfig,
    names: Sequence[str],
) -> str:
    """Prefer one that gives a header and rows of its width, or else even rows."""

    def heads_its_rows(mark: str) -> tuple[bool, int, int]:
        # A text that another separator cuts up may have the label's name among its pieces.
        row, header = headers[mark]
        below = (cells for number, cells in heads[mark] if number > row)
        is_even = filled(header) > 1 and all(len(cells) == len(header) for cells in below)
        return is_even, -row * is_even, filled(header)

    def cuts_evenly(mark: str) -> tuple[bool, bool, int, int]:
        rows = [cells for _, cells in heads[mark]]
        width = median_low(list(map(len, rows[-9:])) or [1])
        widths = list(map(len, rows))
        # A header counts as one more row. Without one, a title might pass for it.
        agree = widths.count(width) if config.header and not names else len({*widths[-9:]}) == 1
        # Where it cuts through quoted cells, their marks are left over.
        marks = sum('"' in cell for cells in rows for cell in cells)
        is_decimal = mark == "," and _has_only_decimal_commas(heads[";"][-9:])
        return width == len(names) > 1, width > 1, 0 if is_decimal else agree, -marks

    return max(headers, key=heads_its_rows) if headers else max("\t;,|", key=cuts_evenly)


def _has_only_decimal_commas(rows: Sequence[Record]) -> bool:
    return any(len(cells) > 1 for _, cells in rows) and all(
        is_number(cell) for _, cells in rows for cell in cells if "," in cell
    )


def _is_lined_up(
    content: bytes, head: list[Record], config: DataConfig, names: Sequence[str]
) -> bool:
    """Tell whether spaces separate the cells, as in older sets and R's unquoted tables."""
    if config.text or len(names) == 1 or any(len(cells) > 1 for _, cells in head):
        return False
    if names or not config.header:
        return True
    header, *below = [filled(cells) for _, cells in _head(content, " ")] or [0]
    return header > 1 and bool(below) and median_low(below) - header in (0, 1)


def _has_row_names(
    path: Path, content: bytes, dialect: Dialect, head: list[Record], found: Record
) -> bool:
    """Tell whether each row below the header starts with a name that the header has no cell for.

    It is all rows or none: any row of another width is then refused.
    """
    row, header = found
    below = [cells for number, cells in head if number > row]
    firsts = [cells[0].strip() for cells in below]
    is_even = {len(cells) for cells in below} == {len(header) + 1} and header[0].strip()
    are_unique = len(set(firsts)) == len(firsts) and all(firsts)
    are_quoted = dialect.is_from_r and re.match(rb'[^\r\n]*[\r\n]+"', content) is not None
    counted = sum(
        are_quoted and len(cells) > len(header) and cells[0].strip() == str(number)
        for number, cells in enumerate(below, 1)
    )
    # Rows may also end in a separator, and a few have a note after it.
    overlong = sum(reach(cells) > len(header) for cells in below)
    shows = overlong > len(below) / 2 or (overlong and counted == len(below))
    # Unquoted, the cell that is over may come of a decimal comma.
    if is_even and are_unique and shows and (are_quoted or dialect.separator not in (",", _NONE)):
        return True
    # Or else one row could shift the columns of all the others.
    if counted > len(below) / 2:
        raise InputError(
            f"{path}: its rows have one cell more than the header, and it is not clear whether "
            "the first is a row's name or a value. Give the header a cell for each column. In R, "
            "that is col.names=NA."
        )
    return False


def _utf8(path: Path) -> Text:
    """Read the file, which must be UTF-8, without its byte-order marks."""
    with reading(path, "text"):
        text = read_within_limits(path)
    if text.content.isascii():
        return text
    try:
        text.content.decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    # Files that were joined end to end each bring their own mark.
    mark = codecs.BOM_UTF8
    return text._replace(content=text.content.removeprefix(mark).replace(b"\n" + mark, b"\n"))


def _cut(line: str, separator: str) -> list[str]:
    try:
        return next(csv_rows([line], separator), [])
    except csv.Error:
        return []


def _head(content: bytes, separator: str, most: int = HEAD_ROWS) -> list[Record]:
    """Return the first rows that are not blank."""
    # One cell more than the limit is enough to refuse a row.
    rows = (row[: LIMITS["columns"] + 1] for row in csv_rows(lines_of(content), separator))
    head: list[Record] = []
    with suppress(csv.Error):
        head.extend(islice((record for record in enumerate(rows, 1) if filled(record[1])), most))
    return head


def _body(
    path: Path,
    text: Text,
    dialect: Dialect,
    config: DataConfig,
    start: int,
    header: list[str],
    keeps_blank: bool,
) -> tuple[list[Column], Rows]:
    """Read the columns from the row `start` on, as `Grid.body` does."""
    separator = dialect.separator
    check_table_size(path, text.lines - 1, len(header))
    # A cell that the file holds takes a byte at least.
    check_empty_cells(path, text.lines * len(header) - len(text.content))
    # Otherwise one row's quotation marks could change how the others are read.
    may_be_text = separator == "\t" and not config.keeps_rows_apart and not dialect.has_row_names
    content, quote = (
        (text.content, False)
        if dialect.is_by_line
        else plainly_quoted(path, text.content, separator, may_be_text)
    )
    tidy = text._replace(content=content)
    table, rows = _table(path, tidy, separator, quote, start, header, keeps_blank)
    if config.text and not quote:
        table = pa.table(list(map(unquoted, table.columns)), names=table.column_names)
    columns = [
        Column(name.strip(), cells, path, rows, config.decimal)
        for name, cells in zip(header, table.columns, strict=True)
    ]
    if quote and len(rows) and rows[-1] < text.lines + (content[-1:] not in b"\r\n"):
        if columns[1:]:
            refuse_swallowed_rows(columns, separator)
        else:
            refuse_joined_texts(columns[0], text.content)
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
    """Cut the rows from `start` on with Arrow, and return their numbers too."""
    width, needed = len(header), reach(header)
    keys, uneven = list(map(str, range(width))), []
    evened: dict[int, list[str]] = {}
    faults: list[InputError] = []

    def set_aside(row: pa.csv.InvalidRow) -> str:
        uneven.append(row.number)
        if row.number < start:
            return "skip"
        line = row.text
        cells = (
            next(csv_rows(lines_of(line.encode()), separator), [])
            if quote
            else line.split(separator)
        )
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
    """Drop empty lines, which stand for rows only within a lone column."""
    if not len(rows_holding(columns, [""] * len(columns))):
        return columns, rows
    lines = csv_rows(lines_of(content), separator) if quote else content.splitlines()
    written = [number for number, line in enumerate(lines, 1) if line]
    kept = np.isin(rows, written) if columns[1:] else rows <= written[-1]
    return [column.take(kept) for column in columns], rows[kept]


def _are_decimal_commas(columns: list[Column]) -> bool:
    """Recognise R's write.csv2: no points, and a comma that cannot mark thousands."""
    texts = [column.text() for column in columns]
    return not any(matches(text, _POINT_NUMBER).any() for text in texts) and any(
        matches(text, r"^[+-]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d,\d+[eE][+-]?\d+)$").any()
        for text in texts
    )


def _refuse_ambiguous_points(columns: list[Column]) -> None:
    """Refuse 1.234, which among semicolons is often a thousand and more."""
    finding = None
    for column in columns:
        text = column.text()
        grouped = matches(text, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
        if (matches(text, _POINT_NUMBER) & ~grouped).any():
            return
        if finding is None and grouped.any():
            finding = column.refusal(grouped, "may hold a decimal point or a thousands mark.")
    if finding:
        raise DecimalMarkError(
            finding, "Set data.decimal=point for the first, or data.decimal=comma for the second."
        )
