"""A table's columns by name, whatever their letter case or spacing."""

import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc

from fl_dp.data.columns import Column
from fl_dp.data.keys import folded, listed, shown
from fl_dp.errors import InputError

# By folded name, in the order of the file.
Table = dict[str, Column]


def named_columns(columns: Sequence[Column]) -> Table:
    named: Table = {}
    for position, column in enumerate(columns, 1):
        key = folded(column.name)
        if is_unnamed(key):
            if is_blank(column) or (not named and _is_index(column)):
                continue
            if not key:
                first = int(pc.not_equal(column.text(), "").to_numpy().argmax())
                raise InputError(
                    f"{column.path}: column {column.place or position} has values but no name, "
                    f"first in row {first + 1 if column.rows is None else column.rows[first]}. "
                    "Delete them, or name it in the header; data.ignore can then drop it."
                )
        if named.setdefault(key, column) is not column:
            raise _twice(column)
    return named


def wanted_columns(columns: Sequence[Column], names: Sequence[str], wanter: str) -> Table:
    """Just the columns with these `names`, in that order. No cell has a say in it."""
    found: dict[str, Column | None] = dict.fromkeys(map(folded, names))
    for column in columns:
        if (key := folded(column.name)) in found:
            if found[key] is not None:
                raise _twice(column)
            found[key] = column
    if lacking := [name for name in names if found[folded(name)] is None]:
        raise lacking_columns(columns[0].path, lacking, wanter)
    return {key: column for key, column in found.items() if column is not None}


def lacking_columns(path: Path, names: Sequence[str], wanter: str) -> InputError:
    return InputError(
        f"{path} has no column named {listed(names)}, which {wanter} needs. Add it, or correct "
        "its name in the header."
    )


def is_unnamed(key: str) -> bool:
    # The second form is what pandas calls such a column once it has read it.
    return bool(re.fullmatch(r"|unnamed: [\d.]+", key))


def is_blank(column: Column) -> bool:
    return bool(pc.unique(column.text()).to_pylist() == [""])


def _is_index(column: Column) -> bool:
    """Whole numbers or names that never repeat."""
    distinct = pc.count_distinct(column.text()).as_py() == len(column)
    return distinct and (column.is_typed_text or not (column.numbers() % 1 > 0).any())


def _twice(column: Column) -> InputError:
    return InputError(f"{column.path} has two columns named {shown(column.name)}. Rename one.")
