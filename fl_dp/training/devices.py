"""The device that a model runs on, and the precision of its arithmetic."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import is_conv1d

_MATRIX_LAYERS = nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d


def choose_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise InputError("device=cuda, but PyTorch finds no GPU. Use device=cpu.")
    return torch.device("cpu")


def is_mixed(precision: str) -> bool:
    """Return whether the arithmetic is in a coarser type than the weights that train."""
    return precision == "bfloat16"


def weight_type(precision: str) -> str:
    return "float32" if is_mixed(precision) else precision


def arithmetic(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context for forward passes. Clipping and noise must stay outside it."""
    if not is_mixed(precision):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def narrow_frozen_matrices(model: nn.Module) -> None:
    """Store frozen weight matrices in bfloat16. Biases and norms are small, and stay."""
    for layer in model.modules():
        is_matrix = isinstance(layer, _MATRIX_LAYERS) or is_conv1d(layer)
        weight = layer._parameters.get("weight") if is_matrix else None
        if weight is not None and not weight.requires_grad:
            weight.data = weight.data.bfloat16()


@dataclass
class StrayTensors:
    """Tensors that the user's code keeps on the CPU while the model is on a GPU.

    fl-dp chose the device, and cannot reach class weights in a closure or a global to move them.
    The object is true once it has met such a tensor.
    """

    device: torch.device
    met: bool = False

    def __bool__(self) -> bool:
        return self.met

    def moved(self) -> AbstractContextManager[Any]:
        """Inside this, an operation that fails on mixed devices is retried on the GPU."""
        return _MovingStrays(self)


class _MovingStrays(TorchFunctionMode):
    def __init__(self, strays: StrayTensors) -> None:
        self._strays = strays

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            name = getattr(function, "__name__", "")
            places = {t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
            # A write would go to the moved copy, and be lost.
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            targets = tree_leaves(args[:1] if writes else kwargs.get("out"))
            if len(places) < 2 or any(isinstance(t, Tensor) and t.is_cpu for t in targets):
                raise
        self._strays.met, device = True, self._strays.device
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(device), (args, kwargs))
        return function(*args, **kwargs)
