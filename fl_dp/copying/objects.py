"""How functions and other objects are taken apart for pickle, where its own way will not do."""

import copyreg
import enum
import functools
import random
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_dp.copying.code import is_users, package_of
from fl_dp.copying.tensors import scripted_copy

Reduced = tuple[Any, ...]

# Their objects never change, or stand for something outside the process's memory.
_SHARED_PACKAGES = frozenset(
    {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "socket", "threading"}
    | {"datasets.table", "h5py", "pathlib", "pyarrow", "sentencepiece", "tiktoken", "tokenizers"}
    | {"tarfile", "torch.fx.graph", "torch.utils.tensorboard", "typing", "unittest"}
    | {"fl_dp.tasks.feeds", "torch._ops", "transformers.tokenization_utils_base"}
)
_SHARED_KINDS = type, ModuleType, enum.Enum, np.memmap, np.dtype, random.SystemRandom
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getattr__", "__del__"
_CACHED = type(functools.cache(len))
_remembered: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(1024)


@dataclass(slots=True)
class Original:
    """Among the arguments of a reduction, it stands for the object itself, and not for a copy."""

    value: Any


@_remembered
def is_shared(kind: type) -> bool:
    if kind is object or issubclass(kind, _SHARED_KINDS):
        return True
    homes = [f"{base.__module__}." for base in kind.__mro__ if base.__name__ != "Generic"]
    if any(home.startswith(f"{name}.") for home in homes for name in _SHARED_PACKAGES):
        # A Protocol of typing's may be among the bases of anything.
        return not is_users(kind) or "transformers.tokenization_utils_base." in homes
    # A copy that ends would close what the original still needs.
    return hasattr(kind, "__del__") and not _goes_by_attributes(kind)


def holds_state(function: FunctionType) -> bool:
    """Whether it is copied, with the variables that it encloses and its default arguments."""
    if is_users(function):
        return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    home = str(function.__globals__.get("__name__"))
    is_nested = "<locals>" in function.__qualname__
    return is_nested and bool(function.__closure__) and not home.startswith("torch._")


def reduced(part: Any) -> Reduced | None:
    """None for what cannot be copied, such as an open file or a lock."""
    kind = type(part)
    if kind is FunctionType:
        state = part.__defaults__, part.__kwdefaults__, vars(part)
        return _function, (Original(part), part.__closure__), state, None, None, _set_defaults
    if kind is CellType:
        with suppress(ValueError):
            return _cell, (), (part.cell_contents,), None, None, _fill
        return _cell, ()
    if kind is MethodType:
        return MethodType, (part.__func__, part.__self__)
    if kind is BuiltinFunctionType and not hasattr(part.__self__, part.__name__):
        return None
    if kind is _CACHED and isinstance(part.__wrapped__, MethodType):
        return _cached, (part.__wrapped__, part.cache_parameters())
    if isinstance(part, torch.jit.ScriptModule):
        return scripted_copy, (Original(part),)
    if isinstance(part, OrderedDict | Counter) and is_users(kind):
        # Their own way calls the constructor, which may need arguments.
        return kind.__new__, (kind,), vars(part) or None, None, iter(part.items())
    if not _goes_by_attributes(kind):
        try:
            own = copyreg.dispatch_table.get(kind)
            found = own(part) if own else part.__reduce_ex__(4)
            return None if isinstance(found, str) else found
        except Exception:
            # A parametrised layer refuses to be pickled.
            if not isinstance(part, nn.Module):
                return None
    held = (nn.Module if isinstance(part, nn.Module) else object).__getstate__(part)
    return _blank, (kind,), (held,), None, None, _set_attributes


@_remembered
def _goes_by_attributes(kind: type) -> bool:
    """The user's own way to pickle may share state, drop a file, or load all data again."""
    if issubclass(kind, torch.fx.GraphModule):
        return True
    bases = kind.__mro__[:-1]
    is_native = any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in bases)
    if is_native or kind.__module__.startswith("_cython"):
        return False
    is_own = (is_users(base) or package_of(base) == "peft" for base in bases)
    return any(own and vars(b).keys() & _HOOKS for own, b in zip(is_own, bases, strict=True))


def _blank(kind: type) -> Any:
    return object.__new__(_without_finaliser(kind) if hasattr(kind, "__del__") else kind)


@_remembered
def _without_finaliser(kind: type) -> type:
    members = {"__del__": lambda _: None, "__module__": kind.__module__, "__slots__": ()}
    return type(kind.__name__, (kind,), members)


def _set_attributes(part: Any, held: tuple[Any]) -> None:
    own, slots = held[0] if isinstance(held[0], tuple) else (held[0], {})
    if own:
        vars(part).update(own)
    for name, value in slots.items():
        object.__setattr__(part, name, value)


def _function(original: FunctionType, cells: tuple[CellType, ...] | None) -> FunctionType:
    made = FunctionType(original.__code__, original.__globals__, original.__name__, None, cells)
    made.__qualname__, made.__module__ = original.__qualname__, original.__module__
    return made


def _set_defaults(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    function.__defaults__, function.__kwdefaults__, function.__dict__ = state


def _cell() -> CellType:
    return CellType()


def _fill(cell: CellType, held: tuple[Any]) -> None:
    (cell.cell_contents,) = held


def _cached(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)
