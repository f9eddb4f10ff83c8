"""What the formats share: turns rows of text, or Arrow's typed columns, into `Column`s.

A text file or a sheet is a `Grid`, in which the header must be found. Parquet and JSON name their
own columns, and go through `typed_columns`. A node says what it reads in a `Wanted`.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed, not_found
from fl_dp.data.limits import LIMITS, check_table_size
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import MISSING_MARKERS, Column, is_numeric, matches, mostly_distinct

HEAD_ROWS = 30
_NO_HEADER = "If the file has no header, set data.header=false."
_BATCH_CHARACTERS = 1 << 24

# A row's number as a spreadsheet shows it, and its cells.
Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Grid:
    """Rows of text, of which one may be the header."""

    path: Path
    # The first rows that are not blank.
    head: list[Record]
    # The one among them that `header_in` found, if any.
    header: Record | None
    # body(row, header, keeps_blank) gives the columns from that row on, and the number of each
    # row. With `keeps_blank`, its blank rows are those that stand for an example.
    body: Callable[[int, list[str], bool], tuple[list[Column], Rows]]

    def first_row(self, config: DataConfig, names: Sequence[str]) -> list[str]:
        """Return the header, or failing that the first example."""
        found = self.header
        # A number among the cells of an example may be a column's name by chance.
        if found is None or all(map(is_number, _among(found[1], [*config.labels, *names]))):
            cells = self._first_example()[1]
            return [cell.strip() for cell in cells[: max(reach(c) for _, c in self.head)]]
        return [cell.strip() for cell in found[1][: reach(found[1])]]

    def columns(
        self, config: DataConfig, names: Sequence[str], keeps_blank: bool = False
    ) -> list[Column]:
        """Read the rows below the header, without blank ones or repeats of it."""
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
        if not (config.header or config.columns or names or config.keeps_rows_apart):
            # A separator at the end of each row makes no column.
            while not pc.max(pc.utf8_length(columns[-1].text())).as_py():
                columns.pop()
        return columns

    def _first_example(self, *, apart: bool = False) -> Record:
        """Skip titles and comments, which have one cell that is no number.

        If rows are kept `apart`, a line with separators is an example however empty it is.
        """
        width = max(reach(cells) for _, cells in self.head)
        return next(
            (row, cells)
            for row, cells in self.head
            if width == 1 or (len if apart else filled)(cells) > 1 or any(map(is_number, cells))
        )

    def _named(self, config: DataConfig, names: Sequence[str]) -> Record:
        """Name the columns of a file without a header, in the row before its first example."""
        row, first = self._first_example(apart=config.keeps_rows_apart)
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
        """Return the header, and refuse a file in which it could be an example."""
        found = self.header
        widest = max((cells for _, cells in self.head), key=filled)
        if filled(widest) < 2 and not (found and _among(found[1], names)):
            if config.text:
                raise not_found(
                    "data.text", config.texts[0], self.head[0][1], f"{self.path}'s header"
                )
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
            key, name = ("label", config.labels[0]) if config.labels else ("text", config.texts[0])
            error = not_found(f"data.{key}", name, header, source)
            raise InputError(f"{error} {_NO_HEADER}") if any(map(is_number, cells)) else error
        if not names or len(_among(cells, names)) < len(names) or len({*cells}) < filled(cells):
            self._refuse_example_as_header(row, cells, _among(cells, config.labels or names))
        numbers = [cell.strip() for cell in cells if is_number(cell)]
        if (
            config.keeps_rows_apart
            and not names
            and len(numbers) > max(1, filled(cells) / 3)
            and not _count_columns(numbers)
        ):
            raise InputError(
                f"{self.path}, row {row}, could be an example, and an export would hold it as the "
                f"names of the columns. Name them with words. {_NO_HEADER}"
            )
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


def header_in(head: Sequence[Record], config: DataConfig, names: Sequence[str]) -> Record | None:
    """Find the header: the widest row that names the label, or else the one with most `names`.

    Under a schema it is the first row that names every needed column, as on a node.
    """
    needed = needed_names(config, names)
    if needed and (stated := [record for record in head if not lacking(record[1], needed)]):
        return stated[0]
    if labelled := [record for record in head if _among(record[1], config.labels[:1])]:
        # An example below the header may hold the label's name too.
        wide = [record for record in labelled if filled(record[1]) > 1]
        if wide and config.keeps_rows_apart:
            return wide[0]
        return max(labelled, key=lambda record: filled(record[1]))
    named = [record for record in head if _among(record[1], names)]
    return max(named, key=lambda record: len({*_among(record[1], names)}), default=None)


def needed_names(config: DataConfig, names: Sequence[str]) -> list[str]:
    """Return those of a schema's `names` that every table must have. Without a schema, none."""
    return lacking(config.ignore, names) if config.schema else []


