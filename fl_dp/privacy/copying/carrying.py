"""Finding shared state that could carry one client's data to another, or to the server.

Whatever an algorithm holds or reads must be the same after a client's training as before it. So it
does not matter who writes, or how. Reads are found in the source, so a list that is only appended
to is a log, and carries nothing.
"""

import ast
import dis
import gc
import inspect
import pickle
import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import resolve_name
from queue import Queue
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128

from fl_dp.privacy.copying import generators, pickling
from fl_dp.privacy.copying.checksums import digest_of_part
from fl_dp.privacy.copying.pickling import codes_in, is_users, methods_of
from fl_dp.privacy.copying.surroundings import CODE, digest, is_users_code, variables_of
from fl_dp.privacy.copying.template import parts_of

Snapshot = dict[tuple[int, str], Any]
_MUTABLE = dict, list, set, deque, np.ndarray


@dataclass
class Carriers:
    """Watches an object, and the variables that its code reads. A worker needs no source for it."""

    held: Any = None
    # Classes, functions and modules in use, each with the labels or names of what is watched in it.
    parts: Sequence[tuple[Any, Collection[str]]] = ()

    def watch(self, held: Any, network: Any, datasets: Any, entries: Collection[str]) -> None:
        """Begin, also for what `network` and `datasets` share. fl-dp calls the methods `entries`.

        What only one of those two uses is left to its trial, which allows a hook or a cache.
        """
        own = _in_use(_code_in(held), entries, built=[type(held)])
        sides = [_in_use(code, entries, built=code) for code in map(_code_in, (network, datasets))]
        # Whether a function reads what it encloses is for its source to say.
        holdings = [_mutable_in(network, closed=sides[0]), _mutable_in(*datasets, closed=sides[1])]
        names = _what_is_read([*own, *sides[0], *sides[1]], holdings[0] | holdings[1])
        self.held, self.parts = held, [(part, names) for part in own]
        for side, other, theirs in zip(sides, sides[::-1], holdings[::-1], strict=True):
            variables = [variable for part in other for variable in _values_in(part)]
            labels = {_name_in(label).lstrip(".") for label, _ in variables}
            reached = theirs | _mutable_in(*(value for _, value in variables))
            for part in side:
                shared = {
                    label
                    for label, value in _values_in(part)
                    if _is_watched(label, names)
                    and (_name_in(label).lstrip(".") in labels or _overlaps(value, reached))
                }
                self.parts += [(part, shared)] if shared else []

    def snapshot(self) -> Snapshot:
        values = {(0, "what the algorithm holds"): self.held}
        for part, names in self.parts:
            for label, get, _ in variables_of(part):
                if _is_watched(label, names):
                    values[id(part), label] = get()
        # Many functions may name one large constant.
        distinct = {id(value): value for value in values.values()}
        digests = {key: _contents(value) for key, value in distinct.items()}
        return {key: digests[id(value)] for key, value in values.items()}

    def written_since(self, before: Snapshot) -> list[str]:
        return [key[1] for key, now in self.snapshot().items() if before.get(key) != now]


def _what_is_read(parts: Sequence[Any], held: dict[int, Any]) -> set[str]:
    """Return the labels or names of all variables but logs. Whatever is `held` counts as read."""
    read = {id(part): set(_names_read(part)) for part in parts if isinstance(part, FunctionType)}
    # An attribute may not exist yet, and one object may have another name in each function.
    attributes = {name for names in read.values() for name in names if name.startswith(".")}
    undefined = {
        name
        for part in parts
        if id(part) in read
        for code in codes_in(part.__code__)
        for name in read[id(part)].intersection(code.co_names) - part.__globals__.keys()
    }
    variables = [
        (label, value, _name_in(label) in (attributes if "." in label else read[id(part)]))
        for part in parts
        for label, value in _values_in(part)
    ]
    used = [
        (label, value)
        for label, value, is_read in variables
        # A default has no name, and the methods of the user's own object may read it.
        if is_read or " " in label or _has_methods(value)
    ]
    reached = held | _mutable_in(*(value for _, value in used), closed=parts)
    aliases = (label for label, value, _ in variables if _overlaps(value, reached))
    return {*attributes, *undefined, *dict(used), *aliases}


def _is_watched(label: str, names: Collection[str]) -> bool:
    return label in names or _name_in(label) in names


def _values_in(part: Any) -> list[tuple[str, Any]]:
    found = ((label, get()) for label, get, _ in variables_of(part))
    return [(label, value) for label, value in found if not isinstance(value, CODE)]


