"""`Algorithm`, its two views of a round, and the built-in algorithms.

Weights, gradients and updates are flat vectors of the trainable parameters. Buffers, such as
BatchNorm's statistics, are not in them: they are released and combined alongside.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from fl_dp.base.config.schema import Config, TrainConfig
from fl_dp.base.errors import InputError, RunError
from fl_dp.base.factories import custom_object
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.copying.pickling import count_as_users
from fl_dp.training.algorithm_names import builtin_algorithm, checked_trim
from fl_dp.training.layout import Layout
from fl_dp.training.local import LocalOptimizer, Steps
from fl_dp.training.network import Network

# What an algorithm keeps between rounds: tensors, numbers and text, perhaps in lists and dicts.
State = dict[str, Any]
Encoded = Tensor | tuple[Tensor, ...]
_PLAIN = (bool, int, float, str, type(None))
_CODING = "encode_release", "decode_release"


class Algorithm:
    """A federated algorithm: FedAvg (McMahan et al. 2017), unless a subclass overrides a method.

    Pass an instance as `fl_dp.run(algorithm=...)`. It cannot weaken the guarantee by accident:
    whatever `train` returns is clipped as one vector and noised afterwards, and under `dp_sgd` it
    sees only noised gradients.

    Each call gets a fresh copy of the object, so keep whatever must last in `client.state` and
    `server.state`, which are checkpointed. All vectors are flat, and hold the trainable parameters
    without buffers.

    Attributes:
        weights_by_size: whether, under `dp=none`, replies count by their clients' sizes. Private
            replies always count equally.
    """

    weights_by_size = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An installed algorithm is checked like any other, also in a worker, which imports it.
        count_as_users(cls)

    def extra_size(self, size: int) -> int:
        """Return how many values `train` sends beside its update. They share its clipping bound.

        Args:
            size: the number of values in an update.
        """
        return 0

    def train(self, client: ClientRound) -> Tensor | tuple[Tensor, Tensor]:
        """Train one client for one round.

        Args:
            client: its starting weights, gradients and state.

        Returns:
            The change to `client.start` or, with an `extra_size`, the pair (update, extra).
        """
        return client.train()

    def encode_release(self, update: Tensor) -> Encoded:
        """Compress one client's reply. It has its noise already, and no client's state is at hand.

        Overriding it needs `dp.trust=local`, and makes the public ε that against the server.

        Args:
            update: the noised update in float64, with any buffers and extra values.

        Returns:
            A tensor or a tuple of tensors. Their bytes count as `bytes_up`.
        """
        return update

    def decode_release(self, encoded: Encoded, size: int) -> Tensor:
        """Turn what `encode_release` returned into an update again.

        Args:
            encoded: what the client sent.
            size: the number of values that it encoded.

        Returns:
            A flat vector of that size.
        """
        return _flat(encoded if isinstance(encoded, tuple) else [encoded])

    def combine(self, replies: Tensor) -> Tensor:
        """Combine the clients' replies into one.

        Overriding it needs `dp.trust=local`, and makes the public ε that against the server.

        Args:
            replies: the noised replies, a client a row, with any buffers and extra values.

        Returns:
            One such row. By default it is their mean.
        """
        return replies.mean(dim=0)

    def step(self, server: ServerRound) -> Tensor:
        """Take the server's step.

        Args:
            server: the round's weights, its combined reply and the server's state.

        Returns:
            The next global weights.
        """
        return server.optimize(server.update)

    def personal(self, weights: Tensor, state: State) -> Tensor:
        """Give one client's own model. Overriding it adds `personal_scores` to a simulation.

        Args:
            weights: the final global weights.
            state: that client's `client.state`, which is empty if it never trained.

        Returns:
            The weights that are scored on its held-out rows. They are never released.
        """
        return weights


class ClientRound:
    """One client's round, as `Algorithm.train` gets it.

    It never sees the noise of the client's reply.

    Attributes:
        id: the client's number, from 0.
        round: the round's number, from 1.
        start: the global weights.
        steps: how many gradients the round has: `train.steps`, or those of `train.epochs`.
        lr: `train.lr`, as far as `train.round_schedule` has lowered it.
        state: a dict that this client keeps from round to round. Change it in place. It may hold
            tensors, numbers and text, in lists and dicts.
        server_state: a copy of the server's state.
    """

    def __init__(
        self,
        number: int,
        client: int,
        network: Network,
        steps: Steps,
        settings: TrainConfig,
        states: tuple[State, State],
        clip: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> None:
        self._network, self._weights, self._taken = network, network.trainable, 0
        self._gradients = chain(steps.gradients, steps.further)
        self._settings, self._clip = settings, clip
        self.id, self.round, self.steps, self.lr = client, number, steps.total, settings.lr
        self.start = _flat(self._weights)
        self.state, self.server_state = states

    @property
    def model(self) -> nn.Module:
        """This client's copy of the model, which `gradient` and `train` run.

        Raises:
            RunError: under `dp_sgd`, where a hook would show an example without noise.
        """
        if self._network.by_example:
            raise RunError(
                "client.model would show examples without noise under dp=dp_sgd. Use "
                "client.gradient and client.named, or dp=update_gaussian."
            )
        return self._network.module

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """Split a vector into its tensors.

        Args:
            vector: one in the shape of `start`.

        Returns:
            Views of it, by their names in the model. Writing to one changes `vector`.
        """
        if not isinstance(vector, Tensor) or vector.shape != self.start.shape:
            raise RunError(f"client.named takes a vector of {len(self.start)} values, as start is.")
        return dict(zip(self._network.trained_names, self._views(vector), strict=True))

    def gradient(self, weights: Tensor) -> Tensor:
        """Take the gradient of the next batch, which uses up one of the round's `steps`.

        Beyond those come further epochs, except under `dp_sgd`. Without examples it is zero.

        Args:
            weights: where to take it, in the shape of `start`.

        Returns:
            The gradient of the batch's mean loss. Under `dp_sgd` it is clipped and noised.

        Raises:
            RunError: under `dp_sgd`, if no step is left.
        """
        self._set(weights)
        gradients, self._taken = next(self._gradients, None), self._taken + 1
        if gradients is None:
            raise RunError(
                f"The algorithm asked for more than this round's {self.steps} gradients, each of "
                "which costs ε under dp=dp_sgd. Take client.steps of them, or raise train.epochs "
                "or train.steps."
            )
        return _flat(gradients)

    def train(self, adjust: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Take the remaining steps from `start`, with the optimiser of the `train.*` settings.

        Args:
            adjust: gets each gradient, and returns the one to step with.

        Returns:
            The update: the trained weights less `start`.
        """
        self._set(self.start)
        optimizer = LocalOptimizer(self._weights, self._settings, self.steps)
        while self._taken < self.steps:
            gradients, self._taken = next(self._gradients), self._taken + 1
            optimizer.step(gradients if adjust is None else self._split(adjust(_flat(gradients))))
        return _flat(self._weights) - self.start

    def clipped(self, update: Tensor, extra: Tensor) -> tuple[Tensor, Tensor]:
        """Show what clipping will leave of a reply, for state that must agree with the server's.

        Args:
            update: the update that `Algorithm.train` is about to return.
            extra: the extra values that go with it.

        Returns:
            The two after clipping, without noise. Under `dp_sgd` they are unchanged.
        """
        return self._clip(update, extra)

    def _set(self, weights: Tensor) -> None:
        with torch.no_grad():
            for weight, values in zip(self._weights, self._split(weights), strict=True):
                weight.copy_(values)

    def _split(self, vector: Tensor) -> list[Tensor]:
        return self._views(vector.to(self._weights[0]))

    def _views(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([weight.numel() for weight in self._weights])
        return [part.view(w.shape) for part, w in zip(parts, self._weights, strict=True)]


@dataclass(frozen=True)
class ServerRound:
    """The server's round, as `Algorithm.step` gets it. The guarantee covers all of it.

    Attributes:
        round: the round's number, from 1.
        weights: the global weights that the clients started from, in float64.
        update: the clients' noised updates, combined, in float64.
        extra: their extra values, combined in the same way.
        participation: the replies that were combined, as a fraction of all clients. Under central
            trust it is the planned fraction.
        state: a dict that the server keeps from round to round, and sends to clients. Change it in
            place. It may hold tensors, numbers and text, in lists and dicts.
        optimize: takes an update, and returns the next weights by the `server.*` settings. Call it
            once.
    """

    round: int
    weights: Tensor
    update: Tensor
    extra: Tensor
    participation: float
    state: State
    optimize: Callable[[Tensor], Tensor]


def _flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class TrimmedMean(Algorithm):
    """The mean, without the fraction `trim` of the replies at each end."""

    def __init__(self, trim: float = 0.1) -> None:
        self.trim = checked_trim(trim)

    def combine(self, replies: Tensor) -> Tensor:
        return _middle_mean(replies, int(self.trim * len(replies)))


class Median(Algorithm):
    """The median of each value over the replies."""

    def combine(self, replies: Tensor) -> Tensor:
        # torch's own median takes the lower of two middle values, which would bias every step.
        return _middle_mean(replies, (len(replies) - 1) // 2)


def _middle_mean(replies: Tensor, cut: int) -> Tensor:
    return replies.sort(dim=0).values[cut : len(replies) - cut].mean(dim=0)


class Scaffold(Algorithm):
    """SCAFFOLD: corrects each step by the server's control variate less the client's own.

    The change in a client's variate is private, so it is clipped and noised with the update.
    """

    weights_by_size = False

    def extra_size(self, size: int) -> int:
        return size

    def train(self, client: ClientRound) -> tuple[Tensor, Tensor]:
        zero = torch.zeros_like(client.start)
        own = client.state.get("variate", zero)
        correction = client.server_state.get("variate", zero).to(zero) - own
        total = torch.zeros_like(zero)

        def corrected(gradient: Tensor) -> Tensor:
            total.add_(gradient)
            return gradient + correction

        update = client.train(corrected)
        # Under plain SGD the mean gradient is the paper's cᵢ − c + (x − yᵢ)/(Kη).
        change = total / client.steps - own if client.steps else zero
        # The server's variate is the mean of the clients' only if both get the clipped change.
        client.state["variate"] = own + client.clipped(update, change)[1]
        return update, change

    def step(self, server: ServerRound) -> Tensor:
        server.state["variate"] = (
            server.state.get("variate", 0) + server.participation * server.extra
        )
        return server.optimize(server.update)


_BUILT_IN: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "scaffold": Scaffold,
    "trimmed_mean": TrimmedMean,
    "median": Median,
}


def requested_algorithm(config: Config, given: Any = None) -> Algorithm:
    """Return the user's own algorithm if it is `given`, or else the one that `config` names."""
    if isinstance(given, Algorithm):
        return given
    if given is not None:
        raise InputError(
            f"algorithm={given!r} is not valid. Give an instance of a subclass of "
            "fl_dp.Algorithm, or put algorithm=NAME among the overrides."
        )
    name, arguments = builtin_algorithm(config)
    if name is None:
        return custom_object("algorithm", config.algorithm, Algorithm)
    return _BUILT_IN[name](**arguments)


def server_side_algorithm(config: Config, door: str) -> Algorithm:
    """Return the algorithm for a `door` whose clients keep no state and send only weights."""
    algorithm = requested_algorithm(config)
    check_sends_whole(algorithm, door)
    if not trains_plainly(algorithm):
        raise InputError(
            f"{door} cannot run an algorithm with its own training, such as "
            f"{type(algorithm).__name__}. Use algorithm=fedavg, or simulate it with fl_dp.run."
        )
    return algorithm


def check_sends_whole(algorithm: Algorithm, door: str) -> None:
    """Refuse an encoding where real clients send their replies, which they do whole."""
    if encodes(algorithm):
        raise InputError(
            f"{door} cannot send replies as {type(algorithm).__name__} encodes them. Leave "
            "encode_release out, or simulate it with fl_dp.run."
        )


def trains_plainly(algorithm: Algorithm) -> bool:
    return type(algorithm).train is Algorithm.train


def personalises(algorithm: Algorithm) -> bool:
    return type(algorithm).personal is not Algorithm.personal


def sums(algorithm: Algorithm) -> bool:
    """Return whether the server needs only the sum of the replies, in which their noise adds up."""
    return not (combines(algorithm) or encodes(algorithm))


def combines(algorithm: Algorithm) -> bool:
    return type(algorithm).combine is not Algorithm.combine


def encodes(algorithm: Algorithm) -> bool:
    kind = type(algorithm)
    return any(getattr(kind, name) is not getattr(Algorithm, name) for name in _CODING)


def clipped_sizes(algorithm: Algorithm, layout: Layout, config: Config) -> tuple[int, ...]:
    """Return the sizes of what is clipped together. Under DP-SGD, extra values need no clip."""
    whole = reply_layout(algorithm, layout)
    return (layout if mechanism_of(config.dp).clips_examples else whole).sizes


def reply_layout(algorithm: Algorithm, layout: Layout) -> Layout:
    """Return the model's `layout`, with the algorithm's extra values."""
    size = sum(n for slot, n in zip(layout.slots, layout.sizes, strict=True) if not slot.is_buffer)
    extra = algorithm.extra_size(size)
    if type(extra) is not int or extra < 0 or (extra and trains_plainly(algorithm)):
        raise InputError(
            f"algorithm: extra_size returned {extra!r}. It must be the number of values that the "
            "algorithm's own train returns beside the update."
        )
    return layout.with_extra(extra)


def fresh_copy(algorithm: Algorithm) -> Algorithm:
    """Copy `algorithm`, and the containers on its class, so that no call leaves it anything."""
    shared = {
        name: value
        for kind in reversed(type(algorithm).__mro__)
        for name, value in vars(kind).items()
        if isinstance(value, dict | list | set | Tensor | np.ndarray) and not name.startswith("__")
    }
    try:
        made = copy.deepcopy(algorithm)
    except TypeError as error:
        raise InputError(
            f"The algorithm cannot be copied, and each call gets a copy of its own: {error}. Keep "
            "a file, a writer or a progress bar in a global, and only write to it."
        ) from error
    vars(made).update(copy.deepcopy(shared) | vars(made))
    return made


def packed(state: State, *, even_if_empty: bool = False) -> bytes:
    """Serialise an algorithm's state, or raise if it holds what `unpacked` would refuse."""
    if not state and not even_if_empty:
        return b""
    stored = io.BytesIO()
    torch.save(
        tree_map(_storable, state, is_leaf=lambda v: type(v) not in (dict, list, tuple)), stored
    )
    return stored.getvalue()


def unpacked(stored: bytes, device: torch.device | str = "cpu") -> State:
    return torch.load(io.BytesIO(stored), device, weights_only=True) if stored else {}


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
