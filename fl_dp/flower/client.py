"""The Flower client: it trains, applies the mechanism, and only then returns parameters."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from fl_dp.algorithms.base import sums
from fl_dp.algorithms.choice import server_side_algorithm
from fl_dp.config.compose import Overrides
from fl_dp.config.schema import Config
from fl_dp.core.account import Account, standalone_budget
from fl_dp.core.client import Client
from fl_dp.core.protocol import Reply, Request, Scalar
from fl_dp.core.recipe import Recipe
from fl_dp.data.datasets import client_examples, labels_in
from fl_dp.data.examples import AnyExamples
from fl_dp.errors import InputError
from fl_dp.flower.unstable import NumPyClient
from fl_dp.idle.rule import config_of_objects
from fl_dp.learning.layout import Arrays
from fl_dp.learning.network import Network
from fl_dp.learning.passing import check_copies, check_passes, surroundings_of
from fl_dp.learning.preflight import check_model, fit_task
from fl_dp.learning.read_trial import check_source
from fl_dp.learning.samples import Samples
from fl_dp.ledger.releases import ReleaseLedger
from fl_dp.privacy.choices import experimental_warning, mechanism_of
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population
from fl_dp.privacy.randomness import Stream
from fl_dp.tasks.base import Loss, Task
from fl_dp.tasks.choice import client_task, reading_for, requested_task
from fl_dp.tasks.feeding import token_feed
from fl_dp.tasks.language_model import LanguageModel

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