def _name_in(label: str) -> str:
    """As the source has it: Python puts a class's name before that of a private attribute."""
    return re.sub(r"^.*\.(_\w+?(?=__))?", ".", label)


def _mutable_in(*values: Any, closed: Sequence[Any] = ()) -> dict[int, Any]:
    return {
        key: part
        for value in values
        for key, part in parts_of(value, closed).items()
        if isinstance(part, _MUTABLE) or (type(part).__dictoffset__ and not isinstance(part, CODE))
    }


def _overlaps(value: Any, others: dict[int, Any]) -> bool:
    return not others.keys().isdisjoint(_mutable_in(value))


def _has_methods(value: Any) -> bool:
    return any(not method.__name__.startswith("__") for method in methods_of(type(value)))


# The code in use


def _in_use(code: Sequence[Any], entries: Collection[str], built: Sequence[Any]) -> list[Any]:
    """Follow a member of a class or a module only once some code that is followed has its name.

    The constructors of the classes `built` have run already.
    """
    names, waiting, found, unnamed = set(entries), list(code), dict[int, Any](), list[Any]()
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            unnamed += variables_of(part)
            if isinstance(part, type):
                methods = methods_of(part, constructor=part not in built)
                waiting += (each for each in methods if each.__name__.startswith("__"))
            elif isinstance(part, FunctionType):
                names.update(_names_in(part))
                waiting += filter(is_users_code, map(sys.modules.get, _imports_of(part)))
        if not waiting:
            named = [v for v in unnamed if "." not in v[0] or _name_in(v[0])[1:] in names]
            unnamed = [variable for variable in unnamed if variable not in named]
            waiting += (each for _, get, _ in named for each in _code_in(get()))
    return list(found.values())


def _code_in(value: Any) -> list[Any]:
    value = value.fget if isinstance(value, property) else value
    parts = [value] if isinstance(value, CODE) else parts_of(value).values()
    code: list[Any] = [p for p in parts if isinstance(p, CODE) or hasattr(type(p), "cache_info")]
    return [each for part in code for each in {part, inspect.unwrap(part)} if is_users_code(each)]


def _names_in(function: FunctionType) -> Iterator[str]:
    for code in codes_in(function.__code__):
        texts = (constant for constant in code.co_consts if isinstance(constant, str))
        yield from (*code.co_names, *code.co_freevars, *texts)


def _imports_of(function: FunctionType) -> Iterator[str]:
    package = function.__globals__.get("__package__")
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for dots, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    yield resolve_name("." * dots.argval + step.argval, package)


# Values


def _contents(value: Any) -> str:
    """Digest all of a value, however large."""
    if isinstance(value, CODE):
        return ""
    checksum = xxh3_128()
    try:
        _Digester(SimpleNamespace(write=checksum.update), protocol=4).dump(value)
    except Exception:
        return digest(value)
    return checksum.hexdigest()


class _Digester(pickle.Pickler):
    """Its bytes are never loaded. Plain containers of numbers and text run no Python."""

    def reducer_override(self, part: Any) -> Any:
        return NotImplemented if part is str else (str, (), [_state_of(part)])


def _state_of(part: Any) -> Any:
    kind = type(part)
    if isinstance(part, Tensor):
        return digest_of_part(part), vars(part), part.grad if part.is_leaf else None
    if kind is np.ndarray:
        return part.tolist() if part.dtype.hasobject else digest_of_part(part)
    if isinstance(part, torch.jit.RecursiveScriptModule):
        return pickling.scripted_attributes(part)
    if isinstance(part, torch.nn.Module):
        # `train` may well call a teacher's `eval()`.
        return torch.nn.Module.__getstate__(part) | {"training": None}
    if isinstance(part, Queue):
        return part.queue
    if hasattr(kind, "cache_info"):
        return list(filter(_may_be_written, _cached_results(part)))
    is_opaque = not pickling.holds_state(part) if kind is FunctionType else pickling.is_shared(kind)
    if is_opaque or any(part is each for each in generators.GLOBAL):
        return None
    found = pickling.reduced(part) or ()
    return found[1:3], [list(items or ()) for items in found[3:5]]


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
    return isinstance(result, _MUTABLE) or is_users(type(result))


# Reads in the source


def _names_read(function: FunctionType) -> Iterator[str]:
    """Those of attributes begin with a dot. Without its source, every name counts."""
    try:
        source = inspect.getsource(function.__code__)
        nodes = list(ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source)))
    except (OSError, SyntaxError):
        return (dot + name for name in _names_in(function) for dot in ("", "."))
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
