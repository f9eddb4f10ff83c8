"""A client's round: it pays, trains, applies the mechanism, and only then replies."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_dp.algorithms.base import ClientRound, trains_plainly
from fl_dp.algorithms.buffers import weights_first
from fl_dp.algorithms.state import packed, unpacked
from fl_dp.core.account import Account
from fl_dp.core.protocol import (
    NO_EXAMPLES,
    SPENT_FOR_GOOD,
    WITHIN_BOUND,
    Reply,
    Request,
    Scalar,
    declined,
)
from fl_dp.core.recipe import Recipe
from fl_dp.data.examples import AnyExamples
from fl_dp.errors import RunError
from fl_dp.learning.dp_sgd import private_steps
from fl_dp.learning.layout import Arrays
from fl_dp.learning.training import Steps, descend, examples_used, ordinary_steps
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import clipped_change, privatise
from fl_dp.privacy.randomness import NoDraws, Stream, training_generator


@dataclass(frozen=True)
class Shortcuts:
    """What clients in one process can share in a round. None of it changes a bit of a reply."""

    # The flat weights that they are sent, and the same in float64.
    start: Tensor
    wide_start: Tensor
    # This one client's own, where its draw has begun already.
    noise: Stream | None = None

    @classmethod
    def of(cls, recipe: Recipe, arrays: Arrays) -> "Shortcuts":
        start = _flat_start(recipe, arrays)
        return cls(start, start.double())


class Client:
    """Sends its release, a weight of 1, and nothing else that depends on its data."""

    def __init__(
        self,
        recipe: Recipe,
        examples: AnyExamples,
        client_id: int,
        *,
        account: Account | None = None,
        diagnostics: Diagnostics | None = None,
        state: bytes = b"",
        shortcuts: Shortcuts | None = None,
    ) -> None:
        self._recipe = recipe.for_client(client_id)
        self._examples = examples
        self._id = client_id
        self._account = account
        self._diagnostics = diagnostics
        self._shortcuts = shortcuts
        # What the algorithm keeps between rounds. It never leaves the client.
        self.state = state

    def answer(self, arrays: Arrays, request: Request) -> Reply:
        plan, examples = self._recipe.plan, len(self._examples)
        if request.plan not in ("", plan.digest):
            raise ValueError(
                "The server planned another mechanism, noise or model than this client's, so its "
                "ε would be wrong. Build both from the same overrides. Under dp_sgd with unequal "
                "clients, give dp.noise_multiplier or dp.calibrate=per_client: each would turn a "
                "shared target into another noise."
            )
        if not self._recipe.network.layout.fits(arrays):
            raise ValueError("The parameters do not have the shapes of the model's state_dict.")
        if plan.mechanism.sizes_are_public and not examples:
            return declined(NO_EXAMPLES)
        # Flower may rebuild a client for each message, and its ledger with it.
        if not plan.covers_round(request.round):
            return declined(SPENT_FOR_GOOD)
        if self._account is None:
            return self._release(arrays, request)
        return self._account.pay_for(
            lambda: self._release(arrays, request), plan, request, arrays, examples
        )

    def _stream(self, purpose: str, arrays: Arrays, request: Request) -> Stream:
        return self._recipe.plan.stream(purpose, self._id, request.round)

    def _release(self, arrays: Arrays, request: Request) -> Reply:
        recipe, plan, network = self._recipe, self._recipe.plan, self._recipe.network
        diagnostics = self._diagnostics or Diagnostics()
        unchanged = recipe.unchanged_reply(arrays)
        start = self._shortcuts.start if self._shortcuts else _flat_start(recipe, arrays)
        metrics: dict[str, Scalar] = {}
        if plan.mechanism.clips_examples:
            stream = self._stream("dp_sgd", arrays, request)
            own = not trains_plainly(recipe.algorithm)
            steps = private_steps(
                network, self._examples, plan, stream, diagnostics, own_algorithm=own
            )
            weights = self._trained(steps, arrays, start, request)
        else:
            stream = self._noise_stream(arrays, request)
            trained = self._trained(self._ordinary_steps(request), arrays, start, request)
            release = privatise(
                plan,
                self._shortcuts.wide_start if self._shortcuts else start,
                weights_first(plan, recipe.reply_layout, start, trained, self._bound(request)),
                stream,
                self._bound(request),
            )
            weights = release.weights
            diagnostics.observe(release.clipped)
            diagnostics.add_signal(release.signal)
            if plan.dp.adaptive.enabled:
                metrics[WITHIN_BOUND] = bool(release.clipped.within_bound)
        by_size = not plan.private and recipe.algorithm.weights_by_size
        weight = int(examples_used(len(self._examples), recipe.config.train)) if by_size else 1
        return Reply(recipe.reply_layout.with_values(unchanged, weights), weight, metrics)

    def _noise_stream(self, arrays: Arrays, request: Request) -> Stream:
        if not self._recipe.plan.client_noise:
            return NoDraws()
        return (self._shortcuts and self._shortcuts.noise) or self._stream("noise", arrays, request)

    def _bound(self, request: Request) -> float | None:
        return request.clipping_norm if self._recipe.plan.dp.adaptive.enabled else None

    def _ordinary_steps(self, request: Request) -> AbstractContextManager[Steps]:
        recipe = self._recipe
        return ordinary_steps(
            recipe.network,
            self._examples,
            recipe.config.train,
            training_generator(recipe.config.seed, self._id, request.round),
            own_algorithm=not trains_plainly(recipe.algorithm),
            secret=recipe.draws_in_secret,
        )

    def _trained(
        self, opened: AbstractContextManager[Steps], arrays: Arrays, start: Tensor, request: Request
    ) -> Tensor:
        """The flat weights after training, followed by any extra values."""
        recipe, network = self._recipe, self._recipe.network
        network.in_round(request.round)
        network.load(arrays, training=True)
        with opened as steps:
            if trains_plainly(recipe.algorithm):
                return descend(network, steps, recipe.config.train)
            states = unpacked(self.state, network.device), unpacked(request.state, network.device)
            view = ClientRound(
                request.round,
                network,
                steps,
                recipe.config.train,
                states,
                lambda *parts: self._clipped(parts, start, request),
            )
            trained = self._with(recipe.fresh_algorithm().train(view), start)
        # State from a round that diverged would spoil all later ones.
        if trained.isfinite().all():
            self.state = packed(view.state, even_if_empty=bool(self.state))
        return trained

    def _with(self, returned: Any, start: Tensor) -> Tensor:
        """`start`, with an algorithm's update and extra values, and the buffers as they now are."""
        network, extra = self._recipe.network, self._recipe.extra_size
        places, trained = network.layout.parameter_places, network.vector()
        before = start[: len(trained)][places]
        parts = returned if isinstance(returned, tuple) else (returned,)
        wanted = [(len(before),), (extra,)] if extra else [(len(before),)]
        found = [tuple(p.shape) if torch.is_tensor(p) else type(p).__name__ for p in parts]
        if found != wanted:
            raise RunError(
                f"The algorithm's train returned {found}, and must return tensors of the shapes "
                f"{wanted}: the update, and as many extra values as its extra_size says."
            )
        update, *extras = (part.detach().to(trained) for part in parts)
        trained[places] = before + update
        return torch.cat([trained, *extras])

    def _clipped(self, parts: Any, start: Tensor, request: Request) -> tuple[Tensor, Tensor]:
        recipe, plan = self._recipe, self._recipe.plan
        if plan.mechanism.clips_examples:
            return parts[0], parts[1]
        trained = self._with(parts if recipe.extra_size else parts[0], start)
        trained = weights_first(plan, recipe.reply_layout, start, trained, self._bound(request))
        change = clipped_change(plan, start, trained, self._bound(request))
        model, extra = change.to(start).tensor_split([len(start) - recipe.extra_size])
        return model[recipe.network.layout.parameter_places], extra


def _flat_start(recipe: Recipe, arrays: Arrays) -> Tensor:
    values = recipe.reply_layout.flatten(recipe.unchanged_reply(arrays))
    return values.to(recipe.network.device, recipe.network.dtype)