def lacking(cells: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the `names` that are not among the `cells`."""
    found = set(map(folded, cells))
    return [name for name in names if folded(name) not in found]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def reach(cells: Sequence[str]) -> int:
    """Count the cells up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def is_number(cell: str) -> bool:
    with suppress(ValueError):
        return math.isfinite(float(cell.replace(",", ".")))
    return False


def rows_holding(columns: Sequence[Column], cells: Sequence[str]) -> Rows:
    """Find the rows that hold just these `cells`."""
    rows = np.flatnonzero(pc.equal(columns[0].text(), cells[0].strip()).to_numpy())
    for column, cell in zip(columns[1:], cells[1:], strict=True):
        if len(rows):
            rows = rows[pc.equal(column.take(rows).text(), cell.strip()).to_numpy()]
    return rows


def _among(cells: Sequence[str], names: Sequence[str]) -> list[str]:
    wanted = set(map(folded, names)) - {""}
    return [cell for cell in cells if folded(cell) in wanted] if wanted else []


def _heads_numbers(name: str, below: Sequence[str]) -> bool:
    present = [cell for cell in below if folded(cell) not in MISSING_MARKERS]
    return folded(name) not in MISSING_MARKERS and bool(present) and all(map(is_number, present))


def _count_columns(numbers: list[str]) -> bool:
    """Tell whether they are pandas's 0, 1, 2… in any order, or a series such as years."""
    if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
        return False
    values = list(map(int, numbers))
    steps = np.diff(np.array(values, dtype=object))
    is_even = len(steps) > 1 and len(set(steps)) == 1
    is_series = steps.min() > 0 and (is_even or steps.sum() < 2 * len(values))
    return is_series or sorted(values) == list(range(len(values)))


def typed_columns(
    table: pa.Table, path: Path, config: DataConfig, names: Sequence[str]
) -> list[Column]:
    """Make plain columns of an Arrow table, spreading its objects and lists of numbers."""
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Add the examples.")
    # Beside text, a list of labels is a sentence's tags.
    whole = named_keys(config, names) - set(map(folded, () if config.text else config.labels))
    columns = [
        part
        for name, cells in zip(table.column_names, table.columns, strict=True)
        for part in spread(
            Column(name.strip(), cells, path, decimal=config.decimal), whole, _list_width
        )
    ]
    check_table_size(path, table.num_rows, len(columns))
    if config.schema is not None:
        # It says which columns there are.
        columns = [replace(column, is_irregular=False) for column in columns]
    # A writer that was given no types stores every column as text.
    has_types = any(column.is_typed_number for column in columns)
    return [
        replace(column, is_typed_text=True) if _holds_codes(column, has_types) else column
        for column in columns
    ]


def named_keys(config: DataConfig, names: Sequence[str]) -> set[str]:
    """Return the folded names of the columns that the user or the caller asks for."""
    roles = [
        *config.labels,
        *config.ids,
        *config.texts,
        *config.ignore,
        *config.categorical,
    ]
    return set(map(folded, [*roles, *config.groups, *names])) - {""}


def is_image(kind: pa.DataType) -> bool:
    """Tell whether this is Hugging Face's type for an image: its `bytes` beside its `path`."""
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def spread(column: Column, whole: set[str], places: Callable[[Column], int]) -> Iterator[Column]:
    """Yield a plain column for each field of an object, and for so many `places` of a list.

    A column whose folded name is in `whole` stays as it is.
    """
    cells, kind = column.cells, column.cells.type
    is_picture = is_image(kind) and not any(k.startswith(f"{folded(column.name)}.") for k in whole)
    if folded(column.name) in whole or not pa.types.is_nested(kind) or is_picture:
        yield column
    elif pa.types.is_struct(kind):
        for field, part in zip(kind, cells.flatten(), strict=True):
            inner = replace(column, name=f"{column.name}.{field.name}", cells=part)
            yield from spread(inner, whole, places)
    elif width := places(column):
        check_table_size(column.path, len(cells), width)
        values = pc.list_flatten(cells).combine_chunks()
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        column = replace(column, is_irregular=column.is_irregular or cells.null_count > 0)
        starts = np.cumsum(lengths) - lengths
        for place in range(width):
            part = pa.chunked_array([values.take(pa.array(starts + place, mask=lengths <= place))])
            inner = replace(column, name=f"{column.name}[{place}]", cells=part)
            yield from spread(inner, whole, places)
    else:
        yield column


def arrow_cells(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Numbers beside text, such as "?", are read as a text file's would be.
        return pa.array(values.map(str, na_action="ignore"), from_pandas=True)


def _list_width(column: Column) -> int:
    """Return the length that all the column's lists of numbers share, or 0."""
    inner = column.cells.type
    while hasattr(inner, "value_type"):
        inner = inner.value_type
    if not is_numeric(inner) and inner != pa.bool_():
        return 0
    lengths = pc.unique(pc.list_value_length(column.cells).drop_null()).to_pylist()
    return lengths[0] if len(lengths) == 1 else 0


def _holds_codes(column: Column, has_types: bool) -> bool:
    """Tell whether text that could pass for numbers is meant as text, like postcodes or 007."""
    if column.cells.type not in (pa.string(), pa.large_string()):
        return False
    distinct = pa.chunked_array([pc.unique(column.text())])
    if matches(distinct, r"^0\d+$").any():
        return True
    few = len(distinct) <= LIMITS["categories"] and not mostly_distinct(len(distinct), len(column))
    return has_types and few and bool(matches(distinct, r"^\d*$").all())


@dataclass(frozen=True)
class Wanted:
    """What a node reads of its table. All of it is public, so no row has a say."""

    names: Sequence[str]
    # All the columns of a file without a header, in order. Empty if it has one.
    unheaded: Sequence[str]
    # The number of inputs that a row gives, which bears on the limits.
    width: int
    # Whether the limits on bytes apply. One row could take a file past them.
    limits_bytes: bool
    # Those of `names` that a model takes as text.
    texts: Sequence[str] = ()


def in_batches(
    path: Path, wanted: Wanted, rows: Iterable[tuple[int, list[str] | None]]
) -> Iterator[list[Column]]:
    """Gather numbered rows into columns, never all at once. None is a row of empty cells."""

    def columns(batch: list[Record]) -> list[Column]:
        numbers = np.array([number for number, _ in batch], dtype=np.int64)
        return [
            Column(name, pa.chunked_array([[c[n] for _, c in batch]], pa.string()), path, numbers)
            for n, name in enumerate(wanted.names)
        ]

    batch, size = [], 0
    for number, cells in rows:
        batch.append((number, cells or [""] * len(wanted.names)))
        size += sum(len(cell) + 1 for cell in batch[-1][1])
        if size > _BATCH_CHARACTERS:
            yield columns(batch)
            batch, size = [], 0
    yield columns(batch)
