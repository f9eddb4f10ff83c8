"""Running chosen layers by other functions for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

# It takes the layer, any options, and then the layer's inputs.
Forward = Callable[..., Tensor]


class Forwards:
    def __init__(self, model: nn.Module, replacement: Callable[[Any], Forward | None]) -> None:
        self._pairs = [
            (layer, forward)
            for layer in model.modules()
            if "forward" not in vars(layer) and (forward := replacement(layer))
        ]

    def __bool__(self) -> bool:
        return bool(self._pairs)

    @contextmanager
    def in_use(self, *options: object) -> Iterator[None]:
        for layer, forward in self._pairs:
            vars(layer)["forward"] = partial(_call, forward, layer, options)
        try:
            yield
        finally:
            for layer, _ in self._pairs:
                vars(layer).pop("forward", None)


def _call(forward: Forward, layer: nn.Module, options: Any, /, *inputs: Any, **named: Any) -> Any:
    if named:
        return type(layer).forward(layer, *inputs, **named)
    return forward(layer, *options, *inputs)


def is_compiled(model: nn.Module) -> bool:
    return any(type(layer).__module__.startswith("torch._dynamo") for layer in model.modules())
