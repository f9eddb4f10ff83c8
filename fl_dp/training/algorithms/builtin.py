"""The built-in algorithms, and the choice of one from the config or the user's own object."""

from typing import Any

import torch
from torch import Tensor

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.base.factories import builtin_name, custom_object
from fl_dp.privacy.choices import mechanism_of
from fl_dp.training.algorithms.base import Algorithm, ClientRound, ServerRound, trains_plainly
from fl_dp.training.layout import Layout


class TrimmedMean(Algorithm):
    """The mean, without the fraction `trim` of the replies at each end."""

    def __init__(self, trim: float = 0.1) -> None:
        if isinstance(trim, bool) or not isinstance(trim, int | float) or not 0 <= trim < 0.5:
            raise InputError(
                f"algorithm.trim={trim!r} is not valid. It must be at least 0 and below 0.5."
            )
        self.trim = trim

    def combine(self, replies: Tensor) -> Tensor:
        return _middle_mean(replies, int(self.trim * len(replies)))


class Median(Algorithm):
    def combine(self, replies: Tensor) -> Tensor:
        # torch's own median takes the lower of two middle values, which would bias every step.
        return _middle_mean(replies, (len(replies) - 1) // 2)


def _middle_mean(replies: Tensor, cut: int) -> Tensor:
    return replies.sort(dim=0).values[cut : len(replies) - cut].mean(dim=0)


class Scaffold(Algorithm):
    """Each step is corrected by the server's control variate less the client's own.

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
    if isinstance(given, Algorithm):
        return given
    if given is not None:
        raise InputError(
            f"algorithm={given!r} is not valid. Give an instance of a subclass of "
            "fl_dp.Algorithm, or put algorithm=NAME among the overrides."
        )
    settings = dict(config.algorithm or {"name": "fedavg"})
    trims = settings.get("name") == "trimmed_mean" and "trim" in settings
    arguments = {"trim": settings.pop("trim")} if trims else {}
    name = builtin_name("algorithm", settings, _BUILT_IN)
    return _BUILT_IN[name](**arguments) if name else custom_object("algorithm", settings, Algorithm)


def server_side_algorithm(config: Config, door: str) -> Algorithm:
    """For a `door` whose clients keep no state and send their weights alone."""
    algorithm = requested_algorithm(config)
    if not trains_plainly(algorithm):
        raise InputError(
            f"{door} cannot run an algorithm with its own training, such as "
            f"{type(algorithm).__name__}. Use algorithm=fedavg, or simulate it with fl_dp.run."
        )
    return algorithm


def clipped_sizes(algorithm: Algorithm, layout: Layout, config: Config) -> tuple[int, ...]:
    """Of what is clipped together. What follows from noised gradients needs no clip."""
    whole = reply_layout(algorithm, layout)
    return (layout if mechanism_of(config.dp).clips_examples else whole).sizes


def reply_layout(algorithm: Algorithm, layout: Layout) -> Layout:
    """The model's `layout`, with any extra values."""
    size = sum(n for slot, n in zip(layout.slots, layout.sizes, strict=True) if not slot.is_buffer)
    extra = algorithm.extra_size(size)
    if type(extra) is not int or extra < 0 or (extra and trains_plainly(algorithm)):
        raise InputError(
            f"algorithm: extra_size returned {extra!r}. It must be the number of values that the "
            "algorithm's own train returns beside the update."
        )
    return layout.with_extra(extra)
