"""RNN, GRU and LSTM over a stack, one time step after another, with the backward pass by hand.

A step multiplies all members' states at once. The weights' gradients wait for the end of the
backward pass, where one product covers all steps. Autograd would spend half its time on copies.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.privacy.contributions import Use
from fl_dp.privacy.products import linear, repeated_linear
from fl_dp.training.vmapped.layers import (
    Gradients,
    Keep,
    credited,
    formed,
    grams_are_cheaper,
    is_shared,
)

_through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input
_through_tanh = torch.ops.aten.tanh_backward.grad_input


class Cell:
    """A kind of cell, and what it saves of a sequence. Tensors are by (member, step, row, value).

    `gates` comes with the inputs' terms, and `recalled` gets the state's: they are one tensor if
    the cell only adds them. `backward` writes each term's gradient over it.
    """

    adds_terms = True

    def __init__(self, gates: Tensor, hidden: Tensor, memory: Tensor | None) -> None:
        self.gates = self.recalled = gates
        # An LSTM's, with the initial one first.
        self.memory: Tensor | None = None

    def forward(self, step: int, hidden: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def turn(self) -> None:
        """Make ready for the backward pass."""

    def backward(self, step: int, hidden: Tensor, gradient: Tensor, of_memory: Any) -> Any:
        """Take the gradient of the step's output. Return any that goes straight to `hidden`."""
        raise NotImplementedError


class Tanh(Cell):
    def forward(self, step: int, hidden: Tensor, out: Tensor) -> None:
        out.copy_(_tanh(self.gates[:, step]))

    def backward(self, step: int, hidden: Tensor, gradient: Tensor, of_memory: Any) -> None:
        _through_tanh(gradient, self.gates[:, step], grad_input=self.gates[:, step])


class Relu(Cell):
    def forward(self, step: int, hidden: Tensor, out: Tensor) -> None:
        out.copy_(self.gates[:, step].relu_())

    def backward(self, step: int, hidden: Tensor, gradient: Tensor, of_memory: Any) -> None:
        self.gates[:, step] = gradient.masked_fill(self.gates[:, step] <= 0, 0)


class Gru(Cell):
    adds_terms = False

    def __init__(self, gates: Tensor, hidden: Tensor, memory: Tensor | None) -> None:
        super().__init__(gates, hidden, memory)
        self.recalled, width = torch.empty_like(gates), hidden.shape[-1]
        self._steps = _by_step(
            *gates.split(width, -1), gates[..., :-width], *self.recalled.split(2 * width, -1)
        )

    def forward(self, step: int, hidden: Tensor, out: Tensor) -> None:
        reset, keeping, candidate, both, for_both, for_candidate = self._steps[step]
        both.add_(for_both).sigmoid_()
        torch.lerp(_tanh(candidate.addcmul_(reset, for_candidate)), hidden, keeping, out=out)

    def backward(self, step: int, hidden: Tensor, gradient: Tensor, of_memory: Any) -> Tensor:
        reset, keeping, candidate, both, for_both, for_candidate = self._steps[step]
        kept, of_keeping = gradient * keeping, (hidden - candidate).mul_(gradient)
        _through_tanh((1 - keeping).mul_(gradient), candidate, grad_input=candidate)
        _through_sigmoid(of_keeping, keeping, grad_input=keeping)
        of_reset = candidate * for_candidate
        torch.mul(candidate, reset, out=for_candidate)
        _through_sigmoid(of_reset, reset, grad_input=reset)
        for_both.copy_(both)
        return kept


