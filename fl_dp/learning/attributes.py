"""What a model keeps outside its state dict, which must not pass from one client to the next."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from fl_dp.learning.holders import holdings_of
from fl_dp.learning.saved_tensors import SavedTensors


class Attributes:
    """Every layer, container and plain object that `model` reaches, as it is now.

    All is put back in place and at once. So a view stays a view, and a cache goes with its flag.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        state = [] if model is None else list(model.state_dict(keep_vars=True).values())
        self._in_state = {id(tensor): tensor for tensor in state}
        parts, self._put_backs = self._reached()
        self._tensors = SavedTensors([p for p in parts if isinstance(p, Tensor)], state)
        self.views_state = self._tensors.views_state
        self.layers = [part for part in parts if isinstance(part, nn.Module)]
        self._modes = _modes(self.layers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds other objects, so it looks at its own."""
        return Attributes, (self._model,)

    def restore(self, *, modes: bool = False) -> None:
        """With `modes`, also whether each layer is training, which is otherwise the caller's."""
        for put_back in self._put_backs:
            put_back()
        self._tensors.restore()
        if modes:
            _set_modes(self._modes)

    def held(self) -> list[Any]:
        """The tensors, arrays, numbers and texts that it reaches now."""
        kinds = Tensor, np.ndarray, np.generic, int, float, complex, str, bytes, type(None)
        return [part for part in self._reached()[0] if isinstance(part, kinds)]

    def _reached(self) -> tuple[list[Any], list[Callable[[], None]]]:
        parts: list[Any] = []
        put_backs: list[Callable[[], None]] = []
        seen: dict[int, Any] = {}
        waiting: list[Any] = [self._model]
        while waiting:
            part = waiting.pop()
            if id(part) in seen or _is_unbuilt(part):
                continue
            if id(part) not in self._in_state:
                parts.append(part)
            # Equal numbers are often one object, and each place of one counts.
            if not isinstance(part, int | float | str | None):
                seen[id(part)] = part
                for held, put_back in holdings_of(part):
                    waiting += held
                    put_backs += [put_back] if put_back else []
        return parts, put_backs


@contextmanager
def keeping_modes(layers: Iterable[nn.Module]) -> Iterator[None]:
    """A pass that raises between its own `eval()` and `train()` would change all that follow."""
    modes = _modes(layers)
    try:
        yield
    finally:
        _set_modes(modes)


def _modes(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, bool]]:
    # A frozen script has none.
    return [(layer, layer.training) for layer in layers if hasattr(layer, "training")]


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for layer, training in modes:
        if layer.training != training:
            layer.training = training


def _is_unbuilt(part: Any) -> bool:
    """Its first pass changes its class and gives it weights, which cannot be undone."""
    lazy: Any = part
    return isinstance(part, LazyModuleMixin) and lazy.has_uninitialized_params()
