"""Change one unit and keep the noise: what an adversary sees moves by no more than is accounted.

The settings come from the config's schema and the table of refusals, so a new mechanism, trust
model or engine is tested here as soon as it can be chosen. `make test` runs the first case of each
kind, and `make test-slow` the others.
"""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
from contract.neighbours.worlds import (
    CONSTRAINED,
    DROPPING,
    FOR_A_CLIENT,
    FOR_AN_EXAMPLE,
    WORLDS,
    Augmented,
    Branching,
    Remembering,
    World,
)
from federation.parts import Steered, built, play, pull
from federation.ray.memory_grid import MemoryGrid
from privacy.samplers import Favouring
from torch import nn
from training.vmapped.modules import MODULES

from fl_dp.base.config.schema import (
    AdaptiveConfig,
    ClientsConfig,
    Config,
    DpConfig,
    PersonalConfig,
    TrainConfig,
)
from fl_dp.base.errors import InputError
from fl_dp.data.examples import Examples, Partition, Records
from fl_dp.federation.engines.base import SimulatedClients
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.engines.ray.engine import GridEngine
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.steps import for_rounds
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.choices import shares_steps
from fl_dp.privacy.cohorts import Cohorts
from fl_dp.privacy.combinations import check_combination
from fl_dp.privacy.planning import make_plan
from fl_dp.training.algorithms import clipped_sizes, requested_algorithm, sums
from fl_dp.training.class_weights import class_weights, keep_weights
from fl_dp.training.network import Network
from fl_dp.training.personal import personal_layers
from fl_dp.training.tasks.supervised import Supervised

# A change of 1% in each of the crowd would be twice the bound.
CROWD = 200
# These call one client at a time, and each call is slow.
SMALL_COHORTS = {"inprocess": 3, "flower": 3, "parallel": 3}
# Those that share the steps of DP-SGD, and the crowd's examples.
SITES = 4
# Float32 rounds a sum of the crowd, and the model.
ROUNDING = 1.001
FIRST_ASKED = Cohorts(2, 1, False, 0).cohort(1, None)[0]


def choices(section, key):
    return get_args(get_type_hints(section)[key])


def table():
    """Every way to add noise that is not refused."""
    keys = ("mechanism", "trust", "clip_scope", "calibrate")
    for *named, sampling, adaptive, (bands, correlation) in itertools.product(
        *(choices(DpConfig, key) for key in keys),
        sorted(set(choices(ClientsConfig, "sampling")) - {"auto", "uniform", "custom"}),
        (False, True),
        [(1, "sqrt"), *((2, kind) for kind in choices(DpConfig, "correlation"))],
    ):
        dp = DpConfig(
            noise_multiplier=0.5, laplace_scale=0.01, bands=bands, correlation=correlation
        )
        dp = replace(dp, adaptive=AdaptiveConfig(adaptive, count_std=0.3))
        dp = replace(dp, **dict(zip(keys, named, strict=True)))
        if dp.per_client:
            # The unit's client has another target, and so another noise, than the others.
            dp = replace(dp, target_epsilon=1.0, client_epsilon={str(FIRST_ASKED): 8.0})
        config = Config(dp=dp, clients=ClientsConfig(sampling=sampling))
        try:
            check_combination(config)
        except InputError:
            continue
        if make_plan(config, [1], [1] * 8).noise:
            name = [*named, sampling, *["adaptive"] * adaptive, *[correlation] * (bands > 1)]
            yield pytest.param(config, id="-".join(name))


def own_noises():
    """One noise of each kind, with the settings that it may go with."""
    local = DpConfig(noise_multiplier=0.5, laplace_scale=0.01)
    central = replace(local, trust="central")
    for name, dp in (
        ("OwnLaplace", replace(local, mechanism="update_laplace")),
        ("Unflagged", local),
        ("Unflagged", central),
        ("Echo", central),
        ("Flagged", replace(local, trust="distributed")),
    ):
        noise = {"_target_": f"privacy.noises.{name}"}
        config = Config(dp=dp, noise=noise, clients=ClientsConfig(sampling="cyclic"))
        yield pytest.param(config, id=f"own-{name}-{dp.trust}")


