"""Rows of text, from a text file or a sheet: which is the header, and which are examples."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow.compute as pc

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed, not_found
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import MISSING_MARKERS, Column

HEAD_ROWS = 30
_NO_HEADER = "If the file has no header, set data.header=false."

# A row's number as a spreadsheet shows it, and its cells.
Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Grid:
    path: Path
    # The first rows that are not blank.
    head: list[Record]
    # body(row, header, keeps_blank) gives the columns from that row on, and the number of each
    # row. With `keeps_blank`, its blank rows are those that stand for an example.
    body: Callable[[int, list[str], bool], tuple[list[Column], Rows]]

    def first_row(self, config: DataConfig, names: Sequence[str]) -> list[str]:
        found = header_in(self.head, config, names)
        # A number among the cells of an example may be a column's name by chance.
        if found is None or all(map(is_number, _among(found[1], [*config.labels, *names]))):
            cells = self._first_example()[1]
            return [cell.strip() for cell in cells[: max(reach(c) for _, c in self.head)]]
        return [cell.strip() for cell in found[1][: reach(found[1])]]

    def columns(
        self, config: DataConfig, names: Sequence[str], keeps_blank: bool = False
    ) -> list[Column]:
        row, header = self._header(config, names) if config.header else self._named(config, names)
        if keeps_blank and row < self.head[0][0]:
            # With neither a header nor a title, the first rows may be blank too.
            row = 0
        columns, rows = self.body(row + 1, header, keeps_blank)
        kept = np.ones(len(rows), dtype=bool)
        if not keeps_blank:
            kept[rows_holding(columns, [""] * len(columns))] = False
        # Files that were joined end to end repeat the header.
        if config.header:
            kept[rows_holding(columns, [column.name for column in columns])] = False
        if not kept.any():
            raise InputError(f"{self.path} has a header but no rows. Add the examples below it.")
        if not kept.all():
            columns = [column.take(kept) for column in columns]
        if not (config.header or config.columns or names):
            # A separator at the end of each row makes no column.
            while not pc.max(pc.utf8_length(columns[-1].text())).as_py():
                columns.pop()
        return columns

    def _first_example(self) -> Record:
        """A title or a comment above it has one cell, which is no number."""
        width = max(reach(cells) for _, cells in self.head)
        return next(
            (row, cells)
            for row, cells in self.head
            if width == 1 or filled(cells) > 1 or any(map(is_number, cells))
        )

    def _named(self, config: DataConfig, names: Sequence[str]) -> Record:
        """The row before the first example, and the names of the columns."""
        row, first = self._first_example()
        width = mode(len(cells) for number, cells in reversed(self.head) if number >= row)
        given = list(config.columns or names or map(str, range(width)))
        if _among(first, given) == first[: reach(first)] and not any(map(is_number, first)):
            # It has a header after all, as one site's file among several may.
            return row, first
        least = max(reach(cells) for _, cells in self.head if len(cells) == width)
        if not least <= len(given) <= width:
            source = "data.columns names" if config.columns else "the schema or the run has"
            raise InputError(
                f"{self.path} has {width} columns, but {source} {len(given)}: {listed(given)}. "
                "A file without a header needs a name for each column, in its order."
            )
        return row - 1, given + [""] * (width - len(given))

    def _header(self, config: DataConfig, names: Sequence[str]) -> Record:
        found = header_in(self.head, config, names)
        widest = max((cells for _, cells in self.head), key=filled)
        if filled(widest) < 2 and not (found and _among(found[1], names)):
            if config.text:
                raise not_found("data.text", config.text, self.head[0][1], f"{self.path}'s header")
            raise InputError(
                f"{self.path} has only one column. It needs features and a label, separated by "
                "commas, semicolons or tabs, or by spaces if no cell holds one unquoted."
            )
        # An unnamed index leaves the header one name short of the widest row.
        row, cells = found or next(
            r for r in self.head if filled(r[1]) >= max(2, filled(widest) - 1)
        )
        if found is None and (config.labels or config.text):
            header = [name.strip() for name in cells if name.strip()]
            source = f"the columns in the header of {self.path}"
            key, name = ("label", config.labels[0]) if config.labels else ("text", config.text)
            error = not_found(f"data.{key}", name, header, source)
            raise InputError(f"{error} {_NO_HEADER}") if any(map(is_number, cells)) else error
        if not names or len(_among(cells, names)) < len(names) or len({*cells}) < filled(cells):
            self._refuse_example_as_header(row, cells, _among(cells, config.labels or names))
        for above, other in self.head:
            if above < row and filled(other) >= filled(cells) and any(map(is_number, other)):
                raise InputError(
                    f"{self.path}, row {above}, looks like an example, but the columns are first "
                    f"named in row {row}. Put the header first, or delete the rows above it. "
                    f"{_NO_HEADER}"
                )
        return row, cells

    def _refuse_example_as_header(self, row: int, cells: list[str], known: list[str]) -> None:
        below = [other for number, other in self.head if number > row and len(other) == len(cells)]
        columns = list(zip(cells, *(other for other in below if other != cells), strict=True))
        # A name, unlike a value, is no number and does not recur in its column.
        names = [c for c in columns if c[0].strip() and not is_number(c[0]) and c[0] not in c[1:]]
        # Files that were joined repeat their header, but seldom as often as an example recurs.
        if below.count(cells) > max(1, len(below) / 4):
            names = [c for c in names if _heads_numbers(c[0], c[1:])]
        is_named = any(c[0] in known or _heads_numbers(c[0], c[1:]) for c in names)
        numbers = [cell.strip() for cell in cells if is_number(cell)]
        if sum("." in cell for cell in numbers) <= len(cells) / 2:
            if is_named or (not numbers and len(names) == filled(cells)):
                return
            # A label such as 2005 cannot be meant as the place of a column.
            is_no_place = any(n.strip().isdecimal() and float(n) > len(cells) for n in known)
            # A label may be named like one of its classes.
            is_wordy = known and not numbers and len(names) >= filled(cells) / 2
            if is_no_place or is_wordy or _count_columns(numbers):
                warnings.warn(
                    f"{self.path}: row {row} is taken for the names of the columns, though it "
                    f"could be an example. {_NO_HEADER}",
                    stacklevel=1,
                )
                return
        raise InputError(
            f"{self.path}, row {row}, looks like an example, and not like the names of columns. "
            "Add a header that names them with words, or set data.header=false."
        )


def head_of(rows: Iterable[list[str]]) -> Iterator[Record]:
    return islice((record for record in enumerate(rows, 1) if filled(record[1])), HEAD_ROWS)


def header_in(head: Sequence[Record], config: DataConfig, names: Sequence[str]) -> Record | None:
    """The widest row that names the label, or else the row with the most of `names`."""
    if labelled := [record for record in head if _among(record[1], config.labels[:1])]:
        return max(labelled, key=lambda record: filled(record[1]))
    named = [record for record in head if _among(record[1], names)]
    return max(named, key=lambda record: len({*_among(record[1], names)}), default=None)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def reach(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def is_number(cell: str) -> bool:
    with suppress(ValueError):
        return math.isfinite(float(cell.replace(",", ".")))
    return False


def _among(cells: Sequence[str], names: Sequence[str]) -> list[str]:
    wanted = set(map(folded, names)) - {""}
    return [cell for cell in cells if folded(cell) in wanted] if wanted else []


def _heads_numbers(name: str, below: Sequence[str]) -> bool:
    present = [cell for cell in below if folded(cell) not in MISSING_MARKERS]
    return folded(name) not in MISSING_MARKERS and bool(present) and all(map(is_number, present))


def _count_columns(numbers: list[str]) -> bool:
    """Whether they are pandas's 0, 1, 2… in any order, or years and the like in theirs."""
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return False
    values = list(map(int, numbers))
    steps = np.diff(np.array(values, dtype=object))
    is_even = len(steps) > 1 and len(set(steps)) == 1
    is_series = steps.min() > 0 and (is_even or steps.sum() < 2 * len(values))
    return is_series or sorted(values) == list(range(len(values)))


def rows_holding(columns: Sequence[Column], cells: Sequence[str]) -> Rows:
    rows = np.flatnonzero(pc.equal(columns[0].text(), cells[0].strip()).to_numpy())
    for column, cell in zip(columns[1:], cells[1:], strict=True):
        if len(rows):
            rows = rows[pc.equal(column.take(rows).text(), cell.strip()).to_numpy()]
    return rows
