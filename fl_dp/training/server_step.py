"""The server's side of an algorithm: decoding replies, combining them, and the next weights."""

from typing import Any

import torch
from torch import Tensor

from fl_dp.base.config.schema import ServerConfig, rate_left
from fl_dp.base.errors import RunError
from fl_dp.privacy.copying.generators import seeded
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.algorithms import Algorithm, ServerRound, fresh_copy, packed, unpacked
from fl_dp.training.buffers import RunningStatistics
from fl_dp.training.layout import Layout, is_finite

_SECOND_MOMENT_DECAY = 0.99
_ADAM_EPSILON = 1e-8


class ServerSide:
    """Takes the combined replies to the next model, and keeps the server's state.

    Each call gets its own copy of the algorithm, so all that lasts is in the checkpoint.
    """

    def __init__(
        self, algorithm: Algorithm, settings: ServerConfig, layout: Layout, plan: PrivacyPlan
    ) -> None:
        self._algorithm, self._layout = algorithm, layout
        self._optimizer = ServerOptimizer(settings, plan.rounds)
        self._statistics = RunningStatistics(plan, layout)
        # The algorithm's state, packed as it is sent to clients.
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
        """Return the next flat weights, in the precision of `weights`. Buffers skip the algorithm.

        `bound` is the round's clipping bound, and `noise` the std of the noise in `combined`.
        """
        places = self._layout.parameter_places
        update, extra = combined.tensor_split([len(weights)])
        # Buffers take the plain step, which `stepped` holds from the start.
        stepped, start = weights + update, weights[places].to(torch.float64, copy=True)

        def optimize(change: Tensor) -> Tensor:
            change = _checked(change, start, "argument of optimize")
            return self._optimizer.step(weights[places], change, number)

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
        # Older checkpoints also hold the optimiser's state for buffers, which it never used.
        whole, places = (sum(self._layout.sizes),), self._layout.parameter_places
        self._optimizer.restore(
            {
                name: value[places] if getattr(value, "shape", None) == whole else value
                for name, value in state["optimizer"].items()
            }
        )
        self._statistics.restore(state)
        self.told = state.get("algorithm") or b""


class ServerOptimizer:
    """SGD with momentum, or Adam with `momentum` as β₁."""

    def __init__(self, settings: ServerConfig, rounds: int) -> None:
        self._settings, self._rounds, self._steps = settings, rounds, 0
        # A single zero, until the first step gives them the size of an update.
        self._velocity = torch.zeros((), dtype=torch.float64)
        self._squares = torch.zeros_like(self._velocity) if settings.optimizer == "adam" else None

    def step(self, weights: Tensor, update: Tensor, round_number: int) -> Tensor:
        """Return the next flat weights, in float64."""
        self._steps += 1
        rate = self._settings.lr * rate_left(
            self._settings.schedule, round_number - 1, self._rounds
        )
        return (self._direction(update) * rate).add_(weights)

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


def as_received(algorithm: Algorithm, update: Tensor, seed: int) -> tuple[Tensor, int]:
    """Return a noised `update` after the algorithm's encoding, and the bytes that it took.

    This is post-processing: it runs beside the server, on copies that have seen no client's data.
    """
    with seeded(seed, update.device):
        sent = fresh_copy(algorithm).encode_release(update)
        parts = sent if isinstance(sent, tuple) else (sent,)
        if not all(isinstance(part, Tensor) and part.layout == torch.strided for part in parts):
            raise RunError(
                "encode_release must give a dense tensor or a tuple of them, whose bytes "
                "can be counted. Send a number as a tensor, and a sparse one as indices and values."
            )
        count = sum(part.nbytes for part in parts)
        decoded = fresh_copy(algorithm).decode_release(sent, len(update))
    if not is_finite(decoded := _checked(decoded, update, "decode_release")):
        raise RunError("The algorithm's decode_release gave NaN or infinity, for a finite update.")
    return decoded, count


def _checked(vector: Any, like: Tensor, role: str) -> Tensor:
    if not isinstance(vector, Tensor) or vector.shape != like.shape:
        found = tuple(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
        raise RunError(
            f"The algorithm's {role} gave {found}, and must give a tensor of the shape "
            f"{tuple(like.shape)}."
        )
    return vector.detach().to(like)
