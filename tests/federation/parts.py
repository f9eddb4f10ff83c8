"""Small models and data, and real clients and strategies put together without a run folder."""

import threading

import numpy as np
import torch
from flwr.common import parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from torch import nn

from fl_dp import PrivateClient, PrivateFedAvg
from fl_dp.base.config.compose import load_config
from fl_dp.data.datasets import stacked
from fl_dp.federation.engines.base import ClientStates
from fl_dp.federation.loop import play_rounds
from fl_dp.federation.protocol import ClientResult
from fl_dp.federation.recipe import Recipe
from fl_dp.privacy.planning import make_plan
from fl_dp.training.network import Network
from fl_dp.training.tasks.supervised import Supervised

SEEDED = "dp.secure_rng=false"
PLAIN_FEDAVG = "server.lr=1 server.momentum=0"


class Steered(nn.Module):
    """With `pull` as its loss, a step of SGD adds lr times the mean input to its weights."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, inputs):
        return inputs @ self.weight


def pull(outputs, labels):
    return -outputs.mean()


def towards(*vectors):
    return [(torch.as_tensor(vector, dtype=torch.float32), 0) for vector in vectors]


def built(make, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return make()


def classifier():
    return built(lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)))


def labelled(count, seed=0, shape=(4,)):
    inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    return [(row, index % 3) for index, row in enumerate(inputs)]


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).astype(float)


def client_for(overrides, model=None, data=None, **more):
    model, data = model or classifier(), labelled(6) if data is None else data
    return PrivateClient.from_overrides(f"{SEEDED} {overrides}", model=model, data=data, **more)


def fit(client, number=1, **config):
    """The reply to a request that starts from the initial weights."""
    return client.fit(client.get_parameters({}), {"round": number, **config})


def update_of(client, number=1):
    return flat(fit(client, number)[0]) - flat(client.get_parameters({}))


def aggregate(strategy, replies):
    """End the open round with `replies`, by client."""
    strategy.aggregate_fit(
        strategy.open_round.request.round, map(ClientResult._make, replies.items())
    )


def play(strategy, engine, number=1, states=None):
    """One round of its whole cohort. Returns it, and its diagnostics."""
    states = ClientStates() if states is None else states
    (ended,) = play_rounds(strategy, engine, states, [number], lambda current: current.cohort)
    return ended


class Federation:
    """A client for each of `datasets`, rebuilt for every request as Flower does."""

    def __init__(self, overrides, model, datasets, loss=None):
        config = load_config(f"{SEEDED} clients.per_round={len(datasets)} {overrides}")
        network = Network(model, config, loss and Supervised(loss))
        plan = make_plan(config, network.layout.sizes, [len(data) for data in datasets])
        self.recipe = Recipe(config, plan, network)
        self.strategy = PrivateFedAvg(plan, config.server, network.layout, network.initial)
        self._examples = [stacked(data, "data") for data in datasets]
        self._rounds = 0
        self.replies = {}

    def client(self, number, **more):
        return PrivateClient(self.recipe, self._examples[number], number, **more)

    def step(self, answering=None):
        """How the model changes in one round, in which the first `answering` clients reply."""
        strategy, before = self.strategy, flat(self.strategy.arrays)
        self._rounds += 1
        current = strategy.begin_round(self._rounds)
        self.replies = {
            number: self.client(number).fit(
                strategy.arrays, current.request.for_client(strategy.plan, number).as_config()
            )
            for number in current.cohort[:answering]
        }
        aggregate(strategy, self.replies)
        return flat(strategy.arrays) - before


def idle(overrides, clients, size=20_000):
    """A federation that learns nothing, so that its model moves by noise alone."""
    data = [towards(torch.ones(size))] * clients
    return Federation(f"train.lr=0 {PLAIN_FEDAVG} {overrides}", Steered(size), data, pull)


class LocalProxy(ClientProxy):
    """Calls `build()` for each message, as a `ClientApp` does."""

    def __init__(self, name, build, lock):
        super().__init__(name)
        self._build, self._lock = build, lock

    def get_properties(self, ins, timeout, group_id):
        return self._build().to_client().get_properties(ins)

    def fit(self, ins, timeout, group_id):
        with self._lock:
            return self._build().to_client().fit(ins)

    def get_parameters(self, ins, timeout, group_id):
        raise AssertionError("The server asked a client for its weights.")

    def evaluate(self, ins, timeout, group_id):
        raise AssertionError("The server asked a client to evaluate.")

    def reconnect(self, ins, timeout, group_id):
        raise AssertionError("The server asked a client to reconnect.")


def connected(builders):
    """Flower's names for the clients have nothing to do with their ids, or with their order."""
    manager, lock = SimpleClientManager(), threading.Lock()
    for name, build in enumerate(reversed(builders)):
        manager.register(LocalProxy(f"node-{name}", build, lock))
    return manager


def serve(strategy, builders, rounds):
    """The flat global model after Flower's own server has run."""
    server = Server(client_manager=connected(builders), strategy=strategy)
    server.fit(rounds, timeout=None)
    return flat(parameters_to_ndarrays(server.parameters))
