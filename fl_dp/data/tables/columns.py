"""A table's columns: finds them by name, and reads their cells as numbers or as categories."""

import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from fl_dp.base.errors import InputError
from fl_dp.data.keys import NUMBER, folded, identity, listed, shown
from fl_dp.data.splits import Mask, Rows

MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
# Not an Arrow array yet, since making the first one imports pandas.
_USUALLY_MISSING = (*MISSING_MARKERS, *map(str.upper, MISSING_MARKERS), "NaN")
# Whole numbers in groups of three, by the decimal mark that follows them.
_GROUPED = {
    "point": r"^[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?$",
    "comma": r"^[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?$",
}
# The codes of cells that are none of the listed values.
UNLISTED, MISSING = -1, -2
FIRST_DAY = date(1970, 1, 1)
LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Column:
    """The cells of one column, and what its file tells of them."""

    name: str
    cells: pa.ChunkedArray
    path: Path
    # The row of each cell as a spreadsheet numbers it, where the file has a header.
    rows: Rows | None = None
    decimal: str | None = None
    # Whether the file's own types make these categories, though they may look like numbers.
    is_typed_text: bool = False
    # The names that the file gives to the cells 0, 1, 2…
    levels: tuple[str, ...] = ()
    # Whether the file's form shows that a comma in a number is its decimal mark.
    has_decimal_commas: bool = False
    # Its number in a sheet, where empty columns are left out.
    place: int | None = None
    # Whether to parse each cell by itself. The quick parser, which needs a whole column of
    # numbers, takes a few more spellings.
    is_read_by_cell: bool = False
    # Whether a single row may have settled that there is such a column, or how all are spelled.
    is_irregular: bool = False
    # Whether each cell is written as JSON, so that one may be a list and another a text.
    is_json: bool = False

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def is_typed_number(self) -> bool:
        return is_numeric(self.cells.type) and not self.is_typed_text

    def take(self, chosen: Rows | Mask) -> "Column":
        """Select rows by position or by mask. Messages still place them in the file."""
        positions = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        rows = positions + 1 if self.rows is None else self.rows[positions]
        return replace(self, cells=self.cells.take(positions), rows=rows)

    def row(self, position: int) -> int:
        """Return the number by which a message places that cell in the file."""
        return position + 1 if self.rows is None else int(self.rows[position])

    def text(self) -> pa.ChunkedArray:
        """Return each cell as trimmed text, which is empty for a null."""
        return self._text

    def has_number(self) -> bool:
        values = self._distinct_numbers if self._plain_numbers is None else self._plain_numbers
        return self.is_typed_number or not np.isnan(values).all()

    def numbers(self) -> NDArray[np.float64]:
        """Parse the cells, with NaN for one that is no number. The array is read-only."""
        self._numbers.flags.writeable = False
        return self._numbers

    def days(self) -> NDArray[np.float64]:
        """Parse the cells as dates, with NaN for one that is none."""
        texts, places = self.distinct
        return np.array([*map(day_of, texts.to_pylist())], np.float64)[places]

    def missing(self, exact: bool = False) -> Mask:
        """Find the cells that are empty, null or NaN or, unless `exact`, a marker such as NA."""
        if exact and not self.is_typed_number:
            return pc.equal(self.text(), "").to_numpy()
        if self._plain_numbers is not None:
            return np.isnan(self._plain_numbers)
        texts, places = self.distinct
        marked = pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_MARKERS)).to_numpy()
        return marked.take(places) if marked.any() else np.zeros(len(self), dtype=bool)

    @cached_property
    def _text(self) -> pa.ChunkedArray:
        try:
            cells = pa.array(self.levels).take(self.cells) if self.levels else self.cells
            return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
        except pa.ArrowException:
            raise InputError(
                f"{self.path}, column {shown(self.name)}, holds {self.cells.type}, which is "
                "neither numbers, nor text, nor lists of numbers of one length. Spread it over "
                "plain columns, or drop it with data.ignore."
            ) from None

    @cached_property
    def distinct(self) -> tuple[pa.ChunkedArray, NDArray[np.int32]]:
        """Each different text once, in order of appearance, and each cell's place there."""
        # Trimming the few different texts is quicker than trimming every cell.
        cells = self.cells if self.cells.type == pa.string() else self.text()
        raw = cells.dictionary_encode(null_encoding="encode").combine_chunks()
        tidy = pc.utf8_trim_whitespace(raw.dictionary.fill_null("")).dictionary_encode()
        is_tidy = len(tidy.dictionary) == len(raw.dictionary)
        places = raw.indices if is_tidy else tidy.indices.take(raw.indices)
        return pa.chunked_array([tidy.dictionary]), places.to_numpy()

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """How many cells hold each of the `distinct` texts."""
        return np.bincount(self.distinct[1])

    @cached_property
    def _plain_numbers(self) -> NDArray[np.float64] | None:
        """The numbers by one quick cast, if every cell is a plain number or missing."""
        if is_numeric(self.cells.type):
            return self.cells.cast(pa.float64(), safe=False).to_numpy()
        text = self.cells if self.cells.type == pa.string() else self.text()
        if self.decimal != "comma" and not self.is_read_by_cell:
            for tidied in (lambda cells: cells, _without_markers):
                # Failing is slow, so a few cells go first.
                likely = _cast(tidied(text[:200])) is not None
                if likely and (values := _cast(tidied(text))) is not None:
                    return values
        return None

    @cached_property
    def _numbers(self) -> NDArray[np.float64]:
        if self._plain_numbers is not None:
            return self._plain_numbers
        return self._distinct_numbers.take(self.distinct[1])

    @cached_property
    def _distinct_numbers(self) -> NDArray[np.float64]:
        texts = self._with_points(self.distinct[0])
        return pc.if_else(matches(texts, NUMBER), texts, "nan").cast(pa.float64()).to_numpy()

    def _with_points(self, text: pa.ChunkedArray) -> pa.ChunkedArray:
        if not pc.all(pc.string_is_ascii(text)).as_py():
            # Not NFKC, which would read 10² as 102.
            text = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), r"\pZ", " ")
        if self.decimal is None:
            return pc.replace_substring(text, ",", ".") if self.has_decimal_commas else text
        thousands = "[, ']" if self.decimal == "point" else "[. ']"
        ungrouped = pc.replace_substring_regex(text, thousands, "")
        text = pc.if_else(matches(text, _GROUPED[self.decimal]), ungrouped, text)
        if self.decimal == "point":
            return text
        return pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")

    def refusal(self, bad: Mask, problem: str) -> InputError:
        """Make an error that places the first `bad` cell, and counts the others."""
        first, count = int(bad.argmax()), int(bad.sum())
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        return InputError(
            f"{self.path}, row {self.row(first)}, column {shown(self.name)}: "
            f"{shown(self.text()[first].as_py())}{others} {problem}"
        )


