"""CSV, TSV and their kin, cut into columns of text by Arrow."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import median_low

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import shown
from fl_dp.data.limits import LIMITS, check_empty_cells, check_table_size
from fl_dp.data.source import BLOCK_BYTES, Text, format_suffix, read_within_limits, reading
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import MISSING_MARKERS, Column, DecimalMarkError, matches
from fl_dp.data.tables.grids import (
    Grid,
    Record,
    filled,
    head_of,
    header_in,
    is_number,
    reach,
    rows_holding,
)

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


# The separator of a lone column: ASCII's own, which no text has.
_NONE = "\x1f"
_NAME = rb'"(?:[^"\\\r\n]|\\"?|"")*+"'
# R quotes every name. Below a lone one, the first row's name shows the separator.
_R_HEADER = re.compile(
    rb'%b(?:([,;\t| ])%b(?:\1%b)*+[\r\n]|[\r\n]+"\d+"([,;\t| ]))' % (_NAME, _NAME, _NAME)
)


@dataclass(frozen=True)
class Dialect:
    separator: str
    # The first rows that are not blank. The header has a cell for any row names.
    head: list[Record]
    # Whether it starts as R's tables do, with every name quoted.
    is_from_r: bool
    # Whether it has row names and no cell for them in the header.
    has_row_names: bool
    # Whether it is one text a line, in which no quotation mark joins lines.
    is_by_line: bool = False


def dialect_of(
    path: Path, content: bytes, config: DataConfig, names: Sequence[str]
) -> tuple[bytes, Dialect]:
    """The content comes back with tabs for separating spaces, and with doubled quotation marks."""
    names = config.columns or names
    from_r = _R_HEADER.match(content) if config.header else None
    stated = (from_r[1] or from_r[2]).decode() if from_r else None
    if stated:
        content = with_doubled_marks(content, stated)
    heads = {separator: _head(content, separator) for separator in ",;\t|"}
    if not heads[","]:
        raise InputError(f"{path} is empty. Give it a header and a row for each example.")
    is_lone = not stated and _is_lone_text(heads, config, names)
    if is_lone and config.stratify:
        # A run of an earlier version must find the texts that it was trained on.
        stated = min(heads, key=lambda mark: sum(len(cells) for _, cells in heads[mark]))
    elif is_lone:
        # The rows are free text, so they have no say in how they are cut.
        is_quoted = format_suffix(path) in (".csv", ".tsv") or (
            config.header and content[:1] == b'"'
        )
        return content, Dialect(_NONE, _head(content, _NONE), False, False, not is_quoted)
    separator = stated or _separator(heads, config, names)
    if separator == " " or _is_lined_up(content, heads[separator], config, names):
        content, separator = tabs_for_spaces(content), "\t"
    head = _head(content, separator)
    check_table_size(path, 0, max((len(cells) for _, cells in head), default=0))
    named = _with_row_names(path, content, head, separator, config, names, bool(from_r))
    return content, Dialect(separator, named or head, bool(from_r), bool(named))


def _head(content: bytes, separator: str) -> list[Record]:
    head: list[Record] = []
    with suppress(csv.Error):
        # One cell more than the limit is enough to refuse a row.
        head.extend(head_of(row[: LIMITS["columns"] + 1] for row in records(content, separator)))
    return head


def _is_lone_text(heads: dict[str, list[Record]], config: DataConfig, names: Sequence[str]) -> bool:
    if not (config.text and config.header):
        return bool(config.text) and len(names) == 1
    found = [record for head in heads.values() if (record := header_in(head, config, names))]
    # A text below the header may hold the column's name too.
    first = min((row for row, _ in found), default=0)
    return {filled(cells) for row, cells in found if row == first} == {1} and not config.labels


def _separator(heads: dict[str, list[Record]], config: DataConfig, names: Sequence[str]) -> str:
    """The one that gives a header and rows of its width, or else one that cuts the rows evenly."""
    found = {mark: header_in(head, config, names) for mark, head in heads.items()}
    headers = {mark: record for mark, record in found.items() if record}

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

    if headers and config.header:
        return max(headers, key=heads_its_rows)
    return max("\t;,|", key=cuts_evenly)


def _has_only_decimal_commas(rows: Sequence[Record]) -> bool:
    return any(len(cells) > 1 for _, cells in rows) and all(
        is_number(cell) for _, cells in rows for cell in cells if "," in cell
    )


def _is_lined_up(
    content: bytes, head: list[Record], config: DataConfig, names: Sequence[str]
) -> bool:
    """Whether spaces separate the cells, as in older sets and in R's tables without quotes."""
    if config.text or len(names) == 1 or any(len(cells) > 1 for _, cells in head):
        return False
    if names or not config.header:
        return True
    header, *below = [filled(cells) for _, cells in _head(content, " ")] or [0]
    return header > 1 and bool(below) and median_low(below) - header in (0, 1)


def _with_row_names(
    path: Path,
    content: bytes,
    head: list[Record],
    separator: str,
    config: DataConfig,
    names: Sequence[str],
    is_from_r: bool,
) -> list[Record] | None:
    """The head with a cell for row names in its header, if each row below has one cell more.

    It is all rows or none: any row of another width is then refused.
    """
    found = header_in(head, config, names) or (None if names or not head else head[0])
    if found is None or not config.header:
        return None
    row, header = found
    below = [cells for number, cells in head if number > row]
    firsts = [cells[0].strip() for cells in below]
    is_even = {len(cells) for cells in below} == {len(header) + 1} and header[0].strip()
    are_unique = len(set(firsts)) == len(firsts) and all(firsts)
    are_quoted = is_from_r and re.match(rb'[^\r\n]*[\r\n]+"', content) is not None
    counted = sum(
        are_quoted and len(cells) > len(header) and cells[0].strip() == str(number)
        for number, cells in enumerate(below, 1)
    )
    # Rows may also end in a separator, and a few have a note after it.
    overlong = sum(reach(cells) > len(header) for cells in below)
    shows = overlong > len(below) / 2 or (overlong and counted == len(below))
    # Unquoted, the cell that is over may come of a decimal comma.
    if is_even and are_unique and shows and (are_quoted or separator != ","):
        return [(number, ["", *cells] if number == row else cells) for number, cells in head]
    # Or else one row could shift the columns of all the others.
    if counted > len(below) / 2:
        raise InputError(
            f"{path}: its rows have one cell more than the header, and it is not clear whether "
            "the first is a row's name or a value. Give the header a cell for each column. In R, "
            "that is col.names=NA."
        )
    return None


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
