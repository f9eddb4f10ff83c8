"""Quoting names and paths, as people type them, so that Hydra's grammar reads them as text.

Lists, sweeps, interpolations and quotes keep their meaning. The schema says which keys hold text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fl_dp.base.config.schema import (
    OPEN_GROUPS,
    ByClient,
    Classes,
    Config,
    Names,
    PretrainedConfig,
    Text,
    Texts,
)

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_ASSIGNMENT = re.compile(r"(\+{0,2})([\w.]+)=(.*)", re.DOTALL)
# An escape or a quoted item hides its commas and brackets. A quote within a word is a letter.
_TOKEN = re.compile(
    r"""\\.|(?:^|(?<=[,\[{]))\s*(['"])(?:\\.|(?!\1).)*\1(?=\s*([,:\]]|$))|.""", re.S
)
_LISTS = (Texts, Names | None, Classes)


def quoted(override: str) -> str:
    """Add any quotes that Hydra needs to one override."""
    if not (found := _ASSIGNMENT.fullmatch(override)):
        return override
    sign, key, typed = found.groups()
    kind = _types().get(key)
    # Of a factory's argument we know no type.
    is_argument = kind is None and key.partition(".")[0] in OPEN_GROUPS
    if not (is_argument or kind in (Text, Text | None, ByClient, *_LISTS)):
        return override
    # Hydra's choice() would drop the quotes again.
    values = _items(typed[7:-1] if _encloses(typed, "choice(", ")") else typed)
    changed = [_value(value, kind) for value in values]
    return override if changed == values else f"{sign}{key}={','.join(changed)}"


@lru_cache(maxsize=4096)
def parsed(override: str) -> Override | None:
    """Parse one override, or return None if Hydra cannot."""
    with suppress(HydraException):
        return OverridesParser.create().parse_override(override)
    return None


def literal(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@cache
def _types() -> dict[str, Any]:
    folders = dict.fromkeys(("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"), Text)
    return dict([*_types_in(Config), *_types_in(PretrainedConfig, "model.")]) | folders


def _types_in(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(section, include_extras=True).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _types_in(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


def _value(typed: str, kind: Any) -> str:
    if kind == ByClient:
        return _by_client(typed)
    if kind in (None, *_LISTS) and _encloses(typed, "[", "]"):
        # A class has always been named True by true.
        item = None if kind in (None, Classes) else Text
        return f"[{','.join(_value(each, item) for each in _items(typed[1:-1]))}]"
    if (read := parsed(f"key={typed}")) is None:
        return typed if kind is None and _encloses(typed, "{", "}") else literal(typed)
    value = read.value()
    # Of the columns named 1.50, 007 and true, Hydra would make other values.
    is_altered = isinstance(value, int | float) and (type(value), str(value)) != (int, typed)
    return literal(typed) if is_altered and kind not in (None, Classes) else typed


def _by_client(typed: str) -> str:
    """Hydra's keys cannot be quoted, so the schema also takes the whole mapping as text."""
    if not _encloses(typed, "{", "}") or parsed(f"key={typed}"):
        return typed
    pairs = (item.rpartition(":") for item in _items(typed[1:-1]))
    targets = {name.strip().strip("'\""): target.strip() for name, _, target in pairs}
    return literal(json.dumps(targets, ensure_ascii=False))


def _depths(text: str) -> Iterator[tuple[str, int]]:
    """Each token, with the number of brackets that are open after it."""
    awaited: list[str] = []
    for token in (found[0] for found in _TOKEN.finditer(text)):
        if token in _CLOSING:
            awaited.append(_CLOSING[token])
        elif awaited[-1:] == [token]:
            awaited.pop()
        yield token, len(awaited)


def _items(text: str) -> list[str]:
    items = [""]
    for token, depth in _depths(text):
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    # A backslash keeps the space that follows it.
    return [re.sub(r"^\s+|(?<!\\)\s+$", "", item) for item in items]


def _encloses(text: str, start: str, end: str) -> bool:
    """Whether `start` and `end` are one pair, as in `[a,b]` and not in `[kg] of [a]`."""
    if not (text.startswith(start) and text.endswith(end)):
        return False
    return all(depth for _, depth in _depths(text[len(start) - 1 : -1]))