# By folded name, in the order of the file.
Table = dict[str, Column]


class DecimalMarkError(InputError):
    """Keeps its finding apart from its remedy, which `predict` words otherwise."""

    def __init__(self, finding: InputError, remedy: str) -> None:
        super().__init__(finding, remedy)
        self.finding, self.remedy = finding, remedy

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy}"


def json_cells(values: Iterable[Any], levels: Sequence[str] = ()) -> pa.ChunkedArray:
    """Write each value as JSON, or as null if it is empty. `levels` name the numbers in a list."""
    names = dict(enumerate(levels))

    def written(value: Any) -> str | None:
        value = value.strip() if isinstance(value, str) else value
        if value is None or value != value or value in ("", []):
            return None
        value = [names.get(code, code) for code in value] if levels else value
        return json.dumps(value, ensure_ascii=False, default=str)

    return pa.chunked_array([[*map(written, values)]], pa.string())


def day_of(text: str) -> float:
    """Return the days from 1970 to a date that has its year first, or NaN. Any time is cut off."""
    with suppress(ValueError):
        if found := re.match(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})($|[T ])", text):
            return (date(*map(int, found.groups()[:3])) - FIRST_DAY).days
    return np.nan


def named_columns(columns: Sequence[Column]) -> Table:
    """Key the columns by name. Drop an unnamed one if it is empty or an index."""
    named: Table = {}
    for position, column in enumerate(columns, 1):
        key = folded(column.name)
        if is_unnamed(key):
            if pc.unique(column.text()).to_pylist() == [""] or (not named and _is_index(column)):
                continue
            if not key:
                first = int(pc.not_equal(column.text(), "").to_numpy().argmax())
                raise InputError(
                    f"{column.path}: column {column.place or position} has values but no name, "
                    f"first in row {column.row(first)}. "
                    "Delete them, or name it in the header; data.ignore can then drop it."
                )
        if named.setdefault(key, column) is not column:
            raise _twice(column)
    return named


def wanted_columns(columns: Sequence[Column], names: Sequence[str], needed_by: str) -> Table:
    """Select the columns with these `names`, in that order. No cell has a say in it."""
    found: dict[str, Column | None] = dict.fromkeys(map(folded, names))
    for column in columns:
        if (key := folded(column.name)) in found:
            if found[key] is not None:
                raise _twice(column)
            found[key] = column
    if lacking := [name for name in names if found[folded(name)] is None]:
        raise lacking_columns(columns[0].path, lacking, needed_by)
    return {key: column for key, column in found.items() if column is not None}


def lacking_columns(path: Path, names: Sequence[str], needed_by: str) -> InputError:
    return InputError(
        f"{path} has no column named {listed(names)}, which {needed_by} needs. Add it, or correct "
        "its name in the header."
    )


def is_unnamed(key: str) -> bool:
    # The second form is what pandas calls such a column once it has read it.
    return bool(re.fullmatch(r"|unnamed: [\d.]+", key))


def _is_index(column: Column) -> bool:
    """Tell whether the cells are whole numbers or names that never repeat."""
    distinct = pc.count_distinct(column.text()).as_py() == len(column)
    return distinct and (column.is_typed_text or not (column.numbers() % 1 > 0).any())


def _twice(column: Column) -> InputError:
    return InputError(f"{column.path} has two columns named {shown(column.name)}. Rename one.")


