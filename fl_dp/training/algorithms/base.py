"""The class that a user's own algorithm extends, its two views of a round, and its state.

Weights, gradients and updates are flat vectors of the trainable parameters. Buffers, such as
BatchNorm's statistics, are not in them: they are released and combined alongside.
"""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fl_dp.base.config.schema import TrainConfig
from fl_dp.base.errors import RunError
from fl_dp.training.local import Steps
from fl_dp.training.network import Network
from fl_dp.training.optimizer import LocalOptimizer

# Tensors, numbers and text, perhaps in lists and dicts.
State = dict[str, Any]


class ClientRound:
    """One client's round. It reaches the data through gradients alone, and holds no noise.

    Attributes:
        round: the round's number, from 1.
        start: the global weights.
        steps: how many gradients the round has, by `train.epochs` and `train.batch_size`.
        lr: `train.lr`.
        state: what this client keeps from round to round. Change it in place.
        server_state: a copy of the server's.
    """

    def __init__(
        self,
        number: int,
        network: Network,
        steps: Steps,
        settings: TrainConfig,
        states: tuple[State, State],
        clip: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> None:
        self._weights, self._gradients = network.trainable, steps.gradients
        self._settings, self._clip = settings, clip
        self.round, self.steps, self.lr = number, steps.total, settings.lr
        self.start = _flat(self._weights)
        self.state, self.server_state = states

    def gradient(self, weights: Tensor) -> Tensor:
        """That of the next batch, at `weights`. Under `dp_sgd` it is clipped and noised."""
        self._set(weights)
        gradients = next(self._gradients, None)
        if gradients is None:
            raise RunError(
                f"The algorithm asked for more than this round's {self.steps} gradients. Take "
                "client.steps of them, or raise train.epochs."
            )
        return _flat(gradients)

    def train(self, adjust: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Take the remaining steps from `start` with the configured optimiser; return the update.

        `adjust` gets each gradient, and returns the one to step with.
        """
        self._set(self.start)
        optimizer = LocalOptimizer(self._weights, self._settings, self.steps)
        for gradients in self._gradients:
            optimizer.step(gradients if adjust is None else self._split(adjust(_flat(gradients))))
        return _flat(self._weights) - self.start

    def clipped(self, update: Tensor, extra: Tensor) -> tuple[Tensor, Tensor]:
        """What clipping will leave of these two, for state that must agree with the server's."""
        return self._clip(update, extra)

    def _set(self, weights: Tensor) -> None:
        with torch.no_grad():
            for weight, values in zip(self._weights, self._split(weights), strict=True):
                weight.copy_(values)

    def _split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.to(self._weights[0]).split([weight.numel() for weight in self._weights])
        return [part.view(w.shape) for part, w in zip(parts, self._weights, strict=True)]


@dataclass(frozen=True)
class ServerRound:
    """The server's round, in float64. All of it follows from what the guarantee covers.

    Attributes:
        round: the round's number, from 1.
        weights: the global weights that the clients started from.
        update, extra: the clients' noised replies, combined.
        participation: the replies that were combined, as a fraction of all clients. Under central
            trust it is the planned fraction.
        state: what the server keeps from round to round, and tells clients. Change it in place.
        optimize: the next weights from an update, by the `server.*` settings. Call it once.
    """

    round: int
    weights: Tensor
    update: Tensor
    extra: Tensor
    participation: float
    state: State
    optimize: Callable[[Tensor], Tensor]


class Algorithm:
    """FedAvg (McMahan et al. 2017). A subclass overrides any of the four methods.

    It cannot weaken the guarantee by accident. Whatever `train` returns is clipped as one vector
    and noised afterwards, and under `dp_sgd` it sees only noised gradients. Each client gets its
    own copy of the object, so keep whatever must last in `client.state` and `server.state`, which
    are checkpointed.
    """

    # Under dp=none, whether replies count by their clients' sizes. Private ones count equally.
    weights_by_size = True

    def extra_size(self, size: int) -> int:
        """How many values `train` returns beside an update of `size` values."""
        return 0

    def train(self, client: ClientRound) -> Tensor | tuple[Tensor, Tensor]:
        """The change to `client.start`; with an `extra_size`, the pair (update, extra)."""
        return client.train()

    def combine(self, replies: Tensor) -> Tensor:
        """One row from the noised replies, a client a row.

        Overriding it needs `dp.trust=local`, and makes the public ε that against the server.
        """
        return replies.mean(dim=0)

    def step(self, server: ServerRound) -> Tensor:
        """The next global weights."""
        return server.optimize(server.update)


def fresh_copy(algorithm: Algorithm) -> Algorithm:
    """One through which nothing passes from call to call, nor through a dict on its class."""
    shared = {
        name: value
        for kind in reversed(type(algorithm).__mro__)
        for name, value in vars(kind).items()
        if isinstance(value, dict | list | set | Tensor | np.ndarray) and not name.startswith("__")
    }
    made = copy.deepcopy(algorithm)
    vars(made).update(copy.deepcopy(shared) | vars(made))
    return made


def trains_plainly(algorithm: Algorithm) -> bool:
    return type(algorithm).train is Algorithm.train


def sums(algorithm: Algorithm) -> bool:
    """Whether the server needs only the sum of the replies."""
    return type(algorithm).combine is Algorithm.combine


def _flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


_PLAIN = (bool, int, float, str, type(None))


def packed(state: State, *, even_if_empty: bool = False) -> bytes:
    if not state and not even_if_empty:
        return b""
    stored = io.BytesIO()
    torch.save(tree_map(_storable, state, is_leaf=_is_leaf), stored)
    return stored.getvalue()


def unpacked(stored: bytes, device: torch.device | str = "cpu") -> State:
    return torch.load(io.BytesIO(stored), device, weights_only=True) if stored else {}


def _is_leaf(value: Any) -> bool:
    return type(value) not in (dict, list, tuple)


def _storable(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A view would bring all of its base along.
        return value.detach().clone()
    if type(value) not in _PLAIN:
        raise RunError(
            f"The algorithm's state holds a {type(value).__name__}, which cannot be checkpointed. "
            "Keep tensors, numbers and text, in dicts and lists."
        )
    return value
