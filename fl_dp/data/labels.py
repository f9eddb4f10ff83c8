"""Class labels and client ids, from a column of a table or from an array."""

from collections.abc import Sequence

import numpy as np

from fl_dp.data.columns import Column, categories, checked_numbers, refuse_missing
from fl_dp.data.keys import shown
from fl_dp.data.limits import check_limit
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError

_AS_WRITTEN = "In a table, data.categorical takes a column's values as they are written."


def read_labels(columns: Sequence[Column], exact: bool) -> tuple[Rows, tuple[str, ...]]:
    """Class indices and names. The first column is for training, and a second for testing."""
    for column in columns:
        _refuse_missing(column, exact)
    train = columns[0]
    if not exact and np.isfinite(train.numbers()).mean() >= 0.5:
        for column in columns:
            values = column.numbers()
            checked_numbers(column, values, f"Correct it. {_AS_WRITTEN}")
            if (fractional := values % 1 != 0).any():
                raise column.refusal(
                    fractional, f"is a measurement, not a class. Check data.label. {_AS_WRITTEN}"
                )
    source = f"{train.path}, column {shown(train.name)},"
    targets, classes = categories(columns, exact)
    check_limit("classes", len(classes), source, "Check data.label, or merge classes.")
    if not exact and mostly_distinct(len(classes), len(targets)):
        raise InputError(
            f"{source} has {len(classes):,} different labels in {len(targets):,} rows, like ids "
            f"or measurements. Set data.label to the classes. {_AS_WRITTEN}"
        )
    unseen = ~np.isin(targets[len(train) :], targets[: len(train)])
    if unseen.any():
        raise columns[1].refusal(
            unseen, "is a label that the training data lacks. Correct it, or delete the row."
        )
    return targets, classes


def read_owners(column: Column, exact: bool) -> Rows:
    _refuse_missing(column, exact)
    return categories([column], exact)[0]


def mostly_distinct(distinct: int, rows: int) -> bool:
    return distinct > max(20, rows / 2)


def _refuse_missing(column: Column, exact: bool) -> None:
    remedy = "Fill it in or delete the row."
    refuse_missing(column, remedy, [""])
    if column.is_typed_number:
        refuse_missing(column, remedy)
    elif not exact:
        refuse_missing(column, f"{remedy} {_AS_WRITTEN}")
