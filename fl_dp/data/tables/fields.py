"""How one column becomes inputs. A row's inputs depend on its own cell and the field alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field as Checked

from fl_dp.base.config.schema import Positive, Section
from fl_dp.data.keys import identity
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import Column, checked_numbers
from fl_dp.data.tables.schema import Listed, Range

# The codes of cells that are none of the listed values.
UNLISTED, MISSING = -1, -2


@dataclass(frozen=True)
class Number(Section):
    """One input: the value or else `fill`, within `bounds`, less `shift`, over each divisor."""

    name: str
    fill: float
    shift: float = 0.0
    divisors: tuple[Positive, ...] = ()
    bounds: tuple[float, float] | None = None
    kind: Literal["number"] = "number"

    @property
    def width(self) -> int:
        return 1

    def read(self, column: Column) -> NDArray[np.float64]:
        return column.numbers()

    def write(self, values: NDArray[Any], inputs: NDArray[np.float32]) -> None:
        values = np.where(np.isnan(values), self.fill, values)
        if self.bounds is not None:
            values.clip(*self.bounds, out=values)
        values -= self.shift
        for divisor in self.divisors:
            values /= divisor
        inputs[:, 0] = values


@dataclass(frozen=True)
class Choice(Section):
    """An input for each category. Any other value makes them all 0."""

    name: str
    # The values that stand for each category.
    categories: tuple[tuple[str, ...], ...]
    # Whether another spelling is another value.
    exact: bool = False
    # Whether a missing value has an input of its own, after the others.
    marks_missing: bool = False
    kind: Literal["choice"] = "choice"

    @property
    def width(self) -> int:
        return len(self.categories) + self.marks_missing

    def read(self, column: Column) -> Rows:
        return codes_of(column, self.categories, self.exact)

    def write(self, codes: NDArray[Any], inputs: NDArray[np.float32]) -> None:
        count = len(self.categories)
        inputs[:, :count] = (np.arange(count)[:, None] == codes).T
        if self.marks_missing:
            inputs[:, count] = codes == MISSING


Field = Annotated[Number | Choice, Checked(discriminator="kind")]


def public_field(name: str, kind: Range | Listed, normalize: bool) -> Field:
    if isinstance(kind, Listed):
        return Choice(name, kind.values)
    bounds = kind.low, kind.high
    if not normalize:
        return Number(name, kind.middle, bounds=bounds)
    return Number(name, kind.middle, kind.middle, (kind.deviation,), bounds)


def codes_of(column: Column, groups: Sequence[Sequence[str]], exact: bool = False) -> Rows:
    """The group that lists each cell as written, or else the only one with another spelling."""
    comma = column.decimal == "comma"
    written = {value: code for code, values in enumerate(groups) for value in values}
    spelled: dict[Any, int] = {}
    for value, code in () if exact else written.items():
        key = identity(value, comma)
        spelled[key] = code if spelled.get(key, code) == code else UNLISTED
    distinct, places = column.distinct()
    found = [
        written[text] if text in written else spelled.get(identity(text, comma), UNLISTED)
        for text in distinct.to_pylist()
    ]
    codes: Rows = np.array(found, dtype=np.int64)[places]
    if UNLISTED in found:
        codes[(codes == UNLISTED) & column.missing()] = MISSING
    return codes


def encoded(fields: Sequence[Field], values: Sequence[NDArray[Any]], rows: Rows) -> NDArray[Any]:
    """The inputs of `rows`, from what each field read."""
    ends = np.cumsum([field.width for field in fields])
    inputs = np.empty((len(rows), ends[-1]), dtype=np.float32)
    # Writing whole columns into a block, and turning that, is far quicker than striding.
    step = max(1024, 2**19 // int(ends[-1]))
    columns = np.empty((min(step, len(rows)), ends[-1]), dtype=np.float32, order="F")
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        for field, column, end in zip(fields, values, ends, strict=True):
            field.write(column[block], columns[: len(block), end - field.width : end])
        inputs[start : start + step] = columns[: len(block)]
    return inputs


def numbers_or_gaps(column: Column, remedy: str, *, clamped: bool = False) -> NDArray[np.float64]:
    """NaN where a value is missing. Other text is refused, as is a huge number unless `clamped`."""
    values = column.numbers()
    checked = np.sign(values) if clamped else values
    if np.isnan(values).any() and (gaps := column.missing()).any():
        checked = np.where(gaps, 0.0, checked)
        # Only a refusal needs the other cells apart.
        if np.isnan(checked).any():
            column, checked = column.take(~gaps), checked[~gaps]
    checked_numbers(column, checked, remedy)
    return values
