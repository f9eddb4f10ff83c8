"""Detecting writes to state that no copy isolates: globals, class attributes and closures."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from xxhash import xxh3_128

from fl_dp.base.notes import Note
from fl_dp.privacy.copying import generators
from fl_dp.privacy.copying.checksums import digest_of_part
from fl_dp.privacy.copying.pickling import globals_of, is_users, is_users_module, methods_of
from fl_dp.privacy.copying.template import ATOMS

# Whatever is deeper, longer or larger than this is taken for data, and only its size is seen.
_DEPTH, _ITEMS, _VALUES = 6, 256, 2**22
CODE = type, FunctionType, ModuleType, property, staticmethod, classmethod

# What it is called, how to get its value, and how to set that.
_Variable = tuple[str, Callable[[], Any], Callable[[Any], None]]


class Surroundings:
    """A snapshot of the variables that `code` can reach. It names changes, and undoes them."""

    def __init__(self, code: Iterable[Any]) -> None:
        self._variables = list(_variables(code))
        self._values = [get() for _, get, _ in self._variables]
        self._digests = list(map(digest, self._values))
        self._contents = [_contents(value) for value in self._values]

    def changed(self) -> list[str]:
        return list(dict.fromkeys(self._variables[place][0] for place in self._changed()))

    def containers(self) -> list[Any]:
        kinds = dict, list, set, deque, SimpleNamespace
        return [value for value in self._values if isinstance(value, kinds)]

    def rewind(self) -> None:
        """Empty the caches that a trial has filled. A write into a tensor stays."""
        for place in self._changed():
            (_, _, assign), value = self._variables[place], self._values[place]
            assign(value)
            if (contents := self._contents[place]) is not None:
                holder = _holder(value)
                holder.clear()
                (holder.extend if isinstance(holder, list | deque) else holder.update)(contents)

    def _changed(self) -> list[int]:
        now = (digest(get()) for _, get, _ in self._variables)
        return [place for place, found in enumerate(now) if found != self._digests[place]]


@dataclass(frozen=True)
class Watch:
    """Warns of writes during real training, which the trials on made-up data did not cause."""

    code: tuple[Any, ...] = ()
    # The variables that a trial saw change without effect, such as a counter.
    harmless: frozenset[str] = frozenset()

    def __add__(self, other: "Watch") -> "Watch":
        return Watch(self.code + other.code, self.harmless | other.harmless)

    @contextmanager
    def reporting_to(self, warn: Callable[[Note], None]) -> Iterator[None]:
        before = Surroundings(self.code)
        yield
        if names := [name for name in before.changed() if name not in self.harmless]:
            warn(Note("shared_state", names=", ".join(names)))


def digest(value: Any, depth: int = _DEPTH) -> str:
    """Hash the values in `value`, as far as they can be seen."""
    if type(value) in ATOMS or isinstance(value, np.generic):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray | Image.Image):
        return _of_array(value)
    if isinstance(value, generators.KINDS):
        is_seeded = any(value is each for each in generators.GLOBAL)
        with suppress(NotImplementedError):
            return "" if is_seeded else xxh3_128(generators.state_of(value)).hexdigest()
    if isinstance(value, np.random.Generator):
        return digest(value.bit_generator)
    if not depth or isinstance(value, CODE):
        return ""
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.items() if isinstance(value, dict) else value
        parts = [digest(item, depth - 1) for item in items] if len(value) <= _ITEMS else []
        return xxh3_128(f"{len(value)}{parts}".encode(errors="replace")).hexdigest()
    if type(value).__module__ in ("logging", "threading"):
        return ""
    try:
        # An object may hide its attributes, or hand the question on.
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return ""
    return digest(list(attributes.values()), depth)


def _of_array(value: Any) -> str:
    with suppress(Exception):
        if isinstance(value, Image.Image):
            return xxh3_128(value.tobytes()).hexdigest()
        if math.prod(value.shape) <= _VALUES:
            is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject
            return digest(value.tolist(), 2) if is_objects else digest_of_part(value)
    return ""


def _holder(value: Any) -> Any:
    is_object = isinstance(value, SimpleNamespace) or is_users(type(value))
    if isinstance(value, dict | list | set | deque):
        return value
    return vars(value) if is_object and type(value).__dictoffset__ else None


def _contents(value: Any) -> Any:
    holder = _holder(value)
    return None if holder is None else holder.copy()


def _variables(code: Iterable[Any]) -> Iterator[_Variable]:
    waiting, seen = list(code), dict[int, Any]()
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        if isinstance(part, type):
            waiting += methods_of(part)
        for variable in variables_of(part):
            value = variable[1]()
            inner = (
                getattr(value, "__wrapped__", None) if hasattr(type(value), "cache_info") else value
            )
            waiting += [inner] if is_users_code(inner) else []
            if not isinstance(value, CODE):
                yield variable


def is_users_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_users_module(value.__name__)
    return isinstance(value, type | FunctionType) and is_users(value)


def variables_of(part: Any) -> Iterator[_Variable]:
    for owner in filter(is_users, part.__mro__) if isinstance(part, type) else [part]:
        for name in [name for name in vars(owner) if not name.startswith(("__", "_abc_"))]:
            label = f"{owner.__name__}.{name}"
            yield label, partial(vars(owner).get, name), partial(setattr, owner, name)
    if isinstance(part, FunctionType):
        known = part.__globals__
        for name in globals_of(part):
            yield name, partial(known.get, name), partial(known.__setitem__, name)
        for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
            yield name, partial(_in_cell, cell), partial(setattr, cell, "cell_contents")
        defaults = part.__defaults__, part.__kwdefaults__
        yield f"a default of {part.__name__}", lambda: defaults, lambda _: None


def _in_cell(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return None
