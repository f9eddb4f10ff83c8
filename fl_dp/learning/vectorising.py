"""`torch.func.vmap`, such that no member of a stack can reach into another."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.func import grad_and_value, vmap
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode


class _CheckedLookups(TorchFunctionMode):
    """vmap joins a stack of embedding tables into one, where a bad index is a neighbour's row."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is embedding or function is torch.embedding:
            order = ("input", "weight") if function is embedding else ("weight", "indices")
            named = dict(zip(order, args, strict=False)) | kwargs
            table = named["weight"]
            # This table is not stacked, so it raises as the real one would alone.
            alone = torch.empty(len(table), 1, device=table.device)
            embedding(named.get("input", named.get("indices")), alone)
        return function(*args, **kwargs)


def stacked_gradients(
    loss: Callable[..., Any], *arguments: Any, may_loop: bool = True, **options: Any
) -> Any:
    """Each member's gradient of `loss` by its first argument, and its loss. `options` are vmap's.

    vmap loops over an operation that it cannot stack, such as an LSTM, unless it may not.
    """
    with _CheckedLookups(), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_loop else "error", "There is a performance drop")
        return vmap(grad_and_value(loss), **options)(*arguments)
