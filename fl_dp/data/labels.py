"""Class labels and client ids, from a column of a table or from an array."""

import warnings
from collections.abc import Sequence

import numpy as np

from fl_dp.data.columns import Column, categories, checked_numbers, refuse_missing
from fl_dp.data.fields import codes_of
from fl_dp.data.keys import listed, shown
from fl_dp.data.limits import check_limit
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError

_AS_WRITTEN = "In a table, data.categorical takes a column's values as they are written."
_TO_REGRESS = "To predict a quantity, set task=regression, or labels_as in your own task."
_MOST_UNQUESTIONED_CLASSES = 20


def read_labels(
    columns: Sequence[Column], exact: bool, task: str, training: int = 1
) -> tuple[Rows, tuple[str, ...]]:
    """Class indices and names. The first `training` columns are for that, and others for tests."""
    for column in columns:
        _refuse_missing(column, exact)
    train = columns[0]
    size = sum(map(len, columns[:training]))
    numbers = (np.isfinite(column.numbers()).sum() for column in columns[:training])
    numeric = not (exact or train.is_typed_text) and sum(numbers) >= size / 2
    if numeric:
        for column in columns:
            values = column.numbers()
            checked_numbers(column, values, f"Correct it. {_AS_WRITTEN}")
            if (fractional := values % 1 != 0).any():
                raise column.refusal(
                    fractional,
                    f"is a measurement, not a class. {_TO_REGRESS} Otherwise check data.label. "
                    f"{_AS_WRITTEN}",
                )
    source = f"{train.path}, column {shown(train.name)},"
    targets, classes = categories(columns, exact)
    check_limit(
        "classes", len(classes), source, f"Check data.label, or merge classes. {_TO_REGRESS}"
    )
    guessing = task == "auto" and not exact
    if guessing and mostly_distinct(len(classes), len(targets)):
        raise InputError(
            f"{source} has {len(classes):,} different labels in {len(targets):,} rows, like ids "
            f"or measurements. {_TO_REGRESS} If they are classes, set task=classification. "
            "Otherwise check data.label."
        )
    start = size
    for column in columns[training:]:
        unseen = ~np.isin(targets[start : start + len(column)], targets[:size])
        if unseen.any():
            raise column.refusal(
                unseen,
                "is a label that the training data lacks. Correct it, or delete the row."
                + (f" {_TO_REGRESS}" if guessing and numeric else ""),
            )
        start += len(column)
    if guessing and numeric and len(classes) > _MOST_UNQUESTIONED_CLASSES:
        warnings.warn(
            f"{source} has {len(classes):,} different whole numbers, which are taken for classes. "
            f"{_TO_REGRESS} If they are classes, task=classification says so.",
            stacklevel=1,
        )
    return targets, classes


def stated_labels(columns: Sequence[Column], classes: Sequence[str], exact: bool) -> Rows:
    """Each cell's place among `classes`, whichever of them occur."""
    found = [codes_of(column, [(name,) for name in classes], exact) for column in columns]
    for column, codes in zip(columns, found, strict=True):
        if (codes < 0).any():
            problem = (
                f"is not among data.classes ({listed(classes)}). Correct it, or list it there."
            )
            raise column.refusal(codes < 0, problem)
    return np.concatenate(found)


def named_owners(columns: Sequence[Column], exact: bool) -> tuple[Rows, tuple[str, ...]]:
    for column in columns:
        _refuse_missing(column, exact)
    return categories(columns, exact)


def mostly_distinct(distinct: int, rows: int) -> bool:
    return distinct > max(20, rows / 2)


def _refuse_missing(column: Column, exact: bool) -> None:
    remedy = "Fill it in or delete the row."
    refuse_missing(column, remedy, [""])
    if column.is_typed_number:
        refuse_missing(column, remedy)
    elif not exact:
        refuse_missing(column, f"{remedy} {_AS_WRITTEN}")
