"""What the server and all clients of a run have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.config.schema import Config, TrainConfig, rate_left
from fl_dp.base.errors import InputError, RunError
from fl_dp.data.examples import AnyExamples
from fl_dp.federation.protocol import Request
from fl_dp.federation.queries import query_spec
from fl_dp.federation.release import ReleaseSpec
from fl_dp.privacy.combinations import SHARED_STEPS_ARE_PLAIN
from fl_dp.privacy.copying.carrying import Carriers
from fl_dp.privacy.copying.surroundings import Surroundings
from fl_dp.privacy.copying.template import Template
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.algorithms import (
    Algorithm,
    ClientRound,
    fresh_copy,
    personalises,
    reply_layout,
    trains_plainly,
)
from fl_dp.training.checks.state import are_close, datasets_with_code, refuse
from fl_dp.training.layout import Arrays, Layout
from fl_dp.training.local import Steps, at_share
from fl_dp.training.network import Network
from fl_dp.training.personal import PersonalLayers, personal_layers
from fl_dp.training.tasks.base import Task

_STEPS, _TOLERANCE = 2, 1e-6
_CALLED = {*vars(Algorithm), *vars(Task), "forward"}
_CARRIES = (
    "Training writes to {}, which all clients share, and which your code reads. That could carry "
    "one client's data past its clip, and the ε would not hold. Keep it in client.state, finish a "
    "constant before the run, and only append to a log."
)


@dataclass(frozen=True)
class Recipe:
    """The config, the privacy plan, the prepared network and the algorithm."""

    config: Config
    plan: PrivacyPlan
    network: Network
    algorithm: Algorithm = field(default_factory=Algorithm)
    # `check_algorithm` starts it. A real node has one client, and nothing to keep apart.
    carriers: Carriers = field(default_factory=Carriers)

    def for_client(self, client: int) -> "Recipe":
        """The recipe with that client's own noise, where each has one."""
        return replace(self, plan=self.plan.for_client(client)) if self.plan.by_client else self

    @property
    def draws_in_secret(self) -> bool:
        """Whether dropout and augmentation draw from a secret key, and not from the seed."""
        return self.plan.dp.secure_rng and bool(self.plan.noise)

    def rate_share(self, number: int) -> float:
        """The share of `train.lr` in this round."""
        return rate_left(self.config.train.round_schedule, number - 1, self.config.rounds)

    def settings_in(self, number: int) -> TrainConfig:
        return at_share(self.config.train, self.rate_share(number))

    def fresh_algorithm(self) -> Algorithm:
        """Copy the algorithm for one client. Its generators are seeded from torch's."""
        return Template(fresh_copy(self.algorithm), "The algorithm").seeded_copy()

    @contextmanager
    def keeping_clients_apart(self) -> Iterator[None]:
        """Stop training that leaves anything where another client or the server could find it."""
        before = self.carriers.snapshot()
        yield
        if written := self.carriers.written_since(before):
            raise RunError(_CARRIES.format(min(written)))

    @cached_property
    def personal(self) -> PersonalLayers | None:
        return personal_layers(self.config, self.network)

    @property
    def has_personal_models(self) -> bool:
        return self.config.personal.is_on or personalises(self.algorithm)

    @property
    def layout(self) -> Layout:
        """The tensors that are released: all that train, but for personal ones."""
        return self.personal.shared if self.personal else self.network.layout

    @cached_property
    def extra_size(self) -> int:
        return sum(self.reply_layout.sizes) - sum(self.layout.sizes)

    @cached_property
    def reply_layout(self) -> Layout:
        return reply_layout(self.algorithm, self.layout)

    def spec(self, request: Request, model: Arrays) -> ReleaseSpec:
        """What `request` asks of a client that follows this recipe."""
        return release_spec(self.plan, request, model, self.layout, self.reply_layout)


def release_spec(
    plan: PrivacyPlan, request: Request, model: Arrays, layout: Layout, reply_layout: Layout
) -> ReleaseSpec:
    """For an update of `model`, with any extra values of the algorithm, a query or a step."""
    if request.query is not None:
        return query_spec(plan, request, model)
    if request.step is not None:
        return ReleaseSpec.of_vector(plan.for_step(request.step), request, model)
    dtype = model[layout.slots[0].entries[0]].dtype
    extras = [np.zeros(shape, dtype) for shape in reply_layout.shapes[len(model) :]]
    return ReleaseSpec(plan, request, model, reply_layout, [*model, *extras])


def check_algorithm(recipe: Recipe, examples: AnyExamples) -> None:
    """Try an algorithm, and begin to watch what it, the network and the Datasets share."""
    plan, algorithm, network = recipe.plan, recipe.algorithm, recipe.network
    if plan.shares_steps and not trains_plainly(algorithm):
        raise InputError(SHARED_STEPS_ARE_PLAIN)
    if not plan.private:
        return
    code = Template(algorithm, "The algorithm").code
    sees_data = code and not (trains_plainly(algorithm) or plan.mechanism.clips_examples)
    if sees_data:
        # First, since `train` may import a module.
        _try(recipe, code)
    given = (network.originals.model, network.given_task) if network.is_copied else None
    datasets = datasets_with_code(examples) if code or given else []
    # Otherwise only one party has code of its own, or none of it sees any data.
    if sees_data or sum(map(bool, (code, given, datasets))) > 1:
        recipe.carriers.watch(algorithm, given, datasets, _CALLED)


def _try(recipe: Recipe, code: list[Any]) -> None:
    """Refuse an algorithm that keeps a client's update for the next.

    It is tried on made-up gradients, which also shows state in a file or in a library.
    """
    before = Surroundings(code)
    first = _reply(recipe, 1)
    before.rewind()
    for scale in (4, -4):
        _reply(recipe, scale)
    if first is not None and not are_close(first, _reply(recipe, 1), _TOLERANCE):
        finding = "The same gradients gave two updates, so the algorithm"
        refuse(finding, "the algorithm, or in client.state", before, partial(_reply, recipe, 1))
    before.rewind()


def _reply(recipe: Recipe, scale: float) -> list[Tensor] | None:
    network, generator = recipe.network, torch.Generator().manual_seed(0)
    network.load(network.initial, training=True)
    gradients = (
        [scale * torch.randn(w.shape, generator=generator).to(w) for w in network.trainable]
        for _ in count()
    )
    steps, settings = Steps(_STEPS, gradients), recipe.config.train
    try:
        with network.lent(), network.seeded(0), network.containing_faults():
            view = ClientRound(1, 0, network, steps, settings, ({}, {}), lambda *parts: parts)
            found = recipe.fresh_algorithm().train(view)
        return [part.detach().clone() for part in (found if isinstance(found, tuple) else [found])]
    except Exception:
        # A fault that matters shows in training, with its cause.
        return None
