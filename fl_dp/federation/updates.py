"""What a client computes for a request, before `release` clips and noises it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fl_dp.base.errors import RunError
from fl_dp.data.examples import AnyExamples
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.release import ReleaseSpec, Update, change_before_noise, contained
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.mechanism import noisy_gradient_sum
from fl_dp.privacy.randomness import Stream, training_generator
from fl_dp.training.algorithms import ClientRound, fresh_copy, packed, trains_plainly, unpacked
from fl_dp.training.dp_sgd import mean_gradient, private_steps
from fl_dp.training.layout import is_finite
from fl_dp.training.local import (
    LocalOptimizer,
    Steps,
    descend,
    examples_used,
    ordinary_steps,
    train_dense,
)


class LocalRound:
    """One client's training for one request, from the flat weights `start`."""

    def __init__(
        self, recipe: Recipe, spec: ReleaseSpec, start: Tensor, client: int, state: bytes = b""
    ) -> None:
        self._recipe, self._spec, self._start, self._client = recipe, spec, start, client
        self._state, self._settings = state, recipe.settings_in(spec.request.round)
        # The algorithm's state after the latest update.
        self.next_state = state

    def train(self, examples: AnyExamples) -> Update:
        """Take ordinary steps, whose result is clipped afterwards."""
        recipe, network, settings = self._recipe, self._recipe.network, self._settings
        order = training_generator(recipe.config.seed, self._client, self._spec.request.round)
        own, secret = not trains_plainly(recipe.algorithm), recipe.draws_in_secret
        trained = None
        if not (own or recipe.personal):
            trained = train_dense(network, self._start, examples, settings, order)
        if trained is None:
            trained = self._take(
                ordinary_steps(network, examples, settings, order, own_algorithm=own, secret=secret)
            )
        used = examples_used(len(examples), settings)
        return Update(trained, int(used) if recipe.algorithm.weights_by_size else 1)

    def dp_sgd(self, examples: AnyExamples, stream: Stream, diagnostics: Diagnostics) -> Update:
        """Take the steps of DP-SGD, each of which is clipped and noised."""
        network, own = self._recipe.network, not trains_plainly(self._recipe.algorithm)
        plan = self._spec.plan
        steps = private_steps(network, examples, plan, stream, diagnostics, own_algorithm=own)
        return Update(self._take(steps))

    def dp_sgd_on_noise(self, examples: int, stream: Stream) -> Update:
        """Take the same steps with every gradient zero. It never runs the model."""
        recipe, start = self._recipe, self._start
        network, settings = recipe.network, self._settings
        size = len(start) - recipe.extra_size
        if not trains_plainly(recipe.algorithm):
            with contained(
                "The algorithm fails on noise alone, so a failed round takes plain steps."
            ):
                # It needs only the weights of a network.
                bare = SimpleNamespace(trained_names=network.trained_names, by_example=True)
                bare.trainable = network.layout.split(start[:size].clone())
                view = self._view(bare, self._noise_steps(examples, stream), lambda *both: both)
                with network.seeded(int(stream.uniform(1)[0] * 2**32)):
                    returned = fresh_copy(recipe.algorithm).train(view)
                parts = returned if isinstance(returned, tuple) else (returned,)
                weights = start + torch.cat(parts).detach().to(start).view_as(start)
                self._keep_state(view, weights)
                return Update(weights)
        weights, steps = start.clone(), self._noise_steps(examples, stream)
        optimizer = LocalOptimizer(network.layout.split(weights[:size]), settings, steps.total)
        for gradients in steps.gradients:
            optimizer.step(gradients)
        return Update(weights)

    def _noise_steps(self, examples: int, stream: Stream) -> Steps:
        plan, network = self._spec.plan, self._recipe.network
        rate, steps = plan.example_sampling(examples)

        def gradients() -> Iterator[Sequence[Tensor]]:
            for _ in range(steps):
                total = noisy_gradient_sum(plan, (), stream, network.device, Diagnostics())
                yield mean_gradient(network, total, rate * examples)

        return Steps(steps, gradients())

    def _take(self, opened: AbstractContextManager[Steps]) -> Tensor:
        """The flat weights after all steps, followed by any extra values of the algorithm."""
        recipe, network = self._recipe, self._recipe.network
        settings, self.next_state = self._settings, self._state
        network.in_round(self._spec.request.round)
        model, personal = self._spec.model, recipe.personal
        network.load(personal.model(model, self._state) if personal else model, training=True)
        is_plain = trains_plainly(recipe.algorithm)
        lent = nullcontext() if is_plain else network.lent()
        with lent, opened as given, self._watched(given) as steps:
            if is_plain:
                trained = descend(network, steps, settings)
            else:
                view = self._view(network, steps, self._clipped)
                trained = self._with(recipe.fresh_algorithm().train(view))
                self._keep_state(view, trained)
        if personal:
            trained, self.next_state = personal.divided(trained.to(self._start), self._state)
        # A layer may have replaced a buffer with one of another precision or size.
        return trained.to(self._start).view_as(self._start)

    @contextmanager
    def _watched(self, steps: Steps) -> Iterator[Steps]:
        """Under `dp_sgd` only the gradients see examples, so the algorithm may keep them."""
        apart = self._recipe.keeping_clients_apart

        def gradients() -> Iterator[Sequence[Tensor]]:
            for _ in range(steps.total):
                with apart():
                    found = next(steps.gradients)
                yield found

        if self._spec.plan.mechanism.clips_examples:
            yield Steps(steps.total, gradients())
        else:
            with apart():
                yield steps

    def _view(self, network: Any, steps: Steps, clip: Callable[..., Any]) -> ClientRound:
        request, device = self._spec.request, self._start.device
        states = unpacked(self._state, device), unpacked(request.state, device)
        settings = self._settings
        return ClientRound(request.round, self._client, network, steps, settings, states, clip)

    def _keep_state(self, view: ClientRound, trained: Tensor) -> None:
        # State from a round that diverged would spoil all later ones.
        if is_finite(trained):
            self.next_state = packed(view.state, even_if_empty=bool(self._state))

    def _with(self, returned: Any) -> Tensor:
        """The start, with an algorithm's update and extra values, and the buffers as they are."""
        network, extra = self._recipe.network, self._recipe.extra_size
        places, trained = network.layout.parameter_places, network.vector()
        before = self._start[: len(trained)][places]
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

    def _clipped(self, *parts: Any) -> tuple[Tensor, Tensor]:
        recipe, start = self._recipe, self._start
        if self._spec.plan.mechanism.clips_examples:
            return parts[0], parts[1]
        trained = self._with(parts if recipe.extra_size else parts[0])
        change = change_before_noise(self._spec, start, trained)
        model, extra = change.to(start).tensor_split([len(start) - recipe.extra_size])
        return model[recipe.network.layout.parameter_places], extra
