"""Dropout whose masks follow from a member's own key, and not from its place in a stack."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# For each kind of dropout, how many of the last dimensions share one draw.
_SHARED_DIMENSIONS: dict[Callable[..., Tensor], int] = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_ARGUMENTS = signature(functional.dropout)
# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
_STRIDE, _FIRST, _SECOND = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class KeyedDropout(TorchFunctionMode):
    """Draws the masks of one forward pass from a client's key. Without a key, nothing is dropped.

    vmap's own draws would follow a client's place in the stack, which other clients' sizes decide.
    """

    def __init__(self, key: Tensor | None) -> None:
        self._key, self._drawn = key, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RECURRENT and self._key is None:
            # The only float is the rate between layers. In a stack, those call `dropout` instead.
            args = [0.0 if type(argument) is float else argument for argument in args]
        if function not in _SHARED_DIMENSIONS:
            return function(*args, **kwargs)
        call, shared = _ARGUMENTS.bind(*args, **kwargs), _SHARED_DIMENSIONS[function]
        call.apply_defaults()
        inputs, chance, training, inplace = call.args
        if not (training and 0 < chance < 1) or (shared and inputs.dim() != shared + 2):
            return function(*args, **kwargs)
        shape = torch.Size((*inputs.shape[: inputs.dim() - shared], *[1] * shared))
        scales = inputs.new_ones(())
        if self._key is not None:
            kept = self._draws(self._key, shape.numel()) >= int(chance * 2**64) - 2**63
            scales = kept.view(shape).to(inputs.dtype) / (1 - chance)
        return inputs.mul_(scales) if inplace else inputs * scales

    def _draws(self, key: Tensor, count: int) -> Tensor:
        """Return draws that are uniform over all signed 64-bit integers."""
        places = torch.arange(self._drawn, self._drawn + count, device=key.device)
        self._drawn += count
        return _mixed(_mixed(key) + places * _STRIDE)


def _mixed(words: Tensor) -> Tensor:
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        words = (words ^ ((words >> shift) & (2 ** (64 - shift) - 1))) * factor
    return words
