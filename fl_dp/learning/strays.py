"""Tensors that the user's code keeps or makes on the CPU, while the model is on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Strays(TorchFunctionMode):
    """An operation that fails on tensors in both places is tried again with all on the GPU.

    fl-dp chose the device, and class weights may be in a closure or a global, out of its reach.
    """

    def __init__(self, device: torch.device, met: set[str]) -> None:
        """`met` gains the name of each such operation."""
        self._device, self._met = device, met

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
        self._met.add(name)
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(self._device), (args, kwargs))
        return function(*args, **kwargs)
