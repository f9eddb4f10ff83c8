"""What of a model never travels: frozen tensors, constants and integers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from fl_dp.base.errors import RunError
from fl_dp.privacy.copying.pickling import for_reading

# Up to this size, loading a tensor costs less than copying the model.
_SMALL = 2**14


class Resident:
    """Each client loads the small ones. It gets the `large` with its copy of the model."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._small = {n: t.detach().clone() for n, t in tensors.items() if t.numel() <= _SMALL}
        self.large = {name: t for name, t in tensors.items() if name not in self._small}
        self._note_values()

    @torch.no_grad()
    def load_into(self, state: Mapping[str, Tensor]) -> None:
        for name, initial in self._small.items():
            state[name].copy_(initial)

    def verify(self) -> None:
        """Copies share their memory until they write, which native code could do unseen."""
        for name, tensor in self.large.items():
            if digest_of(tensor) != self._digests[name]:
                raise RunError(
                    f"Training changed the frozen tensor {name}, so one client could affect the "
                    "next and the guarantee does not hold. Stop the model from writing to it."
                )

    def values(self) -> dict[str, Tensor]:
        return {name: t.detach().cpu() for name, t in (self._small | self.large).items()}

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        """Take those of `values` that fit, as a resumed run takes the ones that it began with."""
        with torch.no_grad():
            for name, tensor in (self._small | self.large).items():
                if name in values and values[name].shape == tensor.shape:
                    tensor.copy_(values[name])
        self._note_values()

    def _note_values(self) -> None:
        self._digests = {name: digest_of(tensor) for name, tensor in self.large.items()}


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


def digest_of(*tensors: Tensor) -> str:
    checksum = xxh3_128()
    for tensor in tensors:
        values = for_reading(tensor).cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # A single value, or none, counts as contiguous at any stride.
        values = values.as_strided(values.shape, (1,))
        checksum.update(values.view(torch.uint8).numpy().data)
    return checksum.hexdigest()