def own_algorithms():
    local = DpConfig(noise_multiplier=0.5)
    for algorithm, dp in (
        ({"name": "scaffold"}, local),
        ({"name": "scaffold"}, replace(local, clip_scope="per_layer", trust="distributed")),
        ({"name": "scaffold"}, replace(local, mechanism="dp_sgd")),
        ({"_target_": "training.own_work.algorithms.Hoarding"}, replace(local, trust="central")),
        ({"_target_": "training.own_work.algorithms.Meddling"}, replace(local, trust="central")),
        ({"_target_": "training.own_work.algorithms.Narrowing"}, local),
    ):
        name = f"{next(iter(algorithm.values()))}-{dp.mechanism}-{dp.trust}"
        yield pytest.param(Config(dp=dp, algorithm=algorithm), id=name)


def kinds(config, door=None):
    """The quick set has each mechanism and each trust model at each door."""
    shared = {(door, config.dp.trust, "steps")} if shares_steps(config.dp) else set()
    return {(door, config.dp.mechanism), (door, config.dp.trust)} | shared


def kinds_and_choices(config, engine, world):
    """It also has each world on each engine and for each unit, and each other choice once."""
    dp = config.dp
    worlds = {(engine, world), (dp.mechanism == "dp_sgd", world)}
    noise = config.noise.get("_target_"), dp.bands > 1 and dp.correlation, dp.adaptive.enabled
    return (
        kinds(config, engine)
        | worlds
        | {noise, dp.clip_scope, dp.calibrate, config.clients.sampling}
    )


@dataclass(frozen=True)
class View:
    """All that a round shows."""

    noised_sum: np.ndarray
    noised_count: float
    replies: int
    weight: float


class Experiment:
    """One round of one federation, for each thing that its first unit might hold."""

    def __init__(self, config, engine, world, lazy=False, cohort=None, sampler=None):
        self.lazy = lazy
        kind = make_plan(config, [1], [1] * 8, sampler=sampler)
        by_example, sites = kind.unit == "example", SITES if kind.shares_steps else 1
        cohort = sites if by_example else cohort or SMALL_COHORTS.get(engine, CROWD)
        # One step on all examples, at a rate that makes the update their noised sum.
        steps = {"batch_size": CROWD, "lr": CROWD} if by_example else {"batch_size": 4, "lr": 0.5}
        config = replace(
            config,
            engine=engine,
            rounds=1,
            dp=replace(config.dp, clipping_norm=world.clipping_norm, secure_rng=False),
            partition=replace(config.partition, name="natural"),
            clients=replace(config.clients, per_round=cohort),
            train=replace(config.train, **steps),
            server=replace(config.server, lr=1.0, momentum=0.0),
        )
        self.held = [world.rows(client) for client in range(2 * cohort)]
        if by_example:
            rows = map(torch.cat, zip(*map(world.rows, range(CROWD)), strict=True))
            parts = (part[:CROWD].chunk(sites) for part in rows)
            self.held = list(zip(*parts, strict=True)) * 2
        network, algorithm = (
            Network(world.model(), config, whole=False),
            requested_algorithm(config),
        )
        self.gain = 1.0
        if world.loss:
            network.task = Supervised(world.loss)
            keep_weights(network, Examples(*self.held[0])[:4])
            # It is public, and comes after the noise.
            self.gain = class_weights(network.task).gain()
        personal = personal_layers(config, network)
        clipped = personal.shared if personal and not by_example else network.layout
        sizes = clipped_sizes(algorithm, clipped, config)
        held = [len(y) for _, y in self.held]
        self.plan = make_plan(config, sizes, held, sampler=sampler, summed=sums(algorithm))
        self.recipe = Recipe(config, self.plan, network, algorithm)
        self.start = self.recipe.layout.flatten(network.initial).double()
        self.unit = self.plan.sampler.cohort(1, self.plan.stream("cohort", 0, 1))[0]
        self.changes = FOR_AN_EXAMPLE if by_example else FOR_A_CLIENT

    def view(self, change):
        config, plan, network = self.recipe.config, self.plan, self.recipe.network
        algorithm, layout = self.recipe.algorithm, self.recipe.layout
        strategy = PrivateFedAvg(plan, config.server, layout, network.initial, algorithm)
        with opened(clients := self._clients(self.changes[change])) as engine:
            current, _ = play(strategy, for_rounds(engine, clients))
        self.guarantees = plan.spent(strategy.log)
        moved = layout.flatten(strategy.arrays).double() - self.start
        cohort = 1 if plan.shares_steps else plan.sampler.per_round
        count = math.log(strategy.clipping_norm) * cohort / AdaptiveConfig().lr
        # An algorithm's extra values are seen too, unless they only follow from noised gradients.
        extra = current.total[len(moved) :] * (plan.unit == "client")
        return View(
            torch.cat([moved * cohort / self.gain, extra]).numpy(),
            count,
            len(current.replied),
            current.weight,
        )

    def without_the_unit(self, views):
        """The neighbour in which the unit adds nothing, if any data can bring that about."""
        if self.plan.unit == "example":
            return views["nan"]
        return None if self.plan.mechanism.clips_weights and self.start.any() else views["no_rows"]

    def _clients(self, change):
        held, (inputs, labels) = list(self.held), self.held[self.unit]
        own = 1 if self.plan.unit == "example" else len(labels)
        changed = zip(change(inputs[:own], labels[:own]), (inputs[own:], labels[own:]), strict=True)
        held[self.unit] = tuple(map(torch.cat, changed))
        offsets = np.cumsum([0, *(len(labels) for _, labels in held)])
        examples = Examples(*map(torch.cat, zip(*held, strict=True)))
        if self.lazy:
            examples = Records.of(Augmented(examples))
        return SimulatedClients(self.recipe, examples, Partition(np.arange(offsets[-1]), offsets))


