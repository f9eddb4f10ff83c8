"""Matrix products, by the quicker of torch's two libraries.

On AMD's processors torch's default, MKL, has half the speed of oneDNN. They round differently, so
a weight's shape chooses which multiplies a row, and never the number of rows, which is private.
Autograd and `torch.func` cannot see into these functions.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from fl_dp.privacy.copying.pickling import for_reading

# For a smaller matrix, oneDNN's set-up costs more than it saves.
_LEAST_WEIGHTS = 2**12
# oneDNN compiles for 2 ms at each new length of a sum, so lengths are multiples of this.
_ROWS_AT_ONCE = 32


def has_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and _is_built_in()


@cache
def _is_built_in() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and bool(torch.backends.mkldnn.is_available())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do as `functional.linear` does, for a matrix `weight`."""
    product = onednn_linear if suits_onednn(weight) and inputs.numel() else functional.linear
    return product(inputs, weight, bias)


def repeated_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `linear` by `weight`, with less Python at each of many calls."""
    if not suits_onednn(weight):
        return partial(functional.linear, weight=weight)
    product, own = torch.ops.mkldnn._linear_pointwise.default, weight.clone()
    return lambda inputs: product(inputs.contiguous(), own, None, "none", [], "")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # It misreads or refuses a tensor with gaps, though a weight may be transposed.
    dense = for_reading(weight) if weight.T.is_contiguous() else for_reading(weight).contiguous()
    operands = inputs.contiguous(), dense, None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(*operands, "none", [], "")


def suits_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _LEAST_WEIGHTS and has_onednn(weight)


def summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return leftᵀ·right, for any number of rows."""
    rows = len(left) - len(left) % _ROWS_AT_ONCE
    if not (rows and has_onednn(left) and left.shape[1] * right.shape[1] >= _LEAST_WEIGHTS):
        return left.T @ right
    # The first operand is copied into another order, so it should be the smaller.
    if left.shape[1] > right.shape[1]:
        return summed_outer_products(right, left).T
    return onednn_linear(left[:rows].T, right[:rows].T).addmm_(left[rows:].T, right[rows:])
