"""`PrivateClient`, which every engine and every real node runs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.config.compose import Overrides
from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.data.datasets import client_examples, labels_in
from fl_dp.data.examples import AnyExamples
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.federation.flower_api import NumPyClient
from fl_dp.federation.protocol import (
    NO_EXAMPLES,
    Reply,
    Request,
    Scalar,
    declined,
)
from fl_dp.federation.queries import query_reply, query_spec, statistics_in
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.release import (
    Account,
    Declined,
    ReleaseSpec,
    Update,
    release,
    standalone_budget,
)
from fl_dp.federation.round import Round
from fl_dp.federation.unused_keys import config_of_objects
from fl_dp.federation.updates import LocalRound
from fl_dp.privacy.choices import experimental_warning, mechanism_of
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.ledger.releases import ReleaseLedger
from fl_dp.privacy.mechanism import noisy_gradient_sum
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population
from fl_dp.privacy.randomness import NoDraws, Stream
from fl_dp.training.algorithms import server_side_algorithm, sums
from fl_dp.training.checks.state import check_source
from fl_dp.training.dp_sgd import shared_step
from fl_dp.training.layout import Arrays
from fl_dp.training.modelling import client_task, reading_for, requested_task
from fl_dp.training.network import Network
from fl_dp.training.outputs import scored
from fl_dp.training.preparation import network_for_client
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.feeds import token_feed
from fl_dp.training.text_choice import token_task, with_models_tags

_LABELS_SEEN = 64


@dataclass(frozen=True)
class RoundCache:
    """What clients in one process can share in a round. None of it changes a bit of a reply."""

    # The flat weights that they are sent, and the same in float64.
    start: Tensor
    wide_start: Tensor
    # The stream of this client's noise, where its draw has begun already.
    noise: Stream | None = None

    @classmethod
    def of(cls, recipe: Recipe, current: Round) -> "RoundCache":
        start, servers = flat_start(recipe, current.spec), current.start
        # One copy takes less of the processor's cache than two.
        is_same = servers.device == start.device and start.double().equal(servers)
        return cls(start, servers if is_same else start.double())


def flat_start(recipe: Recipe, spec: ReleaseSpec) -> Tensor:
    """The weights that training starts from, on the network's device and in its type."""
    return spec.flat_start().to(recipe.network.device, recipe.network.dtype)