def loss_between(plan, one, other, guarantee):
    """What these two views really cost, over what `guarantee` accounts for."""
    change = one.noised_sum - other.noised_sum
    if guarantee.loss.pure_epsilon:
        return np.abs(change).sum() / plan.client_noise / guarantee.loss.pure_epsilon
    # Alone before the server a client has only its own noise, and colluders' hides nothing.
    noises = 1 if guarantee.relation == "replace_one" else plan.honest(one.replies)
    mu = math.hypot(
        np.linalg.norm(change) / plan.sum_noise_std(noises, plan.clipper.bound),
        (one.noised_count - other.noised_count) / plan.count_noise,
    )
    return mu / math.sqrt(guarantee.loss.unsampled_mu_squared())


@contextmanager
def opened(clients):
    if clients.recipe.config.engine != "flower":
        with open_engine(clients) as engine:
            yield engine
        return
    # Flower's messages, the secure sum and our node, without the wait for Ray.
    grid = MemoryGrid(clients.recipe.plan.sampler.per_round)
    grid.clients = clients
    yield GridEngine(grid)


@pytest.mark.slow_except(first_with=kinds_and_choices)
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("engine", sorted(set(choices(Config, "engine")) - {"auto", "parallel"}))
@pytest.mark.parametrize("config", [*table(), *own_noises()])
def test_one_unit_moves_what_is_seen_by_at_most_the_accounted_sensitivity(config, engine, world):
    check_neighbours(Experiment(config, engine, WORLDS[world]))


@pytest.mark.slow_except(first_with=kinds)
@pytest.mark.parametrize("config", [*table(), *own_noises()])
def test_so_it_does_where_parallel_takes_one_client_at_a_time(config):
    # An example's masks are as secret as its noise, and cannot be held fixed with it.
    world = WORLDS["chain"] if config.dp.mechanism == "dp_sgd" else DROPPING
    check_neighbours(Experiment(config, "parallel", world))


@pytest.mark.slow_except("update_gaussian-chain")
@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("mechanism", ["update_gaussian", "post_training_laplace"])
def test_so_it_does_where_parallel_stacks_clients(mechanism, world):
    config = Config(dp=DpConfig(mechanism=mechanism, noise_multiplier=0.5, laplace_scale=0.01))
    check_neighbours(Experiment(config, "parallel", WORLDS[world], cohort=CROWD))


