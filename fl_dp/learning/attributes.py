"""What a model keeps outside its state dict, which must not pass from one client to the next."""

from collections import deque
from collections.abc import Iterator
from operator import is_
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.jit import RecursiveScriptModule

from fl_dp.learning.saved_tensors import SavedTensors

_HOOKS = [key for key in vars(nn.Module()) if "hook" in key]
# fl-dp sets these itself, around the passes.
_LEFT_ALONE = frozenset({"training", "forward", *_HOOKS})

Contents = dict[Any, Any] | list[Any]


class Attributes:
    """Every layer, container and plain object that `model` reaches, as it is now.

    All is put back in place and at once. So a view stays a view, and a cache goes with its flag.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        state = [] if model is None else list(model.state_dict(keep_vars=True).values())
        self._in_state = {id(tensor): tensor for tensor in state}
        parts = list(self._reached())
        self._holders = [(p, held) for p in parts if (held := _contents(p)) is not None]
        self._arrays = [(p, p.copy()) for p in parts if _is_writable_array(p)]
        self._tensors = SavedTensors([p for p in parts if isinstance(p, Tensor)], state)
        self.views_state = self._tensors.views_state

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds other objects, so it looks at its own."""
        return Attributes, (self._model,)

    def restore(self) -> None:
        for holder, contents in self._holders:
            _put_back(holder, contents)
        for array, values in self._arrays:
            np.copyto(array, values)
        self._tensors.restore()

    def held(self) -> list[Any]:
        """The tensors, arrays, numbers and texts that it reaches now."""
        kinds = Tensor, np.ndarray, np.generic, int, float, complex, str, bytes, type(None)
        return [part for part in self._reached() if isinstance(part, kinds)]

    def _reached(self) -> Iterator[Any]:
        seen: dict[int, Any] = dict(self._in_state)
        waiting = [self._model]
        while waiting:
            part = waiting.pop()
            if id(part) in seen:
                continue
            # Equal numbers are often one object, and each place of one counts.
            if not isinstance(part, int | float | str | None):
                seen[id(part)] = part
                waiting += _parts_of(part)
            yield part


def _contents(part: Any) -> Contents | None:
    """None if nothing can be put into it."""
    if isinstance(part, RecursiveScriptModule):
        names = part._concrete_type.get_attributes()
        return {name: getattr(part, name) for name in names if name not in _LEFT_ALONE}
    if isinstance(part, nn.Module):
        return {key: value for key, value in vars(part).items() if key not in _LEFT_ALONE}
    if isinstance(part, dict):
        return dict(part)
    return list(part) if isinstance(part, list | set | deque) else None


def _parts_of(part: Any) -> list[Any]:
    contents = _contents(part)
    parts = list(contents.values() if isinstance(contents, dict) else contents or ())
    if isinstance(part, nn.Module):
        hooks = [*part._forward_pre_hooks.values(), *part._forward_hooks.values()]
        return [*parts, *part.children(), *hooks]
    if isinstance(part, tuple):
        return list(part)
    return [*parts, vars(part)] if _is_plain_object(part) else parts


def _is_plain_object(part: Any) -> bool:
    """One that the model's copy has for itself, unlike a class, a logger or torch's machinery."""
    kind = type(part)
    if isinstance(part, type | FunctionType | ModuleType) or _is_torchs(kind):
        return False
    copies_plainly = not hasattr(kind, "__deepcopy__") and kind.__reduce__ is object.__reduce__
    return kind is SimpleNamespace or (copies_plainly and hasattr(part, "__dict__"))


def _is_torchs(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"


def _is_writable_array(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.flags.writeable


def _put_back(holder: Any, contents: Contents) -> None:
    if isinstance(contents, list):
        if not _same(holder, contents):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(contents)
    elif isinstance(holder, dict):
        if not (_same(holder, contents) and _same(holder.values(), contents.values())):
            holder.clear()
            for key, value in contents.items():
                holder[key] = value
    elif isinstance(holder, RecursiveScriptModule):
        for name, value in contents.items():
            setattr(holder, name, value)
    else:
        now = vars(holder)
        for key in now.keys() - contents.keys() - _LEFT_ALONE:
            del now[key]
        now.update(contents)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
