"""What each kind of object holds, and how that is put back into it."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import RecursiveScriptModule

_HOOKS = frozenset(key for key in vars(nn.Module()) if "hook" in key)
_HOOKS_OF_A_PASS = sorted(key for key in _HOOKS if key.startswith(("_forward", "_backward")))
# fl-dp sets these itself, around the passes.
_LEFT_ALONE = frozenset({"training", "forward"})
# The rest of torch is machinery, such as a compiler's.
_TORCH_WITH_STATE = ("torch.amp", "torch.distributions", "torch.nn", "torch.optim")

# Some of what an object holds, and what puts just that back, if anything can be put in.
Holding = tuple[Iterable[Any], Callable[[], None] | None]


def holdings_of(part: Any) -> list[Holding]:
    if isinstance(part, nn.Module):
        return _of_layer(part)
    if isinstance(part, MethodType):
        return [([part.__self__], None)]
    if isinstance(part, partial):
        return [([part.func, part.args, part.keywords], None)]
    if isinstance(part, np.ndarray):
        return _of_array(part)
    if isinstance(part, Tensor):
        return _of_tensor(part)
    found = _of_container(part)
    if found or _is_plain_object(part):
        found += [([vars(part)], None)] if _has_own_dict(part) else []
        found += _of_slots(part)
    return found


def _of_layer(layer: nn.Module) -> list[Holding]:
    if isinstance(layer, RecursiveScriptModule):
        names = set(layer._concrete_type.get_attributes()) - _LEFT_ALONE
        own = {name: getattr(layer, name) for name in sorted(names)}
        put_back = partial(_set_attributes, layer, own)
    else:
        own = {key: value for key, value in vars(layer).items() if key not in _LEFT_ALONE}
        put_back = partial(_replace_attributes, vars(layer), own)
    held = [value for key, value in own.items() if key not in _HOOKS]
    hooks = [vars(layer).get(key, {}) for key in _HOOKS_OF_A_PASS]
    before = [dict(some) for some in hooks]
    return [
        ([*held, *layer.children()], put_back),
        ([hook for some in before for hook in some.values()], partial(_rehook, hooks, before)),
    ]


def _of_tensor(tensor: Tensor) -> list[Holding]:
    # torch.compile leaves notes of its own on the weights.
    own = {key: value for key, value in vars(tensor).items() if not key.startswith("_dynamo")}
    hooks = dict(tensor._backward_hooks or {})

    def put_back() -> None:
        _refill(vars(tensor), own)
        if tensor._backward_hooks is not None:
            _remap(tensor._backward_hooks, hooks)

    return [([*own.values(), *hooks.values()], put_back), *_of_slots(tensor)]


def _of_array(array: np.ndarray[Any, Any]) -> list[Holding]:
    put_back = partial(np.copyto, array, array.copy()) if array.flags.writeable else None
    return [(list(array.flat) if array.dtype == object else (), put_back)]


def _of_container(part: Any) -> list[Holding]:
    if isinstance(part, tuple):
        return [(part, None)]
    if isinstance(part, dict):
        items = dict(part)
        return [(items.values(), partial(_refill if type(part) is dict else _remap, part, items))]
    if type(part) is list:
        members = list(part)
        return [(members, partial(part.__setitem__, slice(None), members))]
    if isinstance(part, list | set | deque):
        members = list(part)
        return [(members, partial(_regather, part, members))]
    return []


def _of_slot(part: Any, slot: MemberDescriptorType) -> Holding:
    def values() -> list[Any]:
        try:
            return [slot.__get__(part)]
        except AttributeError:
            return []

    def put_back() -> None:
        if before:
            slot.__set__(part, *before)
        elif values():
            slot.__delete__(part)

    before = values()
    return before, put_back


def _of_slots(part: Any) -> list[Holding]:
    slotted = (base for base in type(part).__mro__ if "__slots__" in vars(base))
    members = (member for base in slotted for member in vars(base).values())
    return [_of_slot(part, m) for m in members if isinstance(m, MemberDescriptorType)]


def _has_own_dict(part: Any) -> bool:
    """Asking the object would reach the `__getattr__` of one that has slots alone."""
    return bool(type(part).__dictoffset__)


def _is_plain_object(part: Any) -> bool:
    """One that the model's copy has for itself, unlike a class, a logger or torch's machinery."""
    kind, home = type(part), str(type(part).__module__)
    is_machinery = home.partition(".")[0] == "torch" and not home.startswith(_TORCH_WITH_STATE)
    if is_machinery or isinstance(part, type | FunctionType | ModuleType):
        return False
    copies_plainly = not hasattr(kind, "__deepcopy__") and kind.__reduce__ is object.__reduce__
    return kind is SimpleNamespace or copies_plainly


def _set_attributes(layer: nn.Module, before: dict[str, Any]) -> None:
    for name, value in before.items():
        setattr(layer, name, value)


def _replace_attributes(now: dict[str, Any], before: dict[str, Any]) -> None:
    for key in now.keys() - before.keys() - _LEFT_ALONE:
        del now[key]
    now.update(before)


def _rehook(hooks: list[dict[int, Any]], before: list[dict[int, Any]]) -> None:
    """Those of fl-dp stay, since they are set around a whole round."""
    for now, earlier in zip(hooks, before, strict=True) if hooks != before else ():
        ours = {key: hook for key, hook in now.items() if _is_ours(hook)}
        _remap(now, earlier | ours)


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, FunctionType) and str(hook.__module__).startswith("fl_dp.")


def _refill(holder: dict[Any, Any], items: dict[Any, Any]) -> None:
    """Far quicker than finding out whether a large one has changed."""
    holder.clear()
    holder.update(items)


def _remap(holder: dict[Any, Any], items: dict[Any, Any]) -> None:
    if not (_same(holder, items) and _same(holder.values(), items.values())):
        holder.clear()
        for key, value in items.items():
            holder[key] = value


def _regather(holder: Any, members: list[Any]) -> None:
    if not _same(holder, members):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(members)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
