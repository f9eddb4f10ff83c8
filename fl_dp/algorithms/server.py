"""An algorithm's server side: from combined replies to the next model, with its state."""

from typing import Any

import torch
from torch import Tensor

from fl_dp.algorithms.base import Algorithm, ServerRound, fresh_copy
from fl_dp.algorithms.buffers import RunningStatistics
from fl_dp.algorithms.server_optimizer import ServerOptimizer
from fl_dp.algorithms.state import packed, unpacked
from fl_dp.config.schema import ServerConfig
from fl_dp.errors import RunError
from fl_dp.learning.layout import Layout
from fl_dp.privacy.plan import PrivacyPlan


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
