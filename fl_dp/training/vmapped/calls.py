"""Sends the torch calls of a model that runs under vmap to the layers that suit a stack.

vmap keeps the members apart, whatever the model does. This mode only makes some calls cheaper, and
any other goes to vmap's own rule, which gives each member its own gradient too.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.training.convolving import Window
from fl_dp.training.vmapped import attention, convolutions, layers, sequences
from fl_dp.training.vmapped.stack import Stack

_signature = cache(signature)
# What a rule returns for a call that it leaves to vmap.
_LEFT = NotImplemented


class StackedCalls(TorchFunctionMode):
    """The mode for one pass."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        # A model may catch an error that one member caused, and then go another way for all.
        self.error: Exception | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            found = _RULES[function](self._stack, *args, **kwargs) if function in _RULES else _LEFT
            return function(*args, **kwargs) if found is _LEFT else found
        except Exception as error:
            self.error = self.error or error
            raise


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    call = _signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


# Where vmap would answer in another way than torch


def _read(stack: Stack, tensor: Tensor, *, reader: Callable[[Tensor], Any]) -> Any:
    return reader(stack.value(tensor))


def _requires_grad(stack: Stack, tensor: Tensor) -> bool:
    """vmap would answer no, and a penalty on the trainable weights would find none."""
    return bool(debug_unwrap(tensor).requires_grad)


def _grad_fn(stack: Stack, tensor: Tensor) -> Any:
    if debug_unwrap(tensor) is not tensor:
        raise RuntimeError("The model reads the graph of autograd, which vmap hides.")
    return _LEFT


def _data(stack: Stack, tensor: Tensor) -> Any:
    return _LEFT if debug_unwrap(tensor) is tensor else tensor.detach()


def _extreme(stack: Stack, *args: Any, whole: Callable[[Tensor], Tensor], **kwargs: Any) -> Any:
    """Over a whole tensor, torch shares the gradient among ties. vmap would give it to one."""
    return _LEFT if kwargs or args[1:] else whole(args[0])


def _median(tensor: Tensor, of: Callable[[Tensor], Tensor]) -> Tensor:
    value = of(tensor.detach())
    if not tensor.is_floating_point():
        return value
    ties = tensor.where(tensor == value, 0)
    return value + (ties - ties.detach()).sum() / (tensor == value).sum().clamp(min=1)


# Products


def _linear(stack: Stack, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    fits = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not stack.shares(weight) or not (fits and input.numel()):
        return _LEFT
    return stack.call(partial(layers.linear, keep=stack.keep(weight)), input, weight, bias)


def _affine(
    stack: Stack, inputs: Tensor, weight: Tensor, bias: Tensor | None, rows: slice = slice(None)
) -> Tensor:
    """Do as `functional.linear` does, with some `rows` of the weight and the bias."""
    start, end, _ = rows.indices(len(weight))
    if end - start < len(weight):
        widened = partial(functional.pad, pad=(start, len(weight) - end))
        weight = stack.view_of(weight, weight[rows], lambda use: (widened(use[0]), use[1]))
        bias = None if bias is None else bias[rows]
    found = _linear(stack, inputs, weight, bias)
    return functional.linear(inputs, weight, bias) if found is _LEFT else found


def _transposed(stack: Stack, weight: Tensor) -> Any:
    if not stack.shares(weight) or weight.dim() != 2:
        return _LEFT
    return stack.view_of(weight, weight.T, reversed)


def _matmul(stack: Stack, input: Tensor, other: Any, **rest: Any) -> Any:
    if rest or not stack.shares(other) or other.dim() != 2:
        return _LEFT
    return _linear(stack, input, _transposed(stack, other))


def _embedding(
    stack: Stack,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Never left to vmap, which joins the members' tables and lets an index cross over."""
    if max_norm is not None:
        with torch.no_grad():
            torch.embedding_renorm_(weight, input.contiguous(), max_norm, norm_type)
    keep = stack.keep(weight) if stack.are_whole(weight) else None
    lookup = partial(layers.embedding, padding=padding_idx, keep=keep)
    rows: Tensor = stack.call(lookup, input, weight)
    if scale_grad_by_freq:
        counts = (input[..., None] == input.flatten()).sum(dim=-1, keepdim=True)
        return rows.detach() + (rows - rows.detach()) / counts
    return rows


def _raw_embedding(
    stack: Stack,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(stack, indices, weight, padding, None, 2, scale_grad_by_freq)


def _embedding_bag(stack: Stack, *args: Any, **kwargs: Any) -> Any:
    """Take bags of one length. vmap's loop would give each member a gradient of the whole stack."""
    call = _arguments(functional.embedding_bag, args, kwargs)
    tokens, offsets, table, padding = (
        call[n] for n in ("input", "offsets", "weight", "padding_idx")
    )
    is_rare = call["max_norm"] or call["scale_grad_by_freq"] or call["mode"] == "max"
    if is_rare or call["per_sample_weights"] is not None:
        return _LEFT
    if tokens.dim() == 1 and offsets.shape == (1,) and not call["include_last_offset"]:
        if not stack.holds(offsets == 0):
            raise ValueError("The first bag must start at 0.")
        tokens = tokens[None]
    elif tokens.dim() != 2 or offsets is not None:
        return _LEFT
    counted = (tokens != (-1 if padding is None else padding % len(table)))[..., None]
    sums = _embedding(stack, tokens, table, padding).where(counted, 0).sum(dim=1)
    return sums if call["mode"] == "sum" else sums / counted.sum(dim=1).clamp(min=1)


def _convolution(
    stack: Stack,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Any:
    if not stack.shares(weight) or input.dim() != weight.dim():
        return _LEFT

    def each(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (weight.dim() - 2) if len(values) == 1 else values

    if padding == "same":
        reaches = [d * (k - 1) for d, k in zip(each(dilation), weight.shape[2:], strict=True)]
        if any(reach % 2 for reach in reaches):
            input = functional.pad(input, [n for r in reversed(reaches) for n in (0, r % 2)])
        padding = [reach // 2 for reach in reaches]
    geometry = each(stride), each(0 if padding == "valid" else padding), each(dilation)
    window = Window(*geometry, output_padding is not None, each(output_padding or 0), groups)
    options: Any = {
        "window": window,
        "keep": stack.keep(weight),
        "reorders": stack.shortcuts.reorders,
    }
    return stack.call(partial(convolutions.convolution, **options), input, weight, bias)


def _transposed_convolution(
    stack: Stack,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    geometry = stride, padding, dilation, groups, output_padding
    return _convolution(stack, input, weight, bias, *geometry)


def _cross_entropy(stack: Stack, input: Tensor, target: Tensor, **options: Any) -> Any:
    """Take one example's usual loss. vmap's own rule runs in Python, and is as slow as a layer."""
    is_usual = input.dim() == 2 and target.shape == input.shape[:1] == (1,)
    if not is_usual or options != _USUAL_LOSS:
        return _LEFT

    def losses(scores: Tensor, labels: Tensor) -> Tensor:
        # The mean over no label is NaN, and its gradient is zero.
        each = functional.cross_entropy(scores[:, 0], labels[:, 0], reduction="none")
        return each.masked_fill(labels[:, 0] == options["ignore_index"], torch.nan)

    return stack.call(losses, input, target)


# Attention


def _multi_head_attention(stack: Stack, *args: Any, **kwargs: Any) -> Any:
    call = _arguments(functional.multi_head_attention_forward, args, kwargs)
    if not (stack.of_examples and attention.is_usual(call)):
        return _LEFT
    return attention.attended(call, partial(_affine, stack), partial(_attention, stack))


def _attention(
    stack: Stack,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **rest: Any,
) -> Any:
    """Join the members' batches, since vmap would loop over the fused kernel."""
    attend: Any = partial(functional.scaled_dot_product_attention, is_causal=is_causal, **rest)
    if dropout_p or any(t.dim() != 4 or len(t) != len(query) for t in (query, key, value)):
        return attend(query, key, value, attn_mask, dropout_p)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])

    def joined(*tensors: Any) -> Tensor:
        flat = (None if tensor is None else tensor.flatten(0, 1) for tensor in tensors)
        return attend(*flat).unflatten(0, tensors[0].shape[:2])

    return stack.call(joined, query, key, value, attn_mask)


# Normalisations


def _group_norm(
    stack: Stack,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if not stack.are_whole(weight, bias) or input.shape[1:2] != weight.shape:
        return _LEFT
    normalise = partial(layers.group_norm, groups=num_groups, eps=eps)
    return stack.call(normalise, input, weight, bias)


def _layer_norm(
    stack: Stack,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    shape = tuple(normalized_shape)
    if not (stack.are_whole(weight, bias) and input.shape[-len(shape) :] == weight.shape == shape):
        return _LEFT
    return stack.call(partial(layers.layer_norm, eps=eps), input, weight, bias)


_USUAL_LOSS = {
    name: parameter.default
    for name, parameter in list(signature(functional.cross_entropy).parameters.items())[2:]
}
_EXTREMES: dict[str, Callable[[Tensor], Tensor]] = {
    "max": Tensor.amax,
    "min": Tensor.amin,
    "median": partial(_median, of=Tensor.median),
    "nanmedian": partial(_median, of=Tensor.nanmedian),
}
_READERS = Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__index__
_RULES: dict[Any, Callable[..., Any]] = {
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__: _grad_fn,  # type: ignore[union-attr]
    Tensor.data.__get__: _data,  # type: ignore[attr-defined]
    **{
        getattr(owner, n): partial(_extreme, whole=whole)
        for n, whole in _EXTREMES.items()
        for owner in (torch, Tensor)
    },
    functional.linear: _linear,
    **dict.fromkeys((Tensor.T.__get__, Tensor.t, torch.t), _transposed),  # type: ignore[attr-defined]
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    functional.embedding: _embedding,
    torch.embedding: _raw_embedding,
    functional.embedding_bag: _embedding_bag,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        _transposed_convolution,
    ),
    functional.multi_head_attention_forward: _multi_head_attention,
    functional.scaled_dot_product_attention: _attention,
    functional.cross_entropy: _cross_entropy,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    **sequences.RULES,
    **{reader: partial(_read, reader=reader) for reader in _READERS},
}