class Lstm(Cell):
    def __init__(self, gates: Tensor, hidden: Tensor, memory: Any) -> None:
        super().__init__(gates, hidden, memory)
        self.memory, width = _starting_with(memory, gates.shape[1]), memory.shape[-1]
        self._before, self._memories = self.memory[:, :-1], self.memory.unbind(1)
        self._squashed = self._before.new_empty(self._before.shape)
        self._steps = _by_step(*gates.split(width, -1), gates[..., : 2 * width], self._squashed)

    def forward(self, step: int, hidden: Tensor, out: Tensor) -> None:
        entering, forgetting, candidate, leaving, both, squashed = self._steps[step]
        before, after = self._memories[step : step + 2]
        both.sigmoid_()
        torch.mul(forgetting, before, out=after).addcmul_(entering, _tanh(candidate))
        torch.mul(leaving.sigmoid_(), _tanh(after, squashed), out=out)

    def turn(self) -> None:
        """Write over each gate the derivative of what it feeds, for all steps at once."""
        by_gate = self.gates.unflatten(-1, (4, -1))
        (entering, forgetting, candidate, leaving), squashed = by_gate.unbind(-2), self._squashed
        to_memory = _through_tanh(leaving, squashed, grad_input=torch.empty_like(squashed))
        _through_sigmoid(squashed, leaving, grad_input=leaving)
        _through_sigmoid(candidate, entering, grad_input=squashed)
        _through_tanh(entering, candidate, grad_input=candidate)
        entering.copy_(squashed)
        kept = squashed.copy_(forgetting)
        _through_sigmoid(self._before, forgetting, grad_input=forgetting)
        self._steps = _by_step(by_gate[..., :3, :], leaving, to_memory, kept)

    def backward(self, step: int, hidden: Tensor, gradient: Tensor, of_memory: Tensor) -> None:
        """`of_memory` is the gradient of the step's memory, and becomes that of the one before."""
        feeding_memory, leaving, to_memory, kept = self._steps[step]
        feeding_memory.mul_(of_memory.addcmul_(gradient, to_memory).unsqueeze(-2))
        leaving.mul_(gradient)
        of_memory.mul_(kept)


def unrolled(
    inputs: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    *weights: Tensor | None,
    kind: type[Cell],
    keeps: Sequence[Keep],
    of_examples: bool,
) -> tuple[Tensor, ...]:
    """Run one direction of one layer. Return each step's output and, of an LSTM, its memory.

    `inputs` are by (member, step, row, value). `weights` are the matrices for the inputs, for the
    state and for any projection, each with its place in `keeps`, and then the two biases.
    """
    outputs, memories = _Unrolled.apply(kind, keeps, of_examples, inputs, hidden, memory, *weights)
    # A model may write to the outputs, which the backward pass still needs.
    return (outputs.clone(),) if memories is None else (outputs.clone(), memories)


class _Unrolled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, kind: type[Cell], keeps: Any, of_examples: bool, inputs: Tensor, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        context.set_materialize_grads(False)
        context.save_for_backward(inputs, *tensors)
        rows = context.rows = _Rows(len(inputs), tensors[2:], of_examples)
        from_inputs, from_state, projection, inputs_bias, state_bias = map(rows.weight, tensors[2:])
        hidden, memory = (None if t is None else rows.joined(t[:, None])[:, 0] for t in tensors[:2])
        steps: Any = rows.joined(inputs)
        if kind.adds_terms and inputs_bias is not None:
            inputs_bias = inputs_bias + state_bias
        gates = rows.product(steps.flatten(1, 2), from_inputs.mT, inputs_bias)
        gates = gates.unflatten(1, steps.shape[1:3])
        assert hidden is not None
        cell, states = kind(gates, hidden, memory), _starting_with(hidden, steps.shape[1])
        if not kind.adds_terms:
            cell.recalled[:] = 0 if state_bias is None else state_bias[:, None, None]
        unprojected = states[:, 1:]
        if projection is not None:
            unprojected = states.new_empty(*gates.shape[:3], projection.shape[2])
        recall = rows.multiplying_by(from_state.mT)
        parts = _by_step(cell.recalled, states[:, :-1], unprojected, states[:, 1:])
        for step, (recalled, before, out, after) in enumerate(parts):
            recalled += recall(before)
            cell.forward(step, before, out)
            if projection is not None:
                after.copy_(out @ projection.mT)
        context.kept = cell, keeps, states, unprojected
        memories = None if cell.memory is None else rows.apart(cell.memory[:, 1:])
        return rows.apart(states[:, 1:]), memories

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Gradients:
        (inputs, _, _, *weights), rows = context.saved_tensors, context.rows
        # The saved gates are written over, so a second pass must fail.
        cell, keeps, states, unprojected = vars(context).pop("kept")
        from_inputs, from_state, projection = map(rows.weight, weights[:3])
        cell.turn()
        pass_back = rows.multiplying_by(from_state)
        of_states = torch.empty_like(states)
        of_states[:, 0] = 0
        of_states[:, 1:] = 0 if gradients[0] is None else rows.joined(gradients[0])
        of_memories = None if gradients[1] is None else rows.joined(gradients[1])
        of_memory: Any = None if cell.memory is None else torch.zeros_like(cell.memory[:, 0])
        parts = _by_step(cell.recalled, states[:, :-1], of_states[:, :-1], of_states[:, 1:])
        for step, (recalled, before, of_before, of_after) in reversed(list(enumerate(parts))):
            if of_memories is not None:
                of_memory += of_memories[:, step]
            of_out = of_after if projection is None else of_after @ projection
            if (straight := cell.backward(step, before, of_out, of_memory)) is not None:
                of_before += straight
            of_before += pass_back(recalled)

        wanted, found = context.needs_input_grad[3:], list[Any]([None] * 8)
        if wanted[0]:
            of_inputs = rows.product(cell.gates.flatten(1, 2), from_inputs)
            found[0] = rows.apart(of_inputs.unflatten(1, cell.gates.shape[1:3]))
        for place, of_start in ((1, of_states[:, 0]), (2, of_memory)):
            found[place] = rows.apart(of_start[:, None])[:, 0] if wanted[place] else None
        lefts = map(rows.apart, (cell.gates, cell.recalled, of_states[:, 1:]))
        rights = inputs, rows.apart(states[:, :-1]), rows.apart(unprojected)
        found[3:] = _of_weights(cell, zip(lefts, rights, strict=True), weights, keeps, wanted[3:])
        return None, None, None, *found


