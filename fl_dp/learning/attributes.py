"""What a model keeps outside its state dict, which must not pass from one client to the next."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fl_dp.pretrained.libraries import descends_from_transformers

# A layer's tensors, hooks and mode, which are put back by other means. Its children are not.
_TORCHS_OWN = vars(nn.Module()).keys() - {"_modules"}


class Attributes:
    """The tensors and floats that layers keep as plain attributes, such as `self.h`.

    Of transformers' layers it is every attribute: some switch their kind of attention or shrink a
    window for good, once they have met a short input.
    """

    def __init__(self, model: nn.Module, *, runs_own_code: bool) -> None:
        """The user's code can write to torch's layers too, as to a dropout's rate."""
        layers = list(model.modules()) if runs_own_code else []
        # A view of a weight or a buffer must stay one, and is put back with it.
        memory = {_memory_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {0}
        self.views = [t for t in _held_by(layers) if _memory_of(t) in memory]
        copies: dict[int, Tensor] = {}
        self._initial = [
            (layer, {key: self._copied(value, copies) for key, value in vars(layer).items()})
            for layer in layers
        ]
        self._keys = [_keys_with_data(layer) for layer in layers]
        theirs = [layer for layer in model.modules() if descends_from_transformers(layer)]
        configs = {id(c): c for layer in theirs if (c := vars(layer).get("config")) is not None}
        self._settings = [(holder, _settings_of(holder)) for holder in (*theirs, *configs.values())]

    def restore(self) -> None:
        for holder, settings in self._settings:
            now = vars(holder)
            for key in now.keys() - settings.keys() - _TORCHS_OWN:
                del now[key]
            now.update({key: _shallow(value) for key, value in settings.items()})
        copies: dict[int, Tensor] = {}
        for (layer, initial), keys in zip(self._initial, self._keys, strict=True):
            for key in keys | _keys_with_data(layer):
                if key in initial:
                    vars(layer)[key] = self._copied(initial[key], copies)
                else:
                    del vars(layer)[key]

    def held(self) -> list[Tensor | float]:
        """Those that `restore` would put back."""
        return _held_by([layer for layer, _ in self._initial])

    def _copied(self, value: Any, copies: dict[int, Tensor]) -> Any:
        """Layers that shared a tensor share its copy."""
        if isinstance(value, Tensor) and not any(value is view for view in self.views):
            if id(value) not in copies:
                copies[id(value)] = value.detach().clone()
            return copies[id(value)]
        if isinstance(value, tuple) and _holds_data(value):
            parts = [self._copied(part, copies) for part in value]
            return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
        return value


def _settings_of(holder: object) -> dict[str, Any]:
    return {key: _shallow(value) for key, value in vars(holder).items() if key not in _TORCHS_OWN}


def _shallow(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict, set) else value


def _holds_data(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_data, value))
    return isinstance(value, Tensor | float)


def _keys_with_data(layer: nn.Module) -> set[str]:
    own = vars(layer)
    return {key for key in own.keys() - _TORCHS_OWN if _holds_data(own[key])}


def _held_by(layers: list[nn.Module]) -> list[Tensor | float]:
    values = [vars(layer)[key] for layer in layers for key in sorted(_keys_with_data(layer))]
    return [leaf for leaf in tree_leaves(values) if _holds_data(leaf)]


def _memory_of(value: Tensor | float) -> int:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.untyped_storage().data_ptr()
    return 0
