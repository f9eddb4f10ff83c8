"""The local update rule, for one model or for a stack of them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fl_dp.base.config.schema import TrainConfig, rate_left

_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-8


class LocalOptimizer:
    """torch.optim's SGD and Adam, with FedProx. It starts afresh in each round.

    A client takes only a few steps, so torch.optim's set-up would cost more than they do.
    """

    def __init__(self, weights: Sequence[Tensor], settings: TrainConfig, steps: int = 0) -> None:
        """A schedule runs over so many `steps`."""
        self._weights = [weight.detach() for weight in weights]
        self._settings = settings
        self._steps, self._total = 0, steps
        adam = settings.optimizer == "adam"
        self._anchors = [w.clone() for w in self._weights] if settings.proximal_mu else []
        self._means = self._zeros() if adam or settings.momentum else []
        self._squares = self._zeros() if adam else []

    def step(self, gradients: Sequence[Tensor], leading: int | None = None) -> None:
        """In a stack, only the `leading` models step: the others have finished."""
        settings = self._settings
        rate = settings.lr * rate_left(settings.schedule, self._steps, self._total)
        self._steps += 1
        if leading is None and not (self._anchors or self._means):
            torch._foreach_sub_(self._weights, list(gradients), alpha=rate)
            return

        def part(tensor: Tensor) -> Tensor:
            return tensor if leading is None else tensor[:leading]

        for index, direction in enumerate(gradients):
            weight = part(self._weights[index])
            if self._anchors:
                drift = weight - part(self._anchors[index])
                direction = direction.add(drift, alpha=settings.proximal_mu)
            if self._squares:
                direction = self._adam(
                    direction, part(self._means[index]), part(self._squares[index])
                )
            elif self._means:
                direction = part(self._means[index]).mul_(settings.momentum).add_(direction)
            weight.sub_(direction, alpha=rate)

    def _adam(self, gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        spread = square.sqrt().div_(math.sqrt(1 - _BETAS[1] ** self._steps)).add_(_ADAM_EPSILON)
        return mean / spread.mul_(1 - _BETAS[0] ** self._steps)

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(weight) for weight in self._weights]
