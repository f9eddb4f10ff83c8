"""`data.missing`: which rows are refused or dropped, and what that leaves outside the guarantee."""

import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dp.data.columns import Column
from fl_dp.data.keys import listed
from fl_dp.data.named_columns import Table
from fl_dp.errors import InputError
from fl_dp.notes import Note

FILLING_CAVEAT = Note("filled")

Mask = NDArray[np.bool_]


def dropped_caveat(mode: str) -> Note:
    return Note("dropped_rows", lack="a missing value" if mode == "drop" else "no label or client")


def absent(column: Column, exact: bool) -> Mask:
    """Where values are taken as written, only an empty cell is missing."""
    if exact and not column.is_typed_number:
        return pc.equal(column.text(), "").to_numpy()
    return column.missing()


def kept_rows(table: Table, gaps: dict[str, Mask], essential: Collection[str], mode: str) -> Mask:
    """Which rows of `table` `mode` keeps. Nothing can be filled in for an `essential` column."""
    dropped = np.zeros(len(next(iter(table.values()))), dtype=bool)
    for key, gap in gaps.items():
        if mode == "refuse" and gap.any():
            remedy = "Set data.missing=drop to leave such rows out, or "
            remedy += (
                "fill it in. data.categorical takes a column's values as they are written."
                if key in essential
                else "data.missing=impute to fill them in, or drop the column with data.ignore."
            )
            raise table[key].refusal(gap, f"is a missing value. {remedy}")
        if mode == "drop" or key in essential:
            dropped |= gap
    if not dropped.any():
        return ~dropped
    worst = table[max(gaps if mode == "drop" else essential, key=lambda key: gaps[key].sum())]
    if dropped.all():
        raise InputError(
            f"{worst.path}: every row has a missing value, most often in {worst.name!r}. Fill it "
            "in; for a feature, set data.missing=impute or drop it with data.ignore."
        )
    warnings.warn(
        f"{worst.path}: {dropped.sum():,} of {len(dropped):,} rows were dropped for a missing "
        f"value, most often in {worst.name!r}.",
        stacklevel=1,
    )
    return ~dropped


def warn_of_gaps(columns: Sequence[Column], gaps: Sequence[Mask]) -> None:
    """For new rows, which all get a prediction."""
    path, rows = columns[0].path, columns[0].rows
    if empty := [column.name for column, gap in zip(columns, gaps, strict=True) if gap.all()]:
        warnings.warn(
            f"{path} has no value in any row for {listed(empty)}, so the predictions lack what "
            "the model learned from that. Check how the table was made.",
            stacklevel=1,
        )
    if len(blank := np.flatnonzero(np.logical_and.reduce(gaps))):
        others = f" (and {len(blank) - 1:,} more)" * (len(blank) > 1)
        warnings.warn(
            f"{path}, row {blank[0] + 1 if rows is None else rows[blank[0]]}{others}, has no value "
            "that the model uses. It gets a prediction all the same, so that later rows line up.",
            stacklevel=1,
        )
