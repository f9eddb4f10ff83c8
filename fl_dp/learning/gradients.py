"""A loss's gradient, as `backward` would give it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fl_dp.tasks.outputs import steps_of


def gradients_of(loss: Tensor, weights: Sequence[Tensor], *, stock: bool = False) -> list[Any]:
    """Dense, and None for a weight that gets none. A `stock` loss ran none of the user's code."""
    found: Sequence[Tensor | None]
    if stock or not any(map(_may_reenter, steps_of(loss))):
        found = torch.autograd.grad(loss, weights, allow_unused=True)
    else:
        try:
            torch.autograd.backward(loss)
            found = [weight.grad for weight in weights]
        finally:
            for weight in weights:
                weight.grad = None
    return [each.to_dense() if each is not None and each.is_sparse else each for each in found]


def _may_reenter(step: Any) -> bool:
    """Reentrant checkpoints and reversible layers hide their weights from `autograd.grad`."""
    if not isinstance(step, BackwardCFunction):
        return False
    home: str = type(step)._forward_cls.__module__  # type: ignore[attr-defined]
    return home == "torch.utils.checkpoint" or not home.startswith(("torch.", "fl_dp."))
