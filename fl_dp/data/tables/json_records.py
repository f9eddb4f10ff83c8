"""Reads JSON Lines, and JSON lists of records."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded
from fl_dp.data.limits import check_depth, check_empty_cells, check_table_size, naming_depth
from fl_dp.data.source import BLOCK_BYTES, lines_apart, read_within_limits, reading, unpacked
from fl_dp.data.tables.columns import Column, json_cells
from fl_dp.data.tables.layouts import Wanted, arrow_cells, in_batches, named_keys, typed_columns

_KIND = "JSON in UTF-8, with an object for each example"
_NESTED = {dict, list}
# From here on, Arrow writes a float with an exponent.
_PLAIN_FLOAT = 10**10


def read_records(path: Path, config: DataConfig, names: Sequence[str]) -> list[Column]:
    import pandas as pd

    with reading(path, _KIND):
        records = _records(path)
        if config.texts and (parents := _parents(named_keys(config, ()))):
            records = [dict(_opened(record.items(), parents)) for record in records]
        width = empty = 0
        for fields, left_out in _fields(path, records, len(records), 1):
            check_table_size(path, len(records), width := width + fields)
            check_empty_cells(path, empty := empty + left_out)
        # pandas.read_json would round long ids beside a null, and guess dates from names.
        frame = pd.DataFrame(records, dtype=object)
        # Arrow would give all texts, or all lists of tags, a type that one of them can change.
        texts, tags = set(map(folded, config.texts)), set(map(folded, config.labels))
        by_cell = {
            name.strip(): json_cells(values)
            for name, values in zip(map(str, frame), frame.to_numpy().T, strict=True)
            if folded(name) in texts
            or (texts and folded(name) in tags and not _NESTED.isdisjoint(map(type, values)))
        }
        table = pa.table(
            {n: by_cell.get(str(n).strip()) or arrow_cells(v) for n, v in frame.items()}
        )
    columns = [
        replace(column, is_json=True) if column.name in by_cell else column
        for column in typed_columns(table, path, config, names)
    ]
    if texts:
        others = named_keys(config, ()) - set(map(folded, [*by_cell, *config.ignore]))
        kept = (name for name in frame if folded(name) in others)
        is_regular = all(_are_alike([record.get(name) for record in records]) for name in kept)
    else:
        is_regular = not config.keeps_rows_apart or config.schema is not None or _are_alike(records)
    return columns if is_regular else [replace(column, is_irregular=True) for column in columns]


def _are_alike(values: list[Any]) -> bool:
    """Tell whether all have the same keys in the same order, and each key one kind of value."""
    kinds = {float if type(value) is int else type(value) for value in values}
    if kinds == {dict}:
        keys = {tuple(value) for value in values}
        return len(keys) == 1 and all(_are_alike([v[key] for v in values]) for key in keys.pop())
    if kinds == {list}:
        return _are_alike([item for value in values for item in value])
    # Beside a fraction a long number is spelled otherwise, and a longer one makes text of all.
    longest = _PLAIN_FLOAT if any(type(value) is float for value in values) else 2**63
    if any(type(value) is int and abs(value) >= longest for value in values):
        return False
    return _NESTED.isdisjoint(kinds) and len(kinds - {type(None)}) <= 1


def read_record_rows(path: Path, wanted: Wanted) -> Iterator[list[Column]]:
    """Read a node's JSON Lines, in which each line is one row whatever it holds."""
    keys = list(map(folded, wanted.names))
    parents = _parents(keys)

    def chosen(line: str) -> list[str] | None:
        try:
            record = json.loads(line, parse_float=_Number, parse_int=_Number, parse_constant=str)
            cells = {folded(n): v for n, v in _opened(record.items(), parents) if v is not None}
            return [_written(cells.get(key, "")).encode(errors="replace").decode() for key in keys]
        except (ValueError, AttributeError, RecursionError):
            return None

    lines = lines_apart(path, wanted.width, limits_bytes=wanted.limits_bytes)
    return in_batches(path, wanted, ((number, chosen(line)) for number, line in lines))


def _parents(keys: Iterable[str]) -> set[str]:
    """Name the objects and lists that hold these cells."""
    return {key[: mark.start()] for key in keys for mark in re.finditer(r"[.\[]", key)}


def _opened(items: Iterable[tuple[str, Any]], parents: set[str]) -> Iterator[tuple[str, Any]]:
    """Give each part of `parents` a name of its own, so that no other row has a say in its type."""
    for name, value in items:
        if type(value) not in _NESTED or folded(name) not in parents:
            yield name, value
        elif isinstance(value, dict):
            yield from _opened(((f"{name.strip()}.{k}", v) for k, v in value.items()), parents)
        else:
            yield from _opened(((f"{name.strip()}[{n}]", v) for n, v in enumerate(value)), parents)


class _Number(str):
    """A number as the file spells it."""


def _written(value: Any) -> str:
    return json.dumps(_parsed(value), ensure_ascii=False) if type(value) in _NESTED else str(value)


def _parsed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parsed(part) for key, part in value.items()}
    if isinstance(value, list):
        return [*map(_parsed, value)]
    return json.loads(value) if isinstance(value, _Number) else value


def _records(path: Path) -> list[dict[str, Any]]:
    with unpacked(path) as file:
        is_list = file.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    text = read_within_limits(path, by_line=not is_list, markup=True).content.decode("utf-8-sig")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not is_list:
        text = "[" + re.sub(r"\}(?=[ \t]*\n\s*\{)", "},", text) + "]"
    with naming_depth(path):
        records: list[dict[str, Any]] = json.loads(text)
    if not all(isinstance(record, dict) for record in records) or (
        not is_list and len(records) == 1 and _holds_table(records[0])
    ):
        raise InputError(
            f"{path} is not {_KIND}. Save a list of them, or one on each line. In pandas, "
            'that is to_json(orient="records").'
        )
    return records


def _fields(path: Path, values: list[Any], slots: int, depth: int) -> Iterator[tuple[int, int]]:
    """Count, level by level, the plain keys and the cells left out, for the limits.

    Each key of any object becomes a column with a cell in all `slots`.
    """
    check_depth(path, depth)
    keys: set[str] = set()
    inner: dict[str, list[Any]] = defaultdict(list)
    items, given = [], 0
    for value in values:
        if isinstance(value, dict):
            keys.update(value)
            given += len(value)
            if not _NESTED.isdisjoint(map(type, value.values())):
                for key, part in value.items():
                    if type(part) in _NESTED:
                        inner[key].append(part)
        elif isinstance(value, list) and not _NESTED.isdisjoint(map(type, value)):
            items += value
    yield len(keys) - len(inner), slots * len(keys) - given
    for parts in inner.values():
        yield from _fields(path, parts, slots, depth + 1)
    if items:
        yield from _fields(path, items, len(items), depth + 1)


def _holds_table(record: dict[str, Any]) -> bool:
    """Recognise pandas's default form, with an object or a list for each column."""
    return len(record) > 1 and all(isinstance(value, dict | list) for value in record.values())