def numbers_or_gaps(column: Column, remedy: str, *, clamped: bool = False) -> NDArray[np.float64]:
    """Parse numbers, with NaN for gaps. Refuse text, and huge numbers unless `clamped`."""
    values = column.numbers()
    checked = np.sign(values) if clamped else values
    if np.isnan(values).any() and (gaps := column.missing()).any():
        checked = np.where(gaps, 0.0, checked)
        # Only a refusal needs the other cells apart.
        if np.isnan(checked).any():
            column, checked = column.take(~gaps), checked[~gaps]
    checked_numbers(column, checked, remedy)
    return values


def checked_numbers(column: Column, values: NDArray[np.float64], remedy: str) -> None:
    """Refuse `column` unless its `values` are all numbers that a model can take."""
    odd = np.isnan(values)
    if odd.any():
        refuse_missing(column, "Fill it in or delete the row, or drop a feature with data.ignore.")
        cell = column.text()[int(odd.argmax())].as_py()
        if re.fullmatch(r"[+-]?\d*([.,'\s]\d+)+([eE][+-]?\d+)?", cell):
            raise DecimalMarkError(
                column.refusal(odd, "is not a plain number."),
                "Set data.decimal=comma if the file has decimal commas (1.234,5), or "
                f"data.decimal=point if it has decimal points (1,234.5). Otherwise: {remedy}",
            )
        raise column.refusal(odd, f"is not a plain number. {remedy}")
    if (too_large := (values > LARGEST) | (values < -LARGEST)).any():
        raise column.refusal(too_large, "is infinite or too large for float32. Correct it.")


def refuse_missing(column: Column, remedy: str, exact: bool = False) -> None:
    if (missing := column.missing(exact)).any():
        raise column.refusal(missing, f"is a missing value. {remedy}")


def categories(
    columns: Sequence[Column], exact: bool, dtype: DTypeLike = np.int64
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the index of each cell among the sorted values of `columns`, and those values.

    Unless `exact`, spellings of one value are merged, under the most common.
    """
    spelled: dict[str, int] = {}
    known = [
        [spelled.setdefault(text, len(spelled)) for text in column.distinct[0].to_pylist()]
        for column in columns
    ]
    spellings, counts = list(spelled), np.zeros(len(spelled), dtype=np.int64)
    for column, own in zip(columns, known, strict=True):
        counts[own] += column.counts
    comma = columns[0].decimal == "comma"
    # The order in which the file itself numbers them comes first.
    level = {name.strip(): index for index, name in enumerate(columns[0].levels)}
    keys = [
        (level.get(text, len(level)), identity(text, comma), text if exact else "")
        for text in spellings
    ]
    groups: dict[Any, list[str]] = {key: [] for key in sorted(set(keys))}
    for index in np.argsort(-counts, kind="stable"):
        groups[keys[index]].append(spellings[index])
    if merged := next((group for group in groups.values() if len(group) > 1), None):
        warnings.warn(
            f"{columns[0].path}, column {shown(columns[0].name)}: spellings such as "
            f"{listed(merged)} are read as one value. In a table, data.categorical keeps them "
            "apart.",
            stacklevel=1,
        )
    position = {key: index for index, key in enumerate(groups)}
    codes = np.array([position[key] for key in keys], dtype=dtype)
    names = tuple(group[0] for group in groups.values())
    parts = [codes[own][c.distinct[1]] for c, own in zip(columns, known, strict=True)]
    return joined(parts), names


def codes_of(column: Column, groups: Sequence[Sequence[str]], exact: bool = False) -> Rows:
    """Find each cell's group: the one that lists it, or else the only one to spell it otherwise."""
    comma = column.decimal == "comma"
    written = {value: code for code, values in enumerate(groups) for value in values}
    spelled: dict[Any, int] = {}
    for value, code in () if exact else written.items():
        key = identity(value, comma)
        spelled[key] = code if spelled.get(key, code) == code else UNLISTED
    distinct, places = column.distinct
    found = [
        written[text] if text in written else spelled.get(identity(text, comma), UNLISTED)
        for text in distinct.to_pylist()
    ]
    codes: Rows = np.array(found, dtype=np.int64)[places]
    if UNLISTED in found:
        codes[(codes == UNLISTED) & column.missing()] = MISSING
    return codes


def mostly_distinct(distinct: int, rows: int) -> bool:
    return distinct > max(20, rows / 2)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def matches(text: pa.ChunkedArray, pattern: str) -> Mask:
    return pc.match_substring_regex(text, pattern).to_numpy()


def joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate, without copying a lone part."""
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _cast(text: pa.ChunkedArray) -> NDArray[np.float64] | None:
    """Cast to floats, or give None unless all are null or finite: Arrow also takes "inf"."""
    with suppress(pa.ArrowInvalid):
        values = text.cast(pa.float64())
        if pc.all(pc.is_finite(values), min_count=0).as_py():
            return values.to_numpy()
    return None


def _without_markers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.ascii_trim(cells, " ")
    return pc.if_else(pc.is_in(text, pa.array(_USUALLY_MISSING)), None, text)
