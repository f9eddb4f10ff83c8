"""Quicker kernels for large layers on a CPU. They change only the rounding."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from fl_dp.base.hugging_face import is_conv1d, is_library_layer
from fl_dp.privacy.copying.pickling import for_reading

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


# In a smaller product, oneDNN's set-up costs more than it saves.
_LEAST_WEIGHTS = 2**15


class Kernels:
    """torch gives float32 products to MKL, which on AMD's processors has half oneDNN's speed."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = Forwards(model, _replacement)

    def in_use(self, *, weight_gradients: bool = True) -> AbstractContextManager[None]:
        """For forward passes, but not under `torch.func`, which cannot see into these."""
        return self._forwards.in_use(weight_gradients)


def _replacement(layer: Any) -> Forward | None:
    if type(layer).__name__ == "NewGELUActivation" and is_library_layer(layer):
        return _fused_gelu
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        return None
    return quick_linear if suits_onednn(layer.weight) else None


def suits_onednn(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS
    return suits and is_x86 and bool(torch.backends.mkldnn.is_available())


def _fused_gelu(layer: Any, weight_gradients: bool, inputs: Tensor) -> Tensor:
    """GPT-2's own takes eight passes over its inputs."""
    return gelu(inputs, approximate="tanh")


def quick_linear(layer: Any, weight_gradients: bool, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight if type(layer) is nn.Linear else layer.weight.T, layer.bias
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return linear(inputs, weight, bias)
    if not weight_gradients:
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return _Linear.apply(inputs, weight, bias)


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, with no derivative."""
    return _product(rows, matrix.T) if suits_onednn(matrix) else rows @ matrix


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = inputs.contiguous(), for_reading(weight), bias
    return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (output_gradients,) = context.saved_tensors, gradients
        rows = output_gradients.reshape(-1, len(weight))
        for_inputs, for_weight, for_bias = context.needs_input_grad
        # oneDNN's has no derivative, which a loss that holds a gradient needs.
        product: Any = linear if torch.is_grad_enabled() else _product
        return (
            product(output_gradients, weight.T) if for_inputs else None,
            product(rows.T, inputs.reshape(len(rows), -1).T) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )
