"""torch's multi-head attention, with its projections as calls of a `linear` that is given.

The stock function hides those calls from a function mode, so each weight would be multiplied once
for every member of a stack.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# It takes inputs, a weight, a bias, and which of the weight's rows to use.
Linear = Callable[[Tensor, Tensor, Tensor | None, slice], Tensor]

_RARE = ("bias_k", "bias_v", "static_k", "static_v")


def is_usual(call: dict[str, Any]) -> bool:
    """Whether `attended` takes these arguments of `multi_head_attention_forward`."""
    if call["add_zero_attn"] or any(call[name] is not None for name in _RARE):
        return False
    if any(call[name].dim() != 3 for name in ("query", "key", "value")):
        return False
    (length, batch, _), keys = call["query"].shape, len(call["key"])
    mask, padding = call["attn_mask"], call["key_padding_mask"]
    shapes = (length, keys), (batch * call["num_heads"], length, keys)
    fits = not call["is_causal"] if mask is None else mask.shape in shapes
    return fits and (padding is None or padding.shape == (batch, keys))


def attended(
    call: dict[str, Any], linear: Linear, attention: Callable[..., Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs by (position, batch, value), and the attention weights if asked for."""
    heads, padding = call["num_heads"], call["key_padding_mask"]
    query, key, value = (
        part.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for part in _projected(call, linear)
    )
    # As in torch, the hint then stands in for the mask.
    is_causal = call["is_causal"] and padding is None and not call["need_weights"]
    mask = None if is_causal else _additive(call["attn_mask"], query)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (-1, heads))
    if (padding := _additive(padding, query)) is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    chance, weights = call["dropout_p"] * call["training"], None
    if call["need_weights"]:
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        weights = functional.dropout(
            (scores if mask is None else scores + mask).softmax(-1), chance
        )
        mixed = weights @ value
        weights = weights.mean(dim=1) if call["average_attn_weights"] else weights
    else:
        mixed = attention(query, key, value, mask, chance, is_causal)
    joined = mixed.permute(2, 0, 1, 3).flatten(2)
    return linear(joined, call["out_proj_weight"], call["out_proj_bias"], slice(None)), weights


def _projected(call: dict[str, Any], linear: Linear) -> tuple[Tensor, ...]:
    sources, bias = [call[name] for name in ("query", "key", "value")], call["in_proj_bias"]
    if call["use_separate_proj_weight"]:
        weights = (call[f"{name}_proj_weight"] for name in "qkv")
        triples = zip(sources, weights, [None] * 3 if bias is None else bias.chunk(3), strict=True)
        return tuple(linear(*triple, slice(None)) for triple in triples)
    width, parts = sources[0].shape[-1], list[Tensor]()
    # One product serves each run of equal sources.
    ends = [end for end in (1, 2) if sources[end] is not sources[end - 1]] + [3]
    for start, end in zip([0, *ends], ends, strict=False):
        rows = slice(start * width, end * width)
        parts += linear(sources[start], call["in_proj_weight"], bias, rows).split(width, dim=-1)
    return tuple(parts)


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return torch.where(mask, -torch.inf, like.new_zeros(()))
