"""What of a model never travels: frozen tensors, constants and integers."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from fl_dp.errors import RunError

# Up to this size, putting a tensor back costs less than finding out whether that is needed.
_SMALL = 2**14


class Resident:
    """No client may see what another did to them, so each is either put back or watched.

    Small and `volatile` ones are put back from a copy. The rest are held just once.
    """

    def __init__(self, tensors: Mapping[str, Tensor], volatile: Collection[str] = ()) -> None:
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

    @torch.no_grad()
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


def is_stock_layer(layer: nn.Module) -> bool:
    """A scripted or traced layer has a class of torch's, and the user's code."""
    is_traced = isinstance(layer, torch.jit.ScriptModule | torch.fx.GraphModule)
    return type(layer).__module__.startswith("torch.") and not (is_traced or has_hooks(layer))


def has_hooks(layer: nn.Module) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward)


def has_global_hooks() -> bool:
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def _changed(name: str) -> RunError:
    return RunError(
        f"Training changed the frozen tensor {name}, so one client could affect the next and the "
        "guarantee does not hold. Stop the model from writing to it."
    )


def digest_of(*tensors: Tensor) -> str:
    checksum = xxh3_128()
    for tensor in tensors:
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # A single value, or none, counts as contiguous at any stride.
        values = values.as_strided(values.shape, (1,))
        checksum.update(values.view(torch.uint8).numpy().data)
    return checksum.hexdigest()
