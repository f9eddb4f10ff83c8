"""Reads one cell as text, as a chat, or as words or tags. No cell has a say in how another is."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from fl_dp.base.errors import InputError
from fl_dp.data.forms import NO_LABEL
from fl_dp.data.keys import listed, shown
from fl_dp.data.raw import tidy_text
from fl_dp.data.tables.columns import Column, json_cells
from fl_dp.data.text_forms import canonical, is_chat, tag_numbers

# A text, word or number as Python prints it, or an object's end, and any space before another.
_PRINTED = re.compile(
    r"""(?:('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|None|True|False)|(\d++|\}|['"].*))"""
    r"""(\s++(?=['"\d{-]))?""",
    re.DOTALL,
)
_BEGINS_CHAT = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_BEGINS_WORDS = re.compile(r"""\[('[^']*'|"[^"]*"),?\s*['"]""")


class BadCell(ValueError):
    """Its text follows the cell's own in a message."""


def flattened(column: Column) -> Column:
    """Turn Arrow's lists and objects into JSON, so that the column has a text for each cell."""
    if not pa.types.is_nested(column.cells.type):
        return column
    cells = json_cells(column.cells.to_pylist(), column.levels)
    return replace(column, cells=cells, is_json=True, levels=())


def values_in(column: Column) -> list[Any]:
    texts = column.text().to_pylist()
    return [text and json.loads(text) for text in texts] if column.is_json else texts


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple | Mapping):
        raise BadCell(
            "is no plain text. Join each row's parts into one text. For a list of words set "
            "task=tagging, and for a chat task=language_model."
        )
    return tidy_text(value if isinstance(value, str) else json.dumps(canonical(value)))


def as_text_or_chat(value: Any) -> Any:
    """A text table holds a chat as JSON."""
    if not is_chat(chat := _unpacked(value)):
        if isinstance(value, list | tuple | Mapping):
            raise BadCell(
                'is neither text nor a chat, which is a list such as [{"role": "user", "content": '
                '"Hello"}]. Correct it.'
            )
        if chat is value and _BEGINS_CHAT.match(str(value)):
            raise BadCell("begins as a chat does, and is not valid JSON. Correct it.")
        return as_text(value)
    return [_message(each) for each in chat]


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    content = given.get("content")
    if isinstance(content, list):
        # As OpenAI's interface allows.
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "\n".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if content is None and given.get("tool_calls"):
        content = ""
    if not isinstance(content, str | int | float):
        raise BadCell('has a message without text under "content". Correct it.')
    message = {key: value for key, value in given.items() if value is not None}
    return message | {"content": as_text(content)}


def as_words(value: Any) -> list[str]:
    if isinstance(found := _unpacked(value), str) and _BEGINS_WORDS.match(found):
        raise BadCell("begins as a list does, and is not valid JSON. Correct it.")
    words = found if isinstance(found, list | tuple | Mapping) else as_text(value).split()
    if isinstance(words, Mapping) or not all(isinstance(w, str | int | float) for w in words):
        raise BadCell("is no list of words or tags. Correct it.")
    return [*map(as_text, words)]


def as_tags(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Number tags by their names. A number is a place among classes that are no numbers."""
    by_place = not any(map(_is_whole, classes))
    tags = [int(n) if n == str(NO_LABEL) or (by_place and _is_whole(n)) else n for n in names]
    try:
        return tag_numbers(tags, classes).tolist()
    except InputError:
        known = {*classes, NO_LABEL, *range(len(classes))}
        unknown = next(str(tag) for tag in tags if tag not in known)
        raise BadCell(
            f"has the tag {shown(unknown)}, which is not among {listed(classes)}. Correct it, or "
            "list all tags in data.classes."
        ) from None


def tagged(sentence: list[str], tags: Any, classes: Sequence[str]) -> tuple[list[str], list[int]]:
    numbers = as_tags(as_words(tags), classes)
    if len(sentence) != len(numbers):
        raise BadCell(f"has {len(numbers):,} tags for {len(sentence):,} words. Give each word one.")
    return sentence, numbers


def tags_as_found(names: set[str]) -> set[Any]:
    names = names - {str(NO_LABEL)}
    return set(map(int, names)) if all(map(_is_whole, names)) else names


def _is_whole(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", name))


def _unpacked(value: Any) -> Any:
    """Read a list that is written as JSON, or as pandas saves one. Leave anything else."""
    if isinstance(value, str) and value[:1] == "[" and value[-1:] == "]":
        for as_json in (str, partial(_PRINTED.sub, _as_json)):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                # A text that is not Unicode would end a tokeniser.
                json.dumps(
                    found := json.loads(as_json(value), strict=False), ensure_ascii=False
                ).encode()
                return found
    return value


def _as_json(printed: re.Match[str]) -> str:
    """Python's parser gets one value at a time, since a whole hostile cell can crash it."""
    part = printed[1] or printed[2]
    part = part if printed[2] else json.dumps(ast.literal_eval(part))
    # NumPy prints no commas.
    return part + "," * bool(printed[3])
