"""Finding a shared variable that could carry one client's data to another, or to the server.

That takes a write and a read. The source shows most of both before training, however large or
opaque the value. Writes through another name are seen as they happen. A list that the code only
appends to is a log, and carries nothing.
"""

import ast
import gc
import inspect
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fl_dp.privacy.copying.pickling import is_users, methods_of
from fl_dp.privacy.copying.surroundings import CODE, digest, reached, variables_of
from fl_dp.privacy.copying.template import ATOMS

# Each client looks at so many items of a container, so that a long one costs little.
_MOST_PARTS = 4096
# These, and torch's that end in an underscore, write to the object that they are called on.
_WRITING = re.compile(r"append.*|extend.*|add|insert|update|setdefault|load_state_dict|.*[^_]_")


class _Uses(NamedTuple):
    """The names in one function. Those of attributes begin with a dot."""

    read: set[str]
    written: set[str]


def read_by(code: Sequence[Any]) -> dict[Any, str]:
    """Return the label of each shared variable that `code` reads, by its identity."""
    return _used(code, {id(each): _uses(each).read for each in _functions(code)})


def written_by(code: Sequence[Any], but_for: Collection[str] = ()) -> dict[Any, str]:
    """The same for those that its source writes to, `but_for` the functions of these names."""
    functions = (each for each in _functions(code) if each.__name__ not in but_for)
    return _used(code, {id(each): _uses(each).written for each in functions})


def _functions(code: Sequence[Any]) -> Iterator[FunctionType]:
    return (part for part in reached(code) if isinstance(part, FunctionType))


def _used(code: Sequence[Any], names: dict[int, set[str]]) -> dict[Any, str]:
    anywhere, found = set[str]().union(*names.values()), {}
    for part in reached(code):
        for label, get, _ in variables_of(part):
            name, value = _name_in(label), get()
            is_used = name in (anywhere if name.startswith(".") else names.get(id(part), ()))
            if is_used and not isinstance(value, CODE):
                # One list may go by several names, and one number may be several variables.
                found[name.lstrip(".") if type(value) in ATOMS else id(value)] = label
    return found


def _name_in(label: str) -> str:
    """As the source has it: Python puts a class's name before that of a private attribute."""
    return re.sub(r"^.*\.(_\w+?(?=__))?", ".", label)


# Writes as they happen


class _Seen(NamedTuple):
    # It sees into small values. The identities and versions of their parts cover large ones.
    marks: tuple[str, list[tuple[int, int]]]
    # Holding them keeps their identities from being used again.
    parts: list[Any]


@dataclass
class Carriers:
    """Watches the variables of `code` that are read. It needs no source, which a worker lacks."""

    code: Sequence[Any] = ()
    names: Collection[str] = ()

    def watch(self, code: Sequence[Any], others: Sequence[Any]) -> None:
        """Begin, for what `code` or the `others` read."""
        read = read_by(both := [*code, *others])
        # An attribute may not exist yet, and one object may have another name in each function.
        attributes = (n for each in _functions(both) for n in _uses(each).read if n[0] == ".")
        variables = (variable for part in reached(code) for variable in variables_of(part))
        aliases = (label for label, get, _ in variables if id(get()) in read)
        self.code, self.names = code, {*attributes, *aliases, *read.values()}

    def snapshot(self) -> dict[tuple[int, str], _Seen]:
        found = {}
        for part in reached(self.code):
            for label, get, _ in variables_of(part):
                value, is_read = get(), label in self.names or _name_in(label) in self.names
                # A default has no name, and the methods of the user's own object may read it.
                if is_read or " " in label or _has_methods(value):
                    found[id(part), label] = _seen(value)
        return found

    def written_since(self, before: dict[tuple[int, str], _Seen]) -> list[str]:
        now = self.snapshot().items()
        return [key[1] for key, seen in now if key not in before or before[key].marks != seen.marks]


def _seen(value: Any) -> _Seen:
    if hasattr(type(value), "cache_info"):
        value = list(filter(_may_be_written, _cached_results(value)))
    if isinstance(value, nn.Module):
        value = [*value.parameters(), *value.buffers()]
    parts = list(islice(_parts(value), _MOST_PARTS))
    versions = [(id(part), _version(part)) for part in parts]
    return _Seen((f"{digest(value)}{_version(value)}", versions), parts)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | deque | set) else ()


def _version(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _has_methods(value: Any) -> bool:
    """Whether it is an object with methods of the user's, or begins with one."""
    methods = (
        method for each in (value, *islice(_parts(value), 1)) for method in methods_of(type(each))
    )
    return any(not method.__name__.startswith("__") for method in methods)


def _cached_results(function: Any) -> Iterator[Any]:
    """`functools` shows them to the garbage collector alone: in a dict, or else one by one."""
    for held in gc.get_referents(function):
        is_table = function.cache_info().maxsize is None and type(held) is dict
        if held is not vars(function):
            for result in held.values() if is_table else [held]:
                yield from result if isinstance(result, tuple) else [result]


def _may_be_written(result: Any) -> bool:
    """A cached number, or a tensor as it was made, follows from its key alone."""
    # A cache of limited size also holds a dict of its own links.
    if {type(part).__name__ for part in _parts(result)} == {"_lru_list_elem"}:
        return False
    is_container = isinstance(result, dict | list | set | deque | np.ndarray)
    return is_container or bool(_version(result)) or is_users(type(result))


# The source


def _uses(function: FunctionType) -> _Uses:
    try:
        source = inspect.getsource(function.__code__)
        nodes = list(ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source)))
    except (OSError, SyntaxError):
        return _Uses({dot + n for n in _names_in(function.__code__) for dot in ("", ".")}, set())
    uses, unread = _Uses(set(), set()), set[int]()
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    outer = {*function.__globals__, *function.__code__.co_freevars, *declared}
    outer -= {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    for head, writes in (pair for node in nodes for pair in _heads(node)):
        *_, root = links = list(_links(head))
        unread.update(map(id, links))
        if writes and isinstance(root, ast.Name) and root.id in outer:
            uses.written.update(name for link in links for name in _names_of(link))
    uses.read.update(name for node in nodes if id(node) not in unread for name in _names_of(node))
    return uses


def _heads(statement: ast.AST) -> list[tuple[ast.expr, bool]]:
    """Return what a statement uses without reading it, and whether it surely writes to that."""
    match statement:
        case ast.Assign(targets=targets):
            each = (getattr(target, "elts", [target]) for target in targets)
            return [(head, True) for heads in each for head in heads]
        case ast.AugAssign(target=head):
            return [(head, True)]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=head, attr=method))):
            return [(head, bool(_WRITING.fullmatch(method)))]
    return []


def _links(head: ast.expr) -> Iterator[ast.expr]:
    """Yield `a.b[c]`, `a.b` and `a`."""
    while isinstance(head, ast.Attribute | ast.Subscript | ast.Call):
        yield head
        head = head.func if isinstance(head, ast.Call) else head.value
    yield head


def _names_of(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return [f".{name}"]
        case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
            return [f".{name!s}"]
    return []


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
