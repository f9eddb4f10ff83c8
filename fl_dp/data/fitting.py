"""Without a schema: each column's kind, scale and categories, taken from the training rows."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dp.data.columns import Column, categories, joined, matches
from fl_dp.data.fields import MISSING, UNLISTED, Choice, Number, numbers_or_gaps
from fl_dp.data.keys import folded, shown
from fl_dp.data.labels import mostly_distinct
from fl_dp.data.limits import check_limit
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError

_DATE_OR_TIME = r"^(\d{1,4}[-/. ](\d{1,2}|\pL{3,9})[-/. ]\d{2,4}|\pL{3,9} \d{1,2}, \d{4}|\d+:\d\d)"
# A number with other marks, a currency or a unit.
_DRESSED_NUMBER = r"^[\p{Sc}(+−-]* ?\pN[\pN.,'\pZ]*([eE][+-]?\d+|[\p{Sc}\p{So}%)/\pL-]{1,5})?$"
_ORDINAL = r"^\d+(st|nd|rd|th)$"
_SETTLE = "List the column in data.categorical if it holds categories, or drop it with data.ignore."


@dataclass(frozen=True)
class Numbers:
    name: str
    # NaN where a value is missing.
    values: NDArray[np.float64]

    @property
    def most_inputs(self) -> int:
        return 1

    def fitted(self, train: Rows, normalize: bool, fills: bool) -> tuple[Number, NDArray[Any]]:
        sample = self.values[train]
        if (gaps := np.isnan(sample)).any():
            sample = sample[~gaps]
        if not len(sample) or not (normalize or fills):
            return Number(self.name, 0.0), self.values
        low, high = float(sample.min()), float(sample.max())
        constant = low == high
        mean = low if constant else float(sample.mean())
        if constant or not normalize:
            return Number(self.name, mean, mean if normalize else 0.0), self.values
        sample -= mean
        # Dividing by the peak first keeps the squares from overflowing or vanishing.
        peak = max(high - mean, mean - low)
        sample /= peak
        deviation = float(np.sqrt(np.square(sample, out=sample).mean()))
        return Number(self.name, mean, mean, (peak, deviation)), self.values


@dataclass(frozen=True)
class Categories:
    name: str
    # Each row's index among `names`, or MISSING.
    codes: NDArray[np.int32]
    names: tuple[str, ...]
    exact: bool

    @property
    def most_inputs(self) -> int:
        return len(self.names) + bool((self.codes == MISSING).any())

    def fitted(self, train: Rows, normalize: bool, fills: bool) -> tuple[Choice, NDArray[Any]]:
        """Only what occurs in training gets an input."""
        occurs = np.zeros(len(self.names) - MISSING, dtype=bool)
        occurs[self.codes[train]] = True
        seen = np.flatnonzero(occurs[:MISSING])
        renumbered = np.full(len(occurs), UNLISTED, np.min_scalar_type(-len(occurs)))
        renumbered[seen], renumbered[MISSING] = np.arange(len(seen)), MISSING
        values = tuple((self.names[code],) for code in seen)
        return Choice(self.name, values, self.exact, bool(occurs[MISSING])), renumbered[self.codes]


def read_feature(columns: Sequence[Column], training: int, exact: bool) -> Numbers | Categories:
    """One column of each table. The first `training` tables settle what it holds."""
    first = columns[0]
    may_count = not exact and not any(column.is_typed_text for column in columns[:training])
    if may_count and any(column.has_number() for column in columns[:training]):
        return _numbers(columns)
    gaps = [np.zeros(len(c), dtype=bool) if exact else c.missing() for c in columns]
    filled = [c.take(~gap) if gap.any() else c for c, gap in zip(columns, gaps, strict=True)]
    if may_count and any(_is_dressed(column) for column in filled[:training] if len(column)):
        return _numbers(columns)
    texts = pa.chunked_array(
        [t for c in filled[:training] for t in c.distinct()[0].chunks], pa.string()
    )
    source = f"{first.path}, column {shown(first.name)},"
    distinct, size = pc.count_distinct(texts).as_py(), sum(map(len, filled[:training]))
    check_limit("categories", distinct, source, "Group them, or drop it with data.ignore.")
    if not exact and mostly_distinct(distinct, size):
        raise InputError(
            f"{source} has {distinct:,} different texts in {size:,} rows, like ids or free "
            f"text. {_SETTLE}"
        )
    codes = np.full(sum(map(len, columns)), MISSING, dtype=np.int32)
    names: tuple[str, ...] = ()
    if filled := [column for column in filled if len(column)]:
        codes[~np.concatenate(gaps)], names = categories(filled, exact, codes.dtype)
    return Categories(first.name, codes, names, exact)


def _numbers(columns: Sequence[Column]) -> Numbers:
    remedy = f"Correct it, as other cells look like numbers. {_SETTLE}"
    parts = [numbers_or_gaps(column, remedy) for column in columns]
    if looks_like_ids(columns[0].name, parts[0]):
        warnings.warn(
            f"{columns[0].path}, column {shown(columns[0].name)}, looks like an id but is used as "
            "a feature. Drop it with data.ignore.",
            stacklevel=1,
        )
    return Numbers(columns[0].name, joined(parts))


def _is_dressed(column: Column) -> bool:
    """Whether text that is no plain number still stands for quantities. Dates are refused."""
    text, counts = column.distinct()[0], column.counts()
    if not matches(text, r"\pN").any():
        # The patterns are slow to compile, and each needs a digit.
        return False
    if counts[matches(text, _DATE_OR_TIME)].sum() >= len(column) / 2:
        dates = matches(column.text(), _DATE_OR_TIME)
        raise column.refusal(dates, f"is a date or a time. Turn it into a number. {_SETTLE}")
    dressed = matches(text, _DRESSED_NUMBER) & ~matches(text, _ORDINAL)
    return bool(counts[dressed].sum() >= len(column) / 2 or matches(text, r"^[+-]?\d+,\d+$").any())


def looks_like_ids(name: str, values: NDArray[np.float64]) -> bool:
    named_so = bool(re.search(r"(^|[\W_])(id|index)$", folded(name)))
    # R reads its own row numbers back as a column named X or ...1.
    named_so = named_so or (name in ("X", "...1") and bool((np.diff(values) == 1).all()))
    return named_so and mostly_distinct(len(np.unique(values)), len(values))
