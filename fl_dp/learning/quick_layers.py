"""Quicker ways through common layers, for one thread of a CPU.

They change the rounding, and which values dropout takes, so engines that were released without
them do not use them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fl_dp.errors import is_out_of_memory
from fl_dp.learning.forwards import Forward, Forwards, is_compiled
from fl_dp.learning.network import Network
from fl_dp.learning.products import quick_linear, suits_onednn
from fl_dp.learning.views import WatchedViews, is_about_views, watching_first_pass

T = TypeVar("T")

# Below these, setting up costs more than it saves.
_LEAST_PRODUCT, _LEAST_DROPPED = 2**22, 2**12


class QuickLayers:
    """Whether they serve a client follows from that client's own training, and from no other's."""

    def __init__(self, network: Network) -> None:
        # DP-SGD and transformers have ways of their own.
        has_own_way = network.by_example or network.fed_task or network.mixed
        suits = not (has_own_way or is_compiled(network.module))
        layers = list(network.module.modules())
        # Watching an encoder turns off its nested tensors, which give padding other values.
        nests = any(getattr(layer, "use_nested_tensor", False) for layer in layers)
        reorders = not nests and any(type(layer) is nn.Conv2d for layer in layers)
        self._network, self._replacement = network, partial(_replacement, reorders=reorders)
        self._serves = suits and bool(Forwards(network.module, self._replacement))
        # A plain sequence of torch's layers never goes back to a tensor that it has reshaped.
        self._watches = reorders and not network.has_stock_layers

    def run(self, training: Callable[[], T]) -> T:
        """`training` may be called again after it has raised, at last with the model as it is."""
        for attempt in (self._quickly, self._copying_views) if self._serves else ():
            try:
                return attempt(training)
            except Exception as error:
                # The ways differ in their dropout, so only a fault that recurs may choose another.
                if not is_about_views(error) and not _recurs(error, partial(attempt, training)):
                    raise
        return training()

    def _quickly(self, training: Callable[[], T]) -> T:
        watching = self._network.patched(watching_first_pass) if self._watches else nullcontext()
        with self._in_use(), watching:
            return training()

    def _copying_views(self, training: Callable[[], T]) -> T:
        with self._in_use(), WatchedViews(copying=True) as views:
            result = training()
            views.check()
            return result

    def _in_use(self) -> AbstractContextManager[None]:
        return self._network.patched(lambda model: Forwards(model, self._replacement).in_use())


def _recurs(error: Exception, attempt: Callable[[], object]) -> bool:
    if any(
        isinstance(e, OSError) or is_out_of_memory(e) for e in (error, error.__cause__ or error)
    ):
        return False
    try:
        attempt()
    except Exception:
        return True
    return False


def _replacement(layer: Any, reorders: bool) -> Forward | None:
    if type(layer) is nn.Conv2d and reorders:
        return _channels_last
    if type(layer) is nn.Dropout and not layer.inplace:
        return _dropout
    return _linear if type(layer) is nn.Linear and suits_onednn(layer.weight) else None


def _channels_last(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """oneDNN then need not reorder them, and pooling is several times faster."""
    order = torch.channels_last if images.dim() == 4 else torch.preserve_format
    return nn.Conv2d.forward(layer, images.to(memory_format=order))


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() * layer.out_features < _LEAST_PRODUCT:
        return nn.Linear.forward(layer, inputs)
    return quick_linear(layer, True, inputs)


def _dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    """torch's generator takes ten times as long for each value, so it gives only the seed."""
    size = inputs.numel()
    if not (layer.training and 0 < layer.p < 1 and size >= _LEAST_DROPPED):
        return nn.Dropout.forward(layer, inputs)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((size + 1) // 2)
    kept = torch.from_numpy(words.view(np.uint32)[:size] >= int(layer.p * 2**32))
    # In the inputs' own order of memory, which the product then keeps.
    scales = torch.empty_like(inputs)
    scales.as_strided((size,), (1,)).copy_(kept.view(torch.uint8)).mul_(1 / (1 - layer.p))
    return inputs * scales
