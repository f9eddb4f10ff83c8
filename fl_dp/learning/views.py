"""Channels-last order changes which reshapes share memory. That shows only if a model writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
