"""What of a model never travels: frozen tensors, constants, integers and plain attributes."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_128

from fl_dp.errors import RunError
from fl_dp.pretrained.libraries import descends_from_transformers

# Up to this size, putting a tensor back costs less than finding out whether that is needed.
_SMALL = 2**14
# A layer's tensors, hooks and mode, which are put back by other means. Its children are not.
_TORCHS_OWN = vars(nn.Module()).keys() - {"_modules"}


class Resident:
    """No client may see what another did to them, so each is either put back or watched.

    Small and `volatile` ones are put back from a copy. The rest are held just once.
    """

    def __init__(self, tensors: Mapping[str, Tensor], volatile: Collection[str]) -> None:
        self._copies = {
            name: tensor.detach().clone()
            for name, tensor in tensors.items()
            if tensor.numel() <= _SMALL or name in volatile
        }
        self.watched = {name: t for name, t in tensors.items() if name not in self._copies}
        self._note_values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._note_versions()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, initial in self._copies.items():
            state[name].copy_(initial)
        for name, tensor in self.watched.items():
            if state[name] is not tensor or tensor._version != self._versions[name]:
                raise _changed(name)

    def verify(self) -> None:
        """A write through `.data` shows in no version, so look at the values before they leave."""
        for name, tensor in self.watched.items():
            if digest_of(tensor) != self._digests[name]:
                raise _changed(name)

    def values(self) -> dict[str, Tensor]:
        return {name: t.detach().cpu() for name, t in (self._copies | self.watched).items()}

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        """Take those of `values` that fit, as a resumed run takes the ones that it began with."""
        with torch.no_grad():
            for name, tensor in (self._copies | self.watched).items():
                if name in values and values[name].shape == tensor.shape:
                    tensor.copy_(values[name])
        self._note_values()

    def _note_values(self) -> None:
        self._digests = {name: digest_of(tensor) for name, tensor in self.watched.items()}
        self._note_versions()

    def _note_versions(self) -> None:
        self._versions = {name: tensor._version for name, tensor in self.watched.items()}


class Attributes:
    """The tensors and floats that the user's layers keep as plain attributes, such as `self.h`.

    Of transformers' layers it is every attribute: some switch their kind of attention or shrink a
    window for good, once they have met a short input.
    """

    def __init__(self, model: nn.Module) -> None:
        own = (layer for layer in model.modules() if not is_stock_layer(layer))
        self._initial = [(layer, {k: _copied(v) for k, v in vars(layer).items()}) for layer in own]
        theirs = [layer for layer in model.modules() if descends_from_transformers(layer)]
        configs = {id(c): c for layer in theirs if (c := vars(layer).get("config")) is not None}
        self._settings = [(holder, _settings_of(holder)) for holder in (*theirs, *configs.values())]

    def restore(self) -> None:
        for holder, settings in self._settings:
            now = vars(holder)
            for key in now.keys() - settings.keys() - _TORCHS_OWN:
                del now[key]
            now.update({key: _shallow(value) for key, value in settings.items()})
        for layer, initial in self._initial:
            now = vars(layer)
            for key in [key for key, value in now.items() if _holds_data(value)]:
                if key in initial:
                    now[key] = _copied(initial[key])
                else:
                    del now[key]

    def held(self) -> list[Tensor | float]:
        """Those that `restore` would put back."""
        values = [v for layer, _ in self._initial for v in vars(layer).values() if _holds_data(v)]
        return [leaf for leaf in tree_leaves(values) if _holds_data(leaf)]


def is_stock_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.") and not has_hooks(layer)


def has_hooks(layer: nn.Module) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward)


def has_global_hooks() -> bool:
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def _settings_of(holder: object) -> dict[str, Any]:
    return {key: _shallow(value) for key, value in vars(holder).items() if key not in _TORCHS_OWN}


def _shallow(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict, set) else value


def _holds_data(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_data, value))
    return isinstance(value, Tensor | float)


def _copied(value: object) -> object:
    return (
        value.detach().clone() if isinstance(value, Tensor) and value.numel() <= _SMALL else value
    )


def _changed(name: str) -> RunError:
    return RunError(
        f"Training changed the frozen tensor {name}, so one client could affect the next and the "
        "guarantee does not hold. Stop the model from writing to it."
    )


def digest_of(*tensors: Tensor) -> str:
    checksum = xxh3_128()
    for tensor in tensors:
        checksum.update(
            tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return checksum.hexdigest()
