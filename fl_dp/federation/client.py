"""The Flower client: it trains, applies the mechanism, and only then returns parameters."""

import warnings
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.base.config.compose import Overrides
from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, RunError
from fl_dp.data.datasets import client_examples, labels_in
from fl_dp.data.examples import AnyExamples
from fl_dp.federation.flower_api import NumPyClient
from fl_dp.federation.protocol import (
    NO_EXAMPLES,
    SPENT_FOR_GOOD,
    WITHIN_BOUND,
    Reply,
    Request,
    Scalar,
    declined,
)
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.release import Account, standalone_budget
from fl_dp.federation.unused_keys import config_of_objects
from fl_dp.privacy.choices import experimental_warning, mechanism_of
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.ledger.releases import ReleaseLedger
from fl_dp.privacy.mechanism import clipped_change, privatise
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population
from fl_dp.privacy.randomness import NoDraws, Stream, training_generator
from fl_dp.training.algorithms.base import ClientRound, packed, sums, trains_plainly, unpacked
from fl_dp.training.algorithms.buffers import weights_first
from fl_dp.training.algorithms.builtin import server_side_algorithm
from fl_dp.training.checks.state import check_copies, check_passes, check_source, surroundings_of
from fl_dp.training.dp_sgd import private_steps
from fl_dp.training.layout import Arrays
from fl_dp.training.local import Steps, descend, examples_used, ordinary_steps
from fl_dp.training.network import Network
from fl_dp.training.preparation import Samples, check_model, fit_task
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.choice import client_task, reading_for, requested_task
from fl_dp.training.tasks.feeds import token_feed
from fl_dp.training.tasks.language_model import LanguageModel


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


_LABELS_SEEN = 64


class PrivateClient(Client, NumPyClient):
    """Sends its release, a weight of 1, and nothing else that depends on its data.

    Build one with `from_overrides`.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # By round, the digest of the weights that this client was first asked about.
        self._first_asked: dict[int, str] = {}

    @classmethod
    def from_overrides(
        cls,
        overrides: Overrides = (),
        *,
        model: nn.Module,
        data: Any,
        client_id: int = 0,
        loss: Loss | None = None,
        task: Task | None = None,
    ) -> "PrivateClient":
        """A client that trains a copy of `model` on the `Dataset` `data`.

        Give each client of a federation its own `client_id`, counting from 0. It is for
        simulation: its ledger lasts as long as the object, and an error in training is raised.
        """
        config = standalone_config(config_of_objects(overrides))
        algorithm = server_side_algorithm(config, "PrivateClient")
        requested = requested_task(config, task, loss)
        private = mechanism_of(config.dp).private
        if private or config.data.lazy:
            check_source(data, private=private)
        how = reading_for(requested, lazy=config.data.lazy)
        how = replace(how, client=client_id, in_order=not private)
        examples = client_examples(data, "data", how)
        network = _network(model, config, requested, loss, examples)
        sizes = standalone_population(config, len(examples))
        plan = make_plan(config, network.layout.sizes, sizes, summed=sums(algorithm))
        if plan.by_client and client_id not in range(len(sizes)):
            raise InputError(
                f"client_id={client_id!r} is not between 0 and clients.count - 1, so it has no "
                "target of its own."
            )
        plan = plan.for_client(client_id)
        if experimental := experimental_warning(config.dp):
            warnings.warn(experimental, stacklevel=2)
        if plan.trust.needs_secure_sum and plan.noise:
            warnings.warn(
                "Under dp.trust=distributed a reply has only a part of the noise, and the ε holds "
                "only if secure aggregation masks it. PrivateClient does not mask it.",
                stacklevel=2,
            )
        budget = standalone_budget(plan)
        account = Account(ReleaseLedger.in_memory(budget)) if budget else None
        return cls(Recipe(config, plan, network, algorithm), examples, client_id, account=account)

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        """Who this is. `dp_sgd` treats the number of examples as public, and accounts by it."""
        public: dict[str, Scalar] = {"client_id": self._id}
        if self._recipe.plan.mechanism.sizes_are_public:
            public["examples"] = len(self._examples)
        return public

    def get_parameters(self, config: dict[str, Scalar]) -> Arrays:
        """The initial weights, never trained ones."""
        return [array.copy() for array in self._recipe.network.initial]

    def fit(self, parameters: Arrays, config: dict[str, Scalar]) -> Reply:
        """`config` must give the `round`. A client that declines returns no arrays and weight 0."""
        request, allowed = Request.from_config(config), self._recipe.plan.targeted_releases
        is_new = not self._first_asked and not request.plan
        if is_new and allowed is not None and allowed < request.round <= self._recipe.plan.rounds:
            warnings.warn(
                f"dp.target_epsilon allows each client {allowed} releases, which a client that is "
                "rebuilt for each message cannot count. Keep the object, or use PrivateFedAvg.",
                stacklevel=2,
            )
        return self.answer(parameters, request)

    def _stream(self, purpose: str, arrays: Arrays, request: Request) -> Stream:
        """A round's seeded noise on other weights could be subtracted, so those get their own."""
        asked = Request(request.round, clipping_norm=self._bound(request)).digest("", arrays)
        if self._first_asked.setdefault(request.round, asked) != asked:
            purpose = f"{purpose}/{asked}"
        return super()._stream(purpose, arrays, request)


def _network(
    model: nn.Module, config: Config, task: Task | str, loss: Loss | None, examples: AnyExamples
) -> Network:
    if task == "language_model":
        # A text stands in for the examples, so that none of them has a say in how all are read.
        inputs = "" if config.data.text is not None else None
        task = LanguageModel(token_feed(model, None, config.data, inputs))
    elif isinstance(task, str) and len(examples):
        task = client_task(task, labels_in(examples, "data", _LABELS_SEEN), loss)
    network = Network(model, config, task if isinstance(task, Task) else None)
    if len(examples) and mechanism_of(config.dp).clips_examples:
        for warning in check_model(network, Samples(examples[:4]), config, model).warnings:
            warnings.warn(warning, stacklevel=3)
    elif len(examples):
        before = surroundings_of(network)
        # Its data may be anything, and whatever is wrong with it shows in `fit`.
        with suppress(Exception):
            if loss is None:
                fit_task(network, examples[:4])
        check_copies(network, examples[:4], before)
        if mechanism_of(config.dp).private:
            check_passes(network, examples[:4], before)
    return network
