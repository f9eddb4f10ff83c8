"""The server's step from an averaged update to the next global model."""

from typing import Any

import torch
from torch import Tensor

from fl_dp.config.schedules import rate_left
from fl_dp.config.schema import ServerConfig

_SECOND_MOMENT_DECAY = 0.99
_ADAM_EPSILON = 1e-8


class ServerOptimizer:
    """SGD with momentum, or Adam with `momentum` as β₁."""

    def __init__(self, settings: ServerConfig, size: int, rounds: int) -> None:
        self._settings = settings
        self._rounds = rounds
        self._steps = 0
        self._velocity = torch.zeros(size, dtype=torch.float64)
        self._squares = torch.zeros_like(self._velocity) if settings.optimizer == "adam" else None

    def step(self, weights: Tensor, update: Tensor, round_number: int) -> Tensor:
        """The next flat weights, in float64."""
        self._steps += 1
        return (self._direction(update) * self._rate(round_number)).add_(weights)

    def state(self) -> dict[str, Any]:
        return {"steps": self._steps, "velocity": self._velocity, "squares": self._squares}

    def restore(self, state: dict[str, Any]) -> None:
        self._steps, self._velocity, self._squares = (
            state[key] for key in ("steps", "velocity", "squares")
        )

    def _direction(self, update: Tensor) -> Tensor:
        momentum = self._settings.momentum
        self._velocity = torch.add(update, self._velocity.to(update.device), alpha=momentum)
        if self._squares is None:
            return self._velocity
        squares = self._squares.to(update.device)
        self._squares = squares.lerp(update.square(), 1 - _SECOND_MOMENT_DECAY)
        mean = self._velocity * ((1 - momentum) / (1 - momentum**self._steps))
        spread = (self._squares / (1 - _SECOND_MOMENT_DECAY**self._steps)).sqrt()
        return mean / (spread + _ADAM_EPSILON)

    def _rate(self, round_number: int) -> float:
        settings = self._settings
        return settings.lr * rate_left(settings.schedule, round_number - 1, self._rounds)
