"""The rules for torch's recurrent layers and packed sequences. Each takes its call's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dp.training.vmapped import recurrent
from fl_dp.training.vmapped.recurrent import Cell
from fl_dp.training.vmapped.stack import Stack


def _recurrent(stack: Stack, inputs: Tensor, *arguments: Any, kind: type[Cell]) -> Any:
    """Take the arguments of `torch.lstm` and its like, for a padded batch or a packed one."""
    if isinstance(arguments[2], bool):
        *others, batch_first = arguments
        steps = inputs.transpose(0, 1) if batch_first else inputs
        outputs, *state = _layers(stack, kind, steps, None, *others)
        return outputs.transpose(0, 1) if batch_first else outputs, *state
    sizes, *others = arguments
    steps = inputs.unflatten(0, (len(sizes), -1))
    outputs, *state = _layers(stack, kind, steps, _lengths(stack, sizes), *others)
    return outputs.flatten(0, 1), *state


def _layers(
    stack: Stack,
    kind: type[Cell],
    inputs: Tensor,
    lengths: Tensor | None,
    start: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    chance: float,
    training: bool,
    both_ways: bool,
) -> tuple[Tensor, ...]:
    """Run a recurrent module on `inputs` by (step, row, value), each row to its length."""
    start = [start] if isinstance(start, Tensor) else start
    each, ends = len(weights) // len(start[0]), list[Any]()
    for layer in range(depth):
        if layer and training and chance:
            inputs = functional.dropout(inputs, chance)
        halves = []
        for reverse in (False, True)[: 1 + both_ways]:
            own: list[Any] = list(weights[len(ends) * each :][:each])
            own[2:2] = [] if has_bias else [None, None]
            steps = _reversed(inputs, lengths) if reverse else inputs
            state = [part[len(ends)] for part in start]
            states = _unrolled(stack, steps, state, *own, kind=kind)
            halves.append(_reversed(states[0], lengths) if reverse else states[0])
            ends.append([_last(part, lengths) for part in states])
        inputs = torch.cat(halves, dim=-1) if both_ways else halves[0]
    return inputs, *map(torch.stack, zip(*ends, strict=True))


def _unrolled(
    stack: Stack,
    inputs: Tensor,
    state: Sequence[Tensor],
    from_inputs: Tensor,
    from_state: Tensor,
    inputs_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
    projection: Tensor | None = None,
    *,
    kind: type[Cell],
) -> Any:
    matrices = from_inputs, from_state, projection
    keeps = list(map(stack.keep, matrices))
    unrolled = partial(recurrent.unrolled, kind=kind, keeps=keeps, of_examples=stack.of_examples)
    # The gates are held too.
    stack.values.append(inputs.shape[:2].numel() * len(from_inputs))
    hidden, memory = (*state, None)[:2]
    return stack.call(unrolled, inputs, hidden, memory, *matrices, inputs_bias, state_bias)


def _cell(stack: Stack, inputs: Tensor, state: Any, *weights: Any, kind: type[Cell]) -> Any:
    """Take the arguments of `torch.lstm_cell` and its like."""
    state = [state] if isinstance(state, Tensor) else state
    hidden, *memory = _unrolled(stack, inputs[None], state, *weights, kind=kind)
    return (hidden[0], memory[0][0].clone()) if memory else hidden[0]


def _packed(
    stack: Stack, inputs: Tensor, lengths: Tensor, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """Pack with the padding left in if the stack `pads`, and otherwise at one length for all."""
    inputs = inputs.transpose(0, 1) if batch_first else inputs
    fits = ((lengths > 0) & (lengths <= len(inputs))).all() & (lengths.diff() <= 0).all()
    if not (lengths.shape == inputs.shape[1:2] and stack.holds(fits)):
        raise ValueError("The lengths do not suit the sequences.")
    if not stack.shortcuts.pads:
        known = stack.value(lengths)
        if known[0] != known[-1]:
            raise ValueError("One member of a stack packs sequences of unequal length.")
        inputs = inputs[: int(known[0])]
    sizes = torch.full((len(inputs),), len(lengths), device="cpu")
    stack.packed[id(sizes)] = sizes, lengths
    return _blanked(inputs, lengths, 0).flatten(0, 1), sizes


def _lengths(stack: Stack, sizes: Tensor) -> Tensor:
    if id(sizes) not in stack.packed:
        raise ValueError("The sequences were packed before the model got them.")
    return stack.packed[id(sizes)][1]


def _padded(
    stack: Stack, data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: int
) -> tuple[Tensor, Tensor]:
    steps, lengths = data.unflatten(0, (len(sizes), -1)), _lengths(stack, sizes)
    more = steps.new_empty((max(0, total - len(steps)), *steps.shape[1:]))
    padded = _blanked(torch.cat([steps, more]), lengths, value)
    return padded.transpose(0, 1) if batch_first else padded, lengths.clone()


# Sequences by (step, row, ...), with a length for each row


def _places(steps: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return each step's number and each row's length, in shapes that broadcast with `steps`."""
    ones = [1] * (steps.dim() - 2)
    numbers = torch.arange(len(steps), device=steps.device)
    return numbers.view(-1, 1, *ones), lengths.to(steps.device).view(1, -1, *ones)


def _blanked(steps: Tensor, lengths: Tensor, value: float) -> Tensor:
    numbers, ends = _places(steps, lengths)
    return steps.masked_fill(numbers >= ends, value)


def _reversed(steps: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return steps.flip(0)
    numbers, ends = _places(steps, lengths)
    return steps.gather(0, (ends - 1 - numbers).where(numbers < ends, numbers).expand_as(steps))


def _last(steps: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return steps[-1]
    return steps.gather(0, (_places(steps, lengths)[1] - 1).expand_as(steps[:1]))[0]


_CELLS = {
    "lstm": recurrent.Lstm,
    "gru": recurrent.Gru,
    "rnn_tanh": recurrent.Tanh,
    "rnn_relu": recurrent.Relu,
}
RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): partial(_recurrent, kind=kind) for name, kind in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_cell, kind=kind) for name, kind in _CELLS.items()},
    torch._pack_padded_sequence: _packed,
    torch._pad_packed_sequence: _padded,
}
