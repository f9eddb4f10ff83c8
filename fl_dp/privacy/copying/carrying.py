"""Finding shared state that could carry one client's data to another, or to the server.

Whatever an algorithm holds or reads must be the same after a client's training as before it. So it
does not matter who writes, or how. Reads are found in the source, so a list that is only appended
to is a log, and carries nothing.
"""

import ast
import dis
import gc
import inspect
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from fl_dp.base.errors import InputError
from fl_dp.privacy.copying.checksums import digest_of_part
from fl_dp.privacy.copying.pickling import is_users, methods_of
from fl_dp.privacy.copying.surroundings import CODE, digest, is_users_code, variables_of
from fl_dp.privacy.copying.template import ATOMS, Template

Snapshot = dict[tuple[int, str], Any]


@dataclass
class Carriers:
    """Watches an object, and the variables that its code reads. A worker needs no source for it."""

    held: Any = None
    # The classes, functions and modules in use, and the labels or names of what is watched in them.
    parts: Sequence[Any] = ()
    names: Collection[str] = ()

    def watch(self, held: Any, others: Iterable[Any], entries: Collection[str]) -> None:
        """Begin, also for what the code of `others` reads. fl-dp calls the methods `entries`."""
        self.held, self.parts = held, _in_use(_code_in(held), entries)
        both = [*self.parts, *_in_use(others, entries)]
        read = {id(part): set(_names_read(part)) for part in both if isinstance(part, FunctionType)}
        # An attribute may not exist yet, and one object may have another name in each function.
        attributes = {name for names in read.values() for name in names if name.startswith(".")}
        variables = [
            (label, value, _name_in(label) in (attributes if "." in label else read[id(part)]))
            for part in both
            for label, get, _ in variables_of(part)
            if not isinstance(value := get(), CODE)
        ]
        values = {id(value) for _, value, is_read in variables if is_read}
        self.names = attributes | {
            label
            for label, value, is_read in variables
            # A default has no name, and the methods of the user's own object may read it.
            if is_read or " " in label or _has_methods(value) or _is_among(value, values)
        }

    def snapshot(self) -> Snapshot:
        found = {(0, "what the algorithm holds"): _contents(self.held)}
        for part in self.parts:
            for label, get, _ in variables_of(part):
                if label in self.names or _name_in(label) in self.names:
                    found[id(part), label] = _contents(get())
        return found

    def written_since(self, before: Snapshot) -> list[str]:
        return [key[1] for key, now in self.snapshot().items() if before.get(key) != now]


def _name_in(label: str) -> str:
    """As the source has it: Python puts a class's name before that of a private attribute."""
    return re.sub(r"^.*\.(_\w+?(?=__))?", ".", label)


def _is_among(value: Any, identities: Collection[int]) -> bool:
    return type(value) not in ATOMS and id(value) in identities


def _has_methods(value: Any) -> bool:
    return any(not method.__name__.startswith("__") for method in methods_of(type(value)))


# The code in use


def _in_use(code: Iterable[Any], entries: Collection[str]) -> list[Any]:
    """Follow a member of a class or a module only once some code that is followed has its name."""
    names, waiting, found, unnamed = set(entries), list(code), dict[int, Any](), list[Any]()
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            unnamed += variables_of(part)
            if isinstance(part, type):
                waiting += (each for each in methods_of(part) if each.__name__.startswith("__"))
            elif isinstance(part, FunctionType):
                names.update(_names_in(part.__code__))
                steps = dis.get_instructions(part)
                imported = (sys.modules.get(s.argval) for s in steps if s.opname == "IMPORT_NAME")
                waiting += filter(is_users_code, imported)
        if not waiting:
            named = [v for v in unnamed if "." not in v[0] or _name_in(v[0])[1:] in names]
            unnamed = [variable for variable in unnamed if variable not in named]
            waiting += (each for _, get, _ in named for each in _code_in(get()))
    return list(found.values())


def _code_in(value: Any) -> list[Any]:
    value = value.fget if isinstance(value, property) else value
    if isinstance(value, CODE) or hasattr(type(value), "cache_info"):
        return [*filter(is_users_code, {value, inspect.unwrap(value)})]
    with suppress(InputError):
        return Template(value, "", shares_bulk=True).code
    return []


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


# Values


def _contents(value: Any) -> Any:
    """Digest all of a value, however large. A template finds each part, as it must to copy it."""
    if type(value) in ATOMS or isinstance(value, CODE):
        return digest(value)
    if hasattr(type(value), "cache_info"):
        value = list(filter(_may_be_written, _cached_results(value)))
    try:
        template = Template(value, "")
    except InputError:
        return digest(value)
    return template.pickled, [*map(digest_of_part, template.arrays)]


def _cached_results(function: Any) -> Iterator[Any]:
    """`functools` shows them to the garbage collector alone: in a dict, or else one by one."""
    for held in gc.get_referents(function):
        is_table = function.cache_info().maxsize is None and type(held) is dict
        if held is not vars(function):
            for result in held.values() if is_table else [held]:
                yield from result if isinstance(result, tuple) else [result]


def _may_be_written(result: Any) -> bool:
    """A cached number, or a tensor as it was made, follows from its key alone."""
    if isinstance(result, Tensor):
        return not result.is_inference() and result._version > 0
    # A cache of limited size also holds a dict of its own links.
    if type(result) is dict and {type(v).__name__ for v in result.values()} == {"_lru_list_elem"}:
        return False
    return isinstance(result, dict | list | set | deque | np.ndarray) or is_users(type(result))


# Reads in the source


def _names_read(function: FunctionType) -> Iterator[str]:
    """Those of attributes begin with a dot. Without its source, every name counts."""
    try:
        source = inspect.getsource(function.__code__)
        nodes = list(ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source)))
    except (OSError, SyntaxError):
        return (dot + name for name in _names_in(function.__code__) for dot in ("", "."))
    unread = {id(link) for node in nodes for head in _heads(node) for link in _links(head)}
    return (name for node in nodes if id(node) not in unread for name in _names_of(node))


def _heads(statement: ast.AST) -> list[ast.expr]:
    """Return what is assigned or appended to, or has a method called whose result is dropped."""
    match statement:
        case ast.Assign(targets=targets):
            return [head for target in targets for head in getattr(target, "elts", [target])]
        case ast.AugAssign(target=head) | ast.Expr(value=ast.Call(func=ast.Attribute(value=head))):
            return [head]
        case ast.Call(func=ast.Attribute(value=head, attr="append")):
            return [head]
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
