"""A first schema, taken from a table for a person to correct."""

import math
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column, DecimalMarkError, categories
from fl_dp.data.fitting import Categories, looks_like_ids, read_feature
from fl_dp.data.keys import check_roles, folded, shown
from fl_dp.data.labels import mostly_distinct
from fl_dp.data.named_columns import named_columns
from fl_dp.data.schema import FORMAT
from fl_dp.data.sites import site_tables
from fl_dp.data.table_files import is_table, read_table
from fl_dp.errors import InputError

_PREAMBLE = f"""\
# A draft, which is not public: its ranges, categories and classes were taken from the data.
# Replace each with what is known without the data, and then delete the line "draft: true".
# A column has a range, categories or, if it is the label, classes. Any other is marked ignore.
format: {FORMAT}
draft: true
columns:
"""
# More different whole numbers than this are taken for a quantity.
_MOST_CODES = 7

# What the schema says of a column, and a remark for whoever corrects it.
_Entry = tuple[dict[str, list[Any]] | str, str]


def draft_schema(path: Path, config: DataConfig, task: str) -> str:
    """The YAML for a table, or for a folder with a table for each site."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder. Check the path.")
    if not (is_table(path) or path.is_dir()):
        raise InputError(f"{path} is not a table of a known type. Save it as CSV.")
    files = [path] if is_table(path) else site_tables(path).values()
    tables = [named_columns(read_table(file, config)) for file in files]
    names: dict[str, str] = {}
    for key, column in (item for table in tables for item in table.items()):
        names.setdefault(key, column.name)
    check_roles(config, [*names.values()], f"the columns of {path}")
    lines = []
    for key, name in names.items():
        columns = [table[key] for table in tables if key in table]
        entry, remark = _entry(columns, config, task)
        if len(columns) < len(tables):
            entry, remark = "ignore", "Some sites lack it."
        line = f"  {_flow(name)}: {_flow(entry)}"
        lines.append(f"{line}  # {remark}\n" if remark else f"{line}\n")
    return _PREAMBLE + "".join(lines)


def _entry(columns: Sequence[Column], config: DataConfig, task: str) -> _Entry:
    name = columns[0].name
    key = folded(name)
    if key in map(folded, (*config.ignore, config.client or "")):
        return "ignore", ""
    is_label, exact = key in map(folded, config.labels), key in map(folded, config.categorical)
    try:
        with warnings.catch_warnings(action="ignore"):
            feature = read_feature(columns, len(columns), exact)
    except InputError as error:
        # The decimal mark bears on every column: beside 2,5 a 1.234 is over a thousand.
        if is_label or (isinstance(error, DecimalMarkError) and all(map(_has_commas, columns))):
            raise
        warnings.warn(f"The draft ignores {shown(name)}. {error}", stacklevel=1)
        return "ignore", "Ids, free text, dates, or numbers mixed with text."
    if isinstance(feature, Categories):
        values: list[Any] = list(feature.names)
    else:
        present = feature.values[~np.isnan(feature.values)]
        distinct = np.unique(present)
        whole = not (distinct % 1).any()
        if not is_label and (looks_like_ids(name, present) or (whole and _count_rows(present))):
            return "ignore", "It looks like an id."
        if is_label:
            coded = whole and task != "regression"
            coded &= task == "classification" or not mostly_distinct(len(distinct), len(present))
        else:
            coded = whole and len(distinct) <= min(_MOST_CODES, len(present) / 2)
        if len(distinct) and not coded:
            return {"range": _rounded(distinct[0], distinct[-1])}, "For task=regression." * is_label
        values = list(map(int, distinct))
        if max(map(abs, values), default=0) >= 2**53:
            # A float has lost the last digits of such codes.
            values = list(categories([c.take(~c.missing()) for c in columns], exact=True)[1])
    if not values:
        return "ignore", "It is empty."
    if is_label:
        return {"classes": values}, "Add the other classes." * (len(values) < 2)
    may_count = len(values) > 2 and not isinstance(feature, Categories)
    return {"categories": values}, "Give it a range if these are amounts." * may_count


def _has_commas(column: Column) -> bool:
    """Whether it is a column of numbers under data.decimal=comma."""
    return not (np.isnan(replace(column, decimal="comma").numbers()) & ~column.missing()).any()


def _count_rows(values: NDArray[np.float64]) -> bool:
    """Whether whole numbers never repeat and leave few gaps."""
    return len(np.unique(values)) == len(values) > 20 and float(np.ptp(values)) < 2 * len(values)


def _rounded(low: float, high: float) -> list[int | float]:
    """Outwards, to the leading digit of the distance between them."""
    digits = -math.floor(math.log10(max(high - low or abs(high) or 1, 1e-30)))
    step = 10.0**-digits
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    ends = [round(steps * step, digits) for steps in (first, max(last, first + 1))]
    return [int(end) if end % 1 == 0 and abs(end) < 1e16 else end for end in ends]


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # Whole numbers need no quotes, and whatever does not print is escaped.
        if re.fullmatch(r"0|-?[1-9][0-9]*", text):
            return self.represent_scalar("tag:yaml.org,2002:int", text)
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _flow(value: Any) -> str:
    """On one line, quoted wherever YAML would read it as something else."""
    listed = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=sys.maxsize
    )
    return listed.strip()[1:-1]
