"""How a template copies objects, functions and tensors, where pickle's own way fails."""

import copy
import copyreg
import enum
import functools
import random
import site
import sys
import sysconfig
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

Reduced = tuple[Any, ...]

# Their objects never change, or stand for something outside the process's memory.
_SHARED_PACKAGES = frozenset(
    {"asyncio", "concurrent", "logging", "multiprocessing", "queue", "socket", "threading"}
    | {"datasets.table", "h5py", "pathlib", "pyarrow", "sentencepiece", "tiktoken", "tokenizers"}
    | {"tarfile", "torch.fx.graph", "torch.utils.tensorboard", "typing", "unittest"}
    | {"fl_dp.training.tasks.feeds", "torch._ops", "transformers.tokenization_utils_base"}
)
_SHARED_KINDS = type, ModuleType, enum.Enum, np.memmap, np.dtype, random.SystemRandom
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getattr__", "__del__"
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_OWN_PACKAGES = set[str]()
_CACHED = type(functools.cache(len))
_NATIVE: Any = torch._C
_remembered: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(1024)


# Objects


@dataclass(slots=True)
class Original:
    """Among the arguments of a reduction, it stands for the object itself, and not for a copy."""

    value: Any


@_remembered
def is_shared(kind: type) -> bool:
    """Whether copies hold the very object of this type, and not a copy of it."""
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
    """Tell pickle how to copy `part`. None if it cannot, as for an open file or a lock."""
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
    """Whether to bypass a class's own pickling, which may share state or load all data again."""
    if issubclass(kind, torch.fx.GraphModule):
        return True
    bases = kind.__mro__[:-1]
    is_native = any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in bases)
    if is_native or kind.__module__.startswith("_cython"):
        return False
    is_own = (is_users(base) or base.__module__.partition(".")[0] == "peft" for base in bases)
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


# Tensors


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, type, shape and strides say all about its values."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return not (is_odd or tensor.is_conj() or tensor.is_neg())


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def cloned_storage(memory: Tensor) -> UntypedStorage:
    return memory.clone().untyped_storage()


def lazy_storage(memory: Tensor) -> UntypedStorage:
    """Make a storage that shares the memory until either side is written to, by any means."""
    return torch._lazy_clone(memory).untyped_storage()


def lendable(memory: Tensor) -> Tensor:
    """Return `memory`, or a clone where `lazy_storage` cannot share it, as for a mapped file."""
    try:
        lazy_storage(memory)
    except RuntimeError:
        return memory.clone()
    return memory


def for_reading(tensor: Tensor) -> Tensor:
    """View a tensor for NumPy or oneDNN, whose reads count as writes and would copy shared memory.

    The view does not keep the memory alive, so use it at once and drop it.
    """
    if not (is_plain(tensor) and _NATIVE._is_cow_tensor(tensor)):
        return tensor.detach()
    place = _NATIVE._data_address(tensor), tensor.device, tensor.untyped_storage().nbytes()
    return on_storage(tensor.detach(), _NATIVE._construct_storage_from_data_pointer(*place))


def on_storage(like: Tensor, storage: UntypedStorage) -> Tensor:
    values = torch.empty(0, dtype=like.dtype, device=like.device)
    return _as(like, values.set_(storage, like.storage_offset(), like.shape, like.stride()))


def alias(tensor: Tensor) -> Tensor:
    """Make a tensor with the same memory and version, and attributes and hooks of its own."""
    return _as(tensor, tensor.detach())


def compact(tensor: Tensor) -> Tensor:
    return _as(tensor, tensor.detach().clone())


def deep_copy(tensor: Tensor) -> Tensor:
    if not tensor.is_leaf or tensor.is_nested:
        return tensor.detach().clone()
    return copy.deepcopy(tensor)


def scripted_copy(module: Any) -> Any:
    with torch.no_grad():
        made = copy.deepcopy(module)
    for weight, original in zip(made.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    return made


def scripted_attributes(module: Any) -> list[Any]:
    layers = (each for each in module.modules() if hasattr(each, "_concrete_type"))
    return [
        getattr(each, n) for each in layers for n in sorted(each._concrete_type.get_attributes())
    ]


def _as(like: Tensor, values: Tensor) -> Tensor:
    if type(like) is nn.Parameter:
        return Tensor._make_subclass(nn.Parameter, values, like.requires_grad)
    return values.requires_grad_() if like.requires_grad and like.is_leaf else values


# Telling the user's code from a library's


def is_users(code: Any) -> bool:
    """Whether a class or a function comes from neither Python, a library nor fl-dp."""
    is_function = isinstance(code, FunctionType)
    # A decorator's wrapper takes the `__module__` of what it wraps.
    return is_users_module(
        str(code.__globals__.get("__name__") if is_function else code.__module__)
    )


def count_as_users(kind: type) -> None:
    """Take the package of a class for the user's, wherever it is installed."""
    if (package := kind.__module__.partition(".")[0]) not in sys.stdlib_module_names:
        _OWN_PACKAGES.add(package)
        is_users_module.cache_clear()


@cache
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in ("fl_dp", "torch", "numpy") or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(name) or sys.modules.get(package), "__file__", None)
    return package in ("__main__", *_OWN_PACKAGES) or not str(file).startswith(_INSTALLED)


def methods_of(kind: type, *, constructor: bool = False) -> Iterator[FunctionType]:
    """Yield the methods that the user wrote. No copy runs the constructor."""
    for base in filter(is_users, kind.__mro__):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            function = getattr(member, "__func__", function)
            if isinstance(function, FunctionType) and (constructor or name != "__init__"):
                yield function


def globals_of(function: FunctionType) -> Iterator[str]:
    names = (name for code in codes_in(function.__code__) for name in code.co_names)
    return (name for name in names if name in function.__globals__)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)
