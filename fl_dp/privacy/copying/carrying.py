"""Finding a shared variable that could carry one client's data to the next.

That takes a write and a read. Writes are seen as they happen, whatever led to them. Reads are found
in the source, so a list that the code only appends to is a log, and carries nothing.
"""

import ast
import gc
import inspect
import textwrap
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fl_dp.privacy.copying.pickling import is_users, methods_of
from fl_dp.privacy.copying.surroundings import digest, reached, variables_of


class _Seen(NamedTuple):
    # It sees into small values. The identities and versions of their parts cover large ones.
    marks: tuple[str, list[tuple[int, int]]]
    # Holding them keeps their identities from being used again.
    parts: list[Any]


class Carriers:
    """The variables that `code` can reach, and that it or the `others` read."""

    def __init__(self, code: Sequence[Any], others: Sequence[Any] = ()) -> None:
        self.code = code
        functions = [part for part in reached([*code, *others]) if isinstance(part, FunctionType)]
        self._read = {name for function in functions for name in _names_read(function)}

    def snapshot(self) -> dict[tuple[int, str], _Seen]:
        found = {}
        for part in reached(self.code):
            for label, get, _ in variables_of(part):
                value, name = get(), label.rpartition(".")[2]
                # A default has no name, and the methods of the user's own object may read it.
                if name in self._read or not name.isidentifier() or _has_methods(value):
                    found[id(part), label] = _seen(value)
        return found

    def written_since(self, before: dict[tuple[int, str], _Seen]) -> list[str]:
        now = self.snapshot().items()
        return [key[1] for key, seen in now if key not in before or before[key].marks != seen.marks]


def _seen(value: Any) -> _Seen:
    if hasattr(type(value), "cache_info"):
        value = list(filter(_may_be_written, _cached_results(value)))
    parts = list(_parts(value))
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


def _names_read(function: FunctionType) -> Iterator[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):
        yield from _names_in(function.__code__)
        return
    written = {id(link) for node in ast.walk(tree) for link in _only_written(node)}
    for node in ast.walk(tree):
        match node:
            # A text may be the name that `getattr` is given.
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                yield from [name] * (id(node) not in written)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _only_written(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the links of `a.b[c]`, if it is assigned to, or a method's result is dropped."""
    heads: Iterable[ast.expr] = ()
    match statement:
        case ast.Assign(targets=targets):
            heads = targets
        case ast.AugAssign(target=head) | ast.Expr(value=ast.Call(func=ast.Attribute(value=head))):
            heads = [head]
    for link in heads:
        while isinstance(link, ast.Attribute | ast.Subscript | ast.Call):
            yield link
            link = link.func if isinstance(link, ast.Call) else link.value
        yield link