def _of_weights(
    cell: Cell,
    factors: Iterable[tuple[Tensor, Tensor]],
    weights: Sequence[Any],
    keeps: Sequence[Keep],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return what autograd gets for the three matrices and the two biases."""
    pairs, found = list(factors), list[Any]([None] * 5)
    (gates, inputs), (_, states) = pairs[:2]
    positions, for_biases = gates.shape[1:3].numel(), any(wanted[3:])
    are_formed = not any(grams_are_cheaper(positions, weight[0]) for weight in weights[:2])
    if cell.adds_terms and are_formed and all(keeps[:2]) and all(wanted[:2]):
        # One product serves both matrices and the biases, whose input is 1.
        parts = inputs, states, inputs.new_ones(*inputs.shape[:3], 1)
        whole = formed(Use(gates.flatten(1, 2), torch.cat(parts, 3).flatten(1, 2)), gates.shape[3])
        *found[:2], biases = whole.split([part.shape[3] for part in parts], dim=2)
        found[3] = found[4] = biases[..., 0] if for_biases else None
    for n, ((left, right), keep) in enumerate(zip(pairs, keeps, strict=True)):
        if wanted[n] and found[n] is None:
            found[n] = credited(Use(left.flatten(1, 2), right.flatten(1, 2)), keep, left.shape[3])
    if for_biases and found[3] is None:
        found[3] = gates.sum(1).sum(1)
        found[4] = found[3] if cell.adds_terms else pairs[1][0].sum(1).sum(1)
    return found


class _Rows:
    """Joins the members' rows into those of one member, if all share the `weights`."""

    def __init__(self, members: int, weights: Sequence[Tensor | None], of_examples: bool) -> None:
        self._members = members
        self._joins = all(weight is None or is_shared(weight) for weight in weights)
        # Clients take many steps, so one that is alone must be rounded as it is in a stack.
        self._is_one_matrix = self._joins and of_examples

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_one_matrix:
            return linear(left, right[0].T, None if bias is None else bias[0])
        found = torch.bmm(left, right)
        return found if bias is None else found.add_(bias[:, None])

    def multiplying_by(self, right: Tensor) -> Callable[[Tensor], Tensor]:
        if self._is_one_matrix:
            return repeated_linear(right[0].T)
        return partial(torch.bmm, mat2=right.contiguous())

    def weight(self, weight: Tensor | None) -> Any:
        return weight[:1] if self._joins and weight is not None else weight

    def joined(self, steps: Tensor) -> Tensor:
        return steps.transpose(0, 1).flatten(1, 2)[None] if self._joins else steps

    def apart(self, steps: Tensor) -> Tensor:
        return steps[0].unflatten(1, (self._members, -1)).transpose(0, 1) if self._joins else steps


def _tanh(values: Tensor, out: Tensor | None = None) -> Tensor:
    """Write over `values`, or to `out`. On AMD's processors, torch's takes five times as long."""
    out = values if out is None else out
    if not (values.is_cpu and values.dtype == torch.float32):
        return torch.tanh(values, out=out)
    np.tanh(values.numpy(), out=out.numpy())
    return out


def _starting_with(state: Tensor, steps: int) -> Tensor:
    """Make room for `state` and for the state after each step."""
    states = state.new_empty(len(state), steps + 1, *state.shape[1:])
    states[:, 0] = state
    return states


def _by_step(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(sequence.unbind(1) for sequence in sequences), strict=True))