class PrivateClient(NumPyClient):
    """A Flower client that trains locally, and clips and noises its update before it replies.

    It sends its release, a weight of 1, and nothing else that depends on its data. Build one with
    `from_overrides`.
    """

    def __init__(
        self,
        recipe: Recipe,
        examples: AnyExamples | Callable[[], AnyExamples],
        client_id: int,
        *,
        account: Account | None = None,
        state: bytes = b"",
        deployed: bool = False,
        diagnostics: Diagnostics | None = None,
        cache: RoundCache | None = None,
        rows: NDArray[np.int64] | None = None,
    ) -> None:
        """For engines and nodes, which have prepared the run's `recipe`.

        A `deployed` client sends a noised zero update in place of any failure. Its `examples` may
        be a function that reads them, so that reading cannot fail in sight either. With
        `rows`, only those of `examples` are its own, and a shared step copies just its batch.
        """
        if not isinstance(recipe, Recipe):
            raise TypeError(
                "Build one with PrivateClient.from_overrides(overrides, model=, data=)."
            )
        self._recipe, self._id, self._account = recipe.for_client(client_id), client_id, account
        self._examples, self._rows = examples, rows
        self._deployed, self._diagnostics, self._cache = deployed, diagnostics, cache
        # What the algorithm keeps between rounds. It never leaves the client.
        self.state = state
        # By round, the digest of the weights that it was first asked about. None under an engine,
        # which asks once in a round.
        self._first_asked: dict[int, str] | None = None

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
        """Build a client that trains a copy of `model` on `data`.

        It is for simulation and tests: its ledger lasts as long as the object, and an error in
        training is raised.

        Args:
            overrides: Those of the `fl-dp` command, as a list or one string.
            model: It is copied, and not changed.
            data: This client's `Dataset`, or a list of examples.
            client_id: Its number in the federation, from 0. Give each client its own.
            loss: From a batch's outputs and labels to their mean loss.
            task: An instance of your own subclass of `Task`.

        Raises:
            ValueError: A setting, the model or the data is not valid.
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
        if plan.skellam:
            raise InputError(
                "noise=skellam is for integers in a secure sum, and PrivateClient returns weights. "
                "Use noise=auto, or fl_dp.run."
            )
        plan = replace(plan.for_client(client_id), sends_shares=False)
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
        client = cls(Recipe(config, plan, network, algorithm), examples, client_id, account=account)
        client._first_asked = {}
        return client

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        """Who this is. `dp_sgd` treats the number of examples as public, and accounts by it."""
        public: dict[str, Scalar] = {"client_id": self._id}
        if self._recipe.plan.mechanism.sizes_are_public:
            public["examples"] = self._count()
        return public

    def get_parameters(self, config: dict[str, Scalar]) -> Arrays:
        """The initial weights, never trained ones."""
        return [array.copy() for array in self._recipe.network.initial]

    def fit(self, parameters: Arrays, config: dict[str, Scalar]) -> Reply:
        """Pay for one release, train from `parameters`, and clip and noise the update.

        Args:
            parameters: The global model: an array for each entry of its `state_dict`.
            config: It must give the `round`, counted from 1.

        Returns:
            The noised weights, their weight in the average, and metrics. A client whose budget is
            spent returns no arrays, a weight of 0, and its reason as the metric `declined`.
        """
        spec = self._checked(Request.from_config(config), parameters)
        examples = self._count() if spec.plan.mechanism.sizes_are_public else 0
        if spec.plan.needs_examples and not examples:
            return declined(NO_EXAMPLES)
        respond = self._step if spec.plan.shares_steps else self._update
        respond = respond if spec.request.query is None else self._query
        try:
            return respond(spec, examples)
        except Declined as refusal:
            return declined(refusal.reason)

    def _update(self, spec: ReleaseSpec, examples: int) -> Reply:
        cache, by_example = self._cache, spec.plan.mechanism.clips_examples
        start = cache.start if cache else flat_start(self._recipe, spec)
        local = LocalRound(self._recipe, spec, start, self._id, self.state)

        def train() -> Update:
            if not by_example:
                return local.train(self._read())
            diagnostics = self._diagnostics or Diagnostics()
            stream = (cache and cache.noise) or self._stream("dp_sgd", spec)
            return local.dp_sgd(self._read(), stream, diagnostics)

        def standby() -> Update:
            if not by_example:
                return Update(start)
            return local.dp_sgd_on_noise(examples, self._stream("noise", spec))

        def with_state(reply: Reply) -> Reply:
            self.state = local.next_state
            return reply

        return release(
            spec,
            train,
            partial(self._noise, spec),
            pack=with_state,
            account=self._account,
            examples=examples,
            standby=standby if self._deployed else None,
            start=cache.wide_start if cache else start,
            diagnostics=self._diagnostics,
        )

    def _step(self, spec: ReleaseSpec, examples: int) -> Reply:
        network, plan = self._recipe.network, spec.plan
        diagnostics = self._diagnostics or Diagnostics()

        def gradient_sum() -> Update:
            held = self._read() if self._rows is None else self._all()
            network.in_round(spec.request.round)
            network.load(spec.model, training=True)
            stream = self._stream("dp_sgd", spec)
            with self._recipe.keeping_clients_apart():
                return Update(shared_step(network, held, self._rows, plan, stream, diagnostics))

        def standby() -> Update:
            stream = self._stream("noise", spec)
            return Update(noisy_gradient_sum(plan, (), stream, network.device, Diagnostics()))

        return release(
            spec,
            gradient_sum,
            NoDraws,
            pack=lambda reply: reply,
            account=self._account,
            examples=examples,
            standby=standby if self._deployed else None,
        )

    def _query(self, spec: ReleaseSpec, examples: int) -> Reply:
        def read() -> Any:
            # Blank rows keep their places, so that every shape is public. Their NaN adds nothing.
            if all(each.reads == "inputs" for each in statistics_in(spec.request)):
                return self._read()
            return scored(self._recipe.network, spec.model, self._read())

        stream = partial(self._stream, "noise", spec)
        terms: Any = {"account": self._account, "examples": examples, "deployed": self._deployed}
        return query_reply(spec, read, stream, **terms)

    def _all(self) -> AnyExamples:
        return self._examples() if callable(self._examples) else self._examples

    def _read(self) -> AnyExamples:
        return self._all() if self._rows is None else self._all()[self._rows]

    def _count(self) -> int:
        return len(self._all() if self._rows is None else self._rows)

    def _checked(self, request: Request, parameters: Arrays) -> ReleaseSpec:
        plan, allowed = self._recipe.plan, self._recipe.plan.targeted_releases
        is_new = self._first_asked == {} and not request.plan
        if is_new and allowed is not None and allowed < request.round <= plan.rounds:
            warnings.warn(
                f"dp.target_epsilon allows each client {allowed} releases, which a client that is "
                "rebuilt for each message cannot count. Keep the object, or use PrivateFedAvg.",
                stacklevel=3,
            )
        asked = plan
        if request.query is not None:
            asked = query_spec(plan, request, parameters).plan
        elif request.step is not None:
            asked = plan.for_step(request.step)
        elif plan.shares_steps:
            raise ValueError(
                "The noise of dp=dp_sgd is shared here, so ask for one step at a time."
            )
        if request.plan not in ("", asked.digest):
            raise ValueError(
                "The server planned another mechanism, noise or model than this client's, so its "
                "ε would be wrong. Build both from the same overrides. Under dp_sgd with unequal "
                "clients, give dp.noise_multiplier or dp.calibrate=per_client: each would turn a "
                "shared target into another noise."
            )
        config, trains = self._recipe.config, request.query is None
        is_late = trains and request.round > config.rounds and plan.covers_round(request.round)
        if is_late and config.train.round_schedule != "constant":
            raise ValueError(
                f"train.round_schedule has taken the rate to 0 after rounds={config.rounds}, and "
                f"this is round {request.round}. Give the client the server's number of rounds."
            )
        if not self._recipe.network.layout.fits(parameters):
            raise ValueError("The parameters do not have the shapes of the model's state_dict.")
        return self._recipe.spec(request, parameters)

    def _noise(self, spec: ReleaseSpec) -> Stream:
        if not spec.plan.client_noise:
            return NoDraws()
        return (self._cache and self._cache.noise) or self._stream("noise", spec)

    def _stream(self, purpose: str, spec: ReleaseSpec) -> Stream:
        """A round's seeded noise on other weights could be subtracted, so those get their own."""
        number = spec.request.round
        if self._first_asked is not None:
            asked = Request(number, clipping_norm=spec.bound).digest("", spec.model)
            if self._first_asked.setdefault(number, asked) != asked:
                purpose = f"{purpose}/{asked}"
        return spec.plan.stream(purpose, self._id, number)


def _network(
    model: nn.Module, config: Config, task: Task | str, loss: Loss | None, examples: AnyExamples
) -> Network:
    if isinstance(task, str) and task in TOKEN_TASKS:
        # A text stands in for the examples, so that none of them has a say in how all are read.
        inputs = "" if config.data.text is not None else None
        classes = with_models_tags(config, model, None).data.class_names
        feed = token_feed(model, None, config.data, inputs)
        task = replace(token_task(task, config.data, classes), feed=feed)
    elif isinstance(task, str) and len(examples):
        task = client_task(task, labels_in(examples, "data", _LABELS_SEEN), loss)
    network, found = network_for_client(
        model, config, task if isinstance(task, Task) else None, examples, fits_task=loss is None
    )
    for warning in found:
        warnings.warn(warning, stacklevel=3)
    return network