@pytest.mark.slow_except("inprocess-local-update_gaussian-True", "batched-central-up*-False")
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
@pytest.mark.parametrize("trust", choices(DpConfig, "trust"))
@pytest.mark.parametrize("engine", ["inprocess", "batched"])
def test_so_it_does_in_cohorts_that_were_drawn_beforehand(engine, trust, mechanism, own):
    dp = DpConfig(mechanism=mechanism, trust=trust, noise_multiplier=0.5)
    config = Config(dp=dp, clients=ClientsConfig(sampling="custom" if own else "uniform"))
    sampler = Favouring() if own else None
    check_neighbours(Experiment(config, engine, WORLDS["chain"], sampler=sampler))


@pytest.mark.slow_except("inprocess-update_gaussian-local")
@pytest.mark.parametrize(
    ("mechanism", "trust"),
    [*(("update_gaussian", trust) for trust in choices(DpConfig, "trust")), ("dp_sgd", "local")],
)
@pytest.mark.parametrize("engine", ["inprocess", "parallel", "flower"])
def test_so_it_does_with_personal_layers(engine, mechanism, trust):
    dp = DpConfig(mechanism=mechanism, trust=trust, noise_multiplier=0.5)
    config = Config(dp=dp, personal=PersonalConfig(layers=["*.bias"]))
    check_neighbours(Experiment(config, engine, WORLDS["chain"]))


@pytest.mark.slow_except("batched")
@pytest.mark.parametrize("engine", ["batched", "parallel"])
def test_so_it_does_with_a_model_that_writes_to_its_weights(engine):
    config = Config(dp=DpConfig(noise_multiplier=0.5))
    check_neighbours(Experiment(config, engine, CONSTRAINED, cohort=CROWD))


@pytest.mark.slow_except("packed-global", "transformer-per_layer", "conv2d_wide-global")
@pytest.mark.parametrize(
    ("name", "scope"),
    [
        *((name, "global") for name in MODULES),
        *((name, "per_layer") for name in ("transformer", "lstm_wide", "embedding_tied_wide")),
    ],
)
def test_so_it_does_under_dp_sgd_with_each_kind_of_layer(name, scope):
    world = replace(WORLDS["chain"], model=lambda: built(MODULES[name]))
    config = Config(dp=DpConfig(mechanism="dp_sgd", noise_multiplier=0.5, clip_scope=scope))
    check_neighbours(Experiment(config, "inprocess", world))


@pytest.mark.slow_except("lstm_projected")
@pytest.mark.parametrize("name", ["rnn_relu", "gru", "lstm_projected", "embedding_derived"])
def test_so_it_does_in_a_stack_of_recurrent_clients(name):
    world = replace(WORLDS["chain"], model=lambda: built(MODULES[name]))
    config = Config(dp=DpConfig(noise_multiplier=0.5))
    check_neighbours(Experiment(config, "batched", world, cohort=20))


@pytest.mark.slow
def test_so_it_does_with_dropout_in_a_stack():
    config = Config(dp=DpConfig(noise_multiplier=0.5))
    check_neighbours(Experiment(config, "batched", DROPPING, cohort=20))


@pytest.mark.slow_except("scaffold-*-local-inprocess", "*Hoarding*-parallel", "*Meddling*-inp*")
@pytest.mark.parametrize("engine", SMALL_COHORTS)
@pytest.mark.parametrize("config", list(own_algorithms()))
def test_so_it_does_under_any_algorithm(config, engine):
    check_neighbours(Experiment(config, engine, WORLDS["chain"]))


@pytest.mark.slow_except("update_gaussian-careless")
@pytest.mark.parametrize("world", ["chain", "careless"])
@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
def test_so_it_does_with_a_lazy_dataset_that_augments(mechanism, world):
    config = Config(dp=DpConfig(mechanism=mechanism, noise_multiplier=0.5))
    check_neighbours(Experiment(config, "inprocess", WORLDS[world], lazy=True))


@pytest.mark.slow_except("update_gaussian-True", "dp_sgd-False")
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
def test_so_it_does_with_a_model_that_remembers_what_it_saw(mechanism, lazy):
    world = replace(WORLDS["chain"], model=lambda: built(Remembering))
    config = Config(dp=DpConfig(mechanism=mechanism, noise_multiplier=0.5))
    check_neighbours(Experiment(config, "inprocess", world, lazy))


