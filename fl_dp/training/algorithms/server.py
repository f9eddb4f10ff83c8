"""An algorithm's server side: from combined replies to the next model, with its state."""

from typing import Any

import torch
from torch import Tensor

from fl_dp.base.config.schema import ServerConfig, rate_left
from fl_dp.base.errors import RunError
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.algorithms.base import Algorithm, ServerRound, fresh_copy, packed, unpacked
from fl_dp.training.algorithms.buffers import RunningStatistics
from fl_dp.training.layout import Layout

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


class ServerSide:
    """Each call gets its own copy of the algorithm, so all that lasts is in the checkpoint."""

    def __init__(
        self, algorithm: Algorithm, settings: ServerConfig, layout: Layout, plan: PrivacyPlan
    ) -> None:
        self._algorithm, self._layout = algorithm, layout
        # Stored checkpoints have the optimiser's state for buffers too, which goes unused.
        self._optimizer = ServerOptimizer(settings, sum(layout.sizes), plan.rounds)
        self._statistics = RunningStatistics(plan, layout)
        # The algorithm's state, as clients are told it.
        self.told = b""

    def combined(self, updates: list[Tensor]) -> Tensor:
        row = fresh_copy(self._algorithm).combine(torch.stack(updates))
        return _checked(row, updates[0], "combine")

    def step(
        self,
        weights: Tensor,
        combined: Tensor,
        number: int,
        participation: float,
        bound: float,
        noise: float,
    ) -> Tensor:
        """The next flat weights, in the precision of `weights`. Buffers skip the algorithm.

        `bound` is the round's clipping bound, and `noise` the std of that in `combined`.
        """
        places = self._layout.parameter_places
        update, extra = combined.tensor_split([len(weights)])
        # A copy, and the buffers' next values.
        stepped, start = weights + update, weights[places].to(torch.float64, copy=True)

        def optimize(change: Tensor) -> Tensor:
            whole = torch.zeros_like(update)
            whole[places] = _checked(change, start, "argument of optimize")
            return self._optimizer.step(weights, whole, number)[places]

        state = unpacked(self.told)
        view = ServerRound(number, start, update[places], extra, participation, state, optimize)
        stepped[places] = _checked(fresh_copy(self._algorithm).step(view), start, "step")
        self.told = packed(state)
        self._statistics.settle(stepped, update, bound, noise)
        return stepped.to(weights.dtype)

    def state(self) -> dict[str, Any]:
        own = {"optimizer": self._optimizer.state(), "algorithm": self.told or None}
        return own | self._statistics.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._optimizer.restore(state["optimizer"])
        self._statistics.restore(state)
        self.told = state.get("algorithm") or b""


def _checked(vector: Any, like: Tensor, role: str) -> Tensor:
    if not isinstance(vector, Tensor) or vector.shape != like.shape:
        found = tuple(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
        raise RunError(
            f"The algorithm's {role} gave {found}, and must give a tensor of the shape "
            f"{tuple(like.shape)}."
        )
    return vector.detach().to(like)
