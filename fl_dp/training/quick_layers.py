"""Convolutions in channels-last order, and quicker dropout, for the fast engine on a CPU.

They change the rounding, and which values dropout takes.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_dp.base.errors import is_out_of_memory
from fl_dp.training.kernels import Forward, Forwards, is_compiled
from fl_dp.training.network import Network

_CANNOT_VIEW, _WRITES = "view size is not compatible", "The model writes through a view."
_VIEWS_OR_COPIES = {
    *(torch.flatten, torch.ravel, torch.reshape),
    *(Tensor.flatten, Tensor.ravel, Tensor.reshape, Tensor.reshape_as, Tensor.contiguous),
}


def is_about_views(error: Exception) -> bool:
    return _CANNOT_VIEW in str(error) or _WRITES in str(error)


class WatchedViews(TorchFunctionMode):
    """Raises once either side of a reshape is written to.

    `x.view(len(x), -1)` fails on channels-last images. With `copying`, a copy serves for it.
    """

    def __init__(self, *, copying: bool) -> None:
        self._copying = copying
        self._watched: list[tuple[Tensor, int]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.autograd.grad or function is torch.autograd.backward:
            self.check()
        try:
            result = function(*args, **kwargs or {})
        except RuntimeError:
            if not self._copying or function not in (Tensor.view, Tensor.view_as):
                raise
            result = function(args[0].contiguous(), *args[1:], **kwargs or {})
            self._watch(args[0], result)
        if function in _VIEWS_OR_COPIES and args and _has_an_order(args[0]):
            self._watch(args[0], result)
        return result

    def check(self) -> None:
        watched, self._watched = self._watched, []
        if any(tensor._version != version for tensor, version in watched):
            raise RuntimeError(_WRITES)

    def _watch(self, *tensors: Tensor) -> None:
        self._watched += [
            (tensor, tensor._version) for tensor in tensors if not tensor.is_inference()
        ]


@contextmanager
def watching_first_pass(model: nn.Module) -> Iterator[None]:
    """Watching slows every operation, and later passes reshape as the first does."""
    with ExitStack() as first_pass:
        views = WatchedViews(copying=False)

        def end(*_: Any) -> None:
            first_pass.close()
            views.check()

        first_pass.enter_context(model.register_forward_hook(end))
        first_pass.enter_context(views)
        yield


def _has_an_order(tensor: Tensor) -> bool:
    """A matrix, or an image of one pixel, lies in memory alike in both orders."""
    return sum(size > 1 for size in tensor.shape[1:]) > 1 or not tensor.is_contiguous()


T = TypeVar("T")

# Below this, setting up costs more than it saves.
_LEAST_DROPPED = 2**12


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
    return _dropout if type(layer) is nn.Dropout and not layer.inplace else None


def _channels_last(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """oneDNN then need not reorder them, and pooling is several times faster."""
    order = torch.channels_last if images.dim() == 4 else torch.preserve_format
    return nn.Conv2d.forward(layer, images.to(memory_format=order))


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
