"""A schema file: what is public about each column of a table."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from fl_dp.base.atomic import expanded
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed, shown
from fl_dp.data.limits import LIMITS, check_depth, check_limit, check_settings_size
from fl_dp.data.source import reading

FORMAT = 1
_LARGEST = float(np.finfo(np.float32).max)
_FORMS = "{range: [LOW, HIGH]}, {categories: [A, B]}, {classes: [A, B]} or ignore"


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def deviation(self) -> float:
        """The public stand-in for a standard deviation: the range is two to either side."""
        return (self.high - self.low) / 4


@dataclass(frozen=True)
class Listed:
    """Categories or classes: the name of each, and the values that stand for it in a table."""

    names: tuple[str, ...]
    values: tuple[tuple[str, ...], ...]
    are_classes: bool


@dataclass(frozen=True)
class Schema:
    path: Path
    # In the order of the file. An ignored column has None.
    columns: dict[str, Range | Listed | None]
    # Whether it still says that its values were taken from the data.
    draft: bool = False

    @property
    def labels(self) -> list[str]:
        """The columns that have classes."""
        return [n for n, kind in self.columns.items() if getattr(kind, "are_classes", False)]


class _MistakeError(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


class _Composer(yaml.BaseLoader):
    """Stops at the limits. An alias counts as all that it stands for."""

    def __init__(self, path: Path) -> None:
        check_settings_size(path, path.stat().st_size)
        super().__init__(path.read_bytes())
        self.path, self.depth, self.size = path, 0, 0
        self.sizes: dict[str | None, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self.size
        self.depth += 1
        check_depth(self.path, self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self.size += self.sizes.get(event.anchor, 0)
            source = f"{self.path}, with its aliases written out,"
            check_limit("bytes of settings", self.size, source, "List fewer values.")
        else:
            self.size += len(getattr(event, "value", "")) + len(", ")
            self.sizes[event.anchor] = self.size - before
        return node


def read_schema(name: str | Path) -> Schema:
    path = expanded(name)
    if not path.is_file():
        raise InputError(
            f"The schema {name} is not a file. Check the path, or draft one with fl-dp schema."
        )
    with reading(path, "YAML"):
        try:
            # Nodes keep each value as it was written, where loading would turn NO into False and
            # 1.10 into 1.1, and keep only the last of two equal keys.
            root = _Composer(path).get_single_node()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(
                f"{path}, line {line}, is not YAML ({error.problem}). Indent with spaces, close "
                "each bracket, and quote text that holds a colon or starts with a sign such as >."
            ) from None
    if root is None:
        raise InputError(f"The schema {path} is empty. Draft one with fl-dp schema.")
    try:
        return _schema(path, root)
    except _MistakeError as mistake:
        raise InputError(f"{path}, {mistake}") from None


def _schema(path: Path, root: Node) -> Schema:
    top = _mapping(root, f"A schema is a mapping with format: {FORMAT} and columns.")
    if "format" not in top:
        raise _MistakeError(root, f"The schema has no format. Add the line format: {FORMAT}.")
    if (version := _text(top["format"])) != str(FORMAT):
        is_newer = version.isdecimal() and int(version) > FORMAT
        raise _MistakeError(
            top["format"],
            f"The schema has format {shown(version)}, and this fl-dp reads format {FORMAT}. "
            + ("Upgrade fl-dp." if is_newer else f"Write format: {FORMAT}."),
        )
    for key in (key for key in top if key not in ("format", "columns", "draft")):
        raise _MistakeError(
            top[key], f"{shown(key)} is not a key of a schema. It has format, columns and draft."
        )
    draft = _text(top["draft"]).lower() if "draft" in top else "false"
    if draft not in ("true", "false"):
        raise _MistakeError(top["draft"], "draft must be true or false.")
    wanted = f"columns must map each column's name to {_FORMS}."
    if "columns" not in top:
        raise _MistakeError(root, wanted)
    columns = _mapping(top["columns"], wanted)
    return Schema(path, {n: _column(n, node) for n, node in columns.items()}, draft == "true")


def _column(name: str, node: Node) -> Range | Listed | None:
    if isinstance(node, ScalarNode) and folded(node.value) == "ignore":
        return None
    wanted = f"The column {shown(name)} must be one of {_FORMS}."
    (key, value), *others = _mapping(node, wanted).items()
    if "ignore" in map(folded, [key, *dict(others)]):
        raise _MistakeError(
            node,
            f"To leave the column {shown(name)} out, write only the word ignore after its name "
            "and colon, without braces or a value. To use it, delete ignore.",
        )
    if others or key not in ("range", "categories", "classes"):
        raise _MistakeError(node, f"{wanted} It has {listed([key, *dict(others)])}.")
    return _range(name, value) if key == "range" else _listed(name, key, value)


def _range(name: str, node: Node) -> Range:
    wanted = f"The range of {shown(name)} must be two finite numbers, as in [0, 2.5]."
    try:
        low, high = map(float, _texts(node, wanted))
    except ValueError:
        raise _MistakeError(node, wanted) from None
    if not all(math.isfinite(end) and abs(end) <= _LARGEST for end in (low, high)):
        raise _MistakeError(node, wanted)
    if not Range(low, high).deviation > 0:
        raise _MistakeError(
            node,
            f"The range of {shown(name)} goes from {low:g} to {high:g}. Put a lower end first.",
        )
    return Range(low, high)


def _listed(name: str, key: str, node: Node) -> Listed:
    wanted = f"The {key} of {shown(name)} must be a list, or map each name to a list of values."
    if isinstance(node, MappingNode):
        groups = [
            (group, (_text(values),) if isinstance(values, ScalarNode) else _texts(values, wanted))
            for group, values in _mapping(node, wanted).items()
        ]
    else:
        groups = [(value, (value,)) for value in _texts(node, wanted)]
    seen: set[str] = set()
    for value in (value for _, values in groups for value in values):
        if value in seen:
            raise _MistakeError(node, f"{shown(name)} lists {shown(value)} twice. List it once.")
        seen.add(value)
    least = 2 if key == "classes" else 1
    if not least <= len(groups) <= LIMITS[key]:
        raise _MistakeError(
            node, f"{shown(name)} needs from {least} to {LIMITS[key]:,} {key}, not {len(groups):,}."
        )
    names, values = zip(*groups, strict=True)
    return Listed(names, values, key == "classes")


def _mapping(node: Node, wanted: str) -> dict[str, Node]:
    if not isinstance(node, MappingNode) or not node.value:
        raise _MistakeError(node, wanted)
    found: dict[str, tuple[str, Node]] = {}
    for key, value in node.value:
        if not (name := _text(key)):
            raise _MistakeError(key, "A name is empty. Fill it in.")
        if folded(name) in found:
            raise _MistakeError(key, f"{shown(name)} is given twice. Keep one of them.")
        found[folded(name)] = name, value
    return dict(found.values())


def _texts(node: Node, wanted: str) -> tuple[str, ...]:
    if not isinstance(node, SequenceNode) or not node.value:
        raise _MistakeError(node, wanted)
    return tuple(map(_text, node.value))


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise _MistakeError(
            node, "A single value belongs here. Quote text that holds a colon or brackets."
        )
    if re.search("[\ud800-\udfff]", node.value):
        raise _MistakeError(node, "An escape here is no character. Write the character itself.")
    return str(node.value).strip()
