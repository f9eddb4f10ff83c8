"""How a text table is written, as its first rows show: its separator, and what R adds."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

from fl_dp.config.schema import DataConfig
from fl_dp.data.grids import Record, filled, head_of, header_in, is_number, reach
from fl_dp.data.limits import LIMITS, check_table_size
from fl_dp.data.packing import format_suffix
from fl_dp.data.quoting import records, tabs_for_spaces, with_doubled_marks
from fl_dp.errors import InputError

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