@pytest.mark.slow_except("chain-batched")
@pytest.mark.parametrize("engine", ["inprocess", "flower", "batched", "parallel"])
@pytest.mark.parametrize("world", ["chain", "any_module"])
def test_so_it_does_with_a_number_of_steps(engine, world):
    config = Config(dp=DpConfig(noise_multiplier=0.5), train=TrainConfig(steps=4))
    cohort = 3 if engine in ("inprocess", "flower") else CROWD
    check_neighbours(Experiment(config, engine, WORLDS[world], cohort=cohort))


def test_so_it_does_over_a_number_of_steps_of_dp_sgd():
    """The gradient never changes, so all steps pull one way, and the account is just met."""
    world = World(lambda: Steered(3), lambda n: (torch.ones(1, 3), torch.zeros(1).long()), 0.05)
    config = Config(dp=DpConfig("dp_sgd", noise_multiplier=0.5), train=TrainConfig(2, steps=5))
    experiment = Experiment(config, "inprocess", world)
    experiment.recipe.network.task = Supervised(pull)
    one, other = map(experiment.view, ("as_it_is", "nan"))
    cost = loss_between(experiment.plan, one, other, experiment.guarantees.server)
    # The sum of five steps has √5 times the noise of one.
    assert cost / math.sqrt(5) == pytest.approx(1, abs=ROUNDING - 1)


class OneOutput(nn.Linear):
    def __init__(self):
        super().__init__(36, 1)

    def forward(self, images):
        return super().forward(images.flatten(1))[:, 0]


def with_float_labels(client):
    images, labels = WORLDS["chain"].rows(client)
    return images, labels.float()


@pytest.mark.slow_except("chain-False-heavy", "pos_weight-True-light")
@pytest.mark.parametrize("weight", [0.04, 25.0], ids=["light", "heavy"])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["chain", "careless", "looped", "pos_weight"])
def test_so_it_does_with_class_weights(kind, lazy, weight):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, weight]))
    world = replace(WORLDS.get(kind, WORLDS["chain"]), loss=loss)
    if kind == "looped":
        world = replace(world, model=lambda: built(Branching))
    if kind == "pos_weight":
        loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))
        world = World(lambda: built(OneOutput), with_float_labels, 0.05, loss)
    config = Config(dp=DpConfig(mechanism="dp_sgd", noise_multiplier=0.5))
    check_neighbours(Experiment(config, "inprocess", world, lazy))


def check_neighbours(experiment):
    views = {change: experiment.view(change) for change in experiment.changes}
    assert len({(view.replies, view.weight) for view in views.values()}) == 1
    assert all(np.isfinite(view.noised_sum).all() for view in views.values())
    costs, own = {}, experiment.plan.for_client(experiment.unit)
    for adversary, guarantee in vars(experiment.guarantees).items():
        if guarantee.loss is None:
            continue
        # Two ways to hold data are each one step from holding none.
        steps = 1 if guarantee.relation == "replace_one" else 2
        for (a, one), (b, other) in itertools.combinations(views.items(), 2):
            costs[adversary, a, b] = loss_between(own, one, other, guarantee) / steps
        if steps == 2 and (nothing := experiment.without_the_unit(views)):
            for change, view in views.items():
                costs[adversary, change] = loss_between(own, view, nothing, guarantee)
    assert {case: cost for case, cost in costs.items() if not cost <= ROUNDING} == {}
    # The changes do reach the adversary.
    assert max(costs.values()) > 0.01


def test_the_table_has_every_mechanism_and_trust_model():
    settings = [row.values[0].dp for row in table()]
    assert {dp.mechanism for dp in settings} == set(choices(DpConfig, "mechanism")) - {"none"}
    assert {dp.trust for dp in settings} == set(choices(DpConfig, "trust"))
    assert {dp.correlation for dp in settings} == set(choices(DpConfig, "correlation"))
    assert {dp.calibrate for dp in settings} == set(choices(DpConfig, "calibrate"))
