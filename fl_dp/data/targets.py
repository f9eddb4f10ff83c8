"""The targets of regression and multilabel tasks: one column of numbers for each."""

import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dp.data.columns import Column, checked_numbers, refuse_missing
from fl_dp.data.keys import listed
from fl_dp.notes import Note

Scale = tuple[tuple[float, float], ...]

TARGET_SCALING_CAVEAT = Note("scaled_targets")
_FILL_IN = "Fill it in or delete the row."


def _measurements(column: Column) -> NDArray[np.float64]:
    values = column.numbers()
    if np.isnan(values).any():
        refuse_missing(column, _FILL_IN)
    checked_numbers(column, values, "Correct it, or set task=classification if these are classes.")
    return values


def yes_or_no(column: Column) -> NDArray[np.float64]:
    """1 or 0, and NaN for a cell that is neither."""
    numbers = column.numbers()
    words = pc.utf8_rtrim(pc.utf8_lower(column.text()), ".")
    yes = (numbers == 1) | pc.is_in(words, pa.array(["true", "yes"])).to_numpy()
    no = (numbers == 0) | pc.is_in(words, pa.array(["false", "no"])).to_numpy()
    return np.where(yes | no, yes, np.nan)


def _flags(column: Column) -> NDArray[np.float64]:
    flags = yes_or_no(column)
    if (neither := np.isnan(flags)).any():
        refuse_missing(column, _FILL_IN)
        raise column.refusal(
            neither,
            "is not 0 or 1, true or false, or yes or no. For task=multilabel, give each label "
            "its own column of those, and list the columns in data.label.",
        )
    return flags


_READERS = {"regression": _measurements, "multilabel": _flags}


def read_targets(sets: Sequence[Sequence[Column]], task: str) -> NDArray[np.float64]:
    """A row for each example of the training set, and then of any test set."""
    return np.concatenate([np.column_stack([*map(_READERS[task], columns)]) for columns in sets])


def warn_of_constants(train: NDArray[np.float64], names: Sequence[str], source: str) -> None:
    if constant := [
        name for name, values in zip(names, train.T, strict=True) if not np.ptp(values)
    ]:
        warnings.warn(
            f"{source}: every training row has the same value for {listed(constant)}, so there is "
            "nothing to learn of it. Check data.label.",
            stacklevel=1,
        )


def standardised(targets: NDArray[np.float64], fitted: int) -> tuple[NDArray[np.float64], Scale]:
    """By the first `fitted` rows, with each column's (mean, std). A constant's std counts as 1."""
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(targets[:fitted])
    scaled = scaler.transform(targets)
    return scaled, tuple(zip(scaler.mean_.tolist(), scaler.scale_.tolist(), strict=True))
