"""The test of neighbours for `PrivacyMod`, where data can make a handler do anything."""

import itertools
import math
from dataclasses import asdict

import numpy as np
import pytest
from flwr.app import ConfigRecord
from message_api.flower_app import PLAIN, SEEDED, Nodes, adding, arrays_in, everything_in, record
from message_api.handlers import HANDLERS, start
from neighbours.test_neighbours import View, loss_between, own_noises, table

import fl_dp
from fl_dp.config.schema import AdaptiveConfig, flattened
from fl_dp.errors import InputError
from fl_dp.privacy.choices import mechanism_of, trust_of

FLOATS = ("weight", "scale", "bn.running_var")
ROUNDING = 1.001


def overrides_for(config):
    settings = flattened({"dp": asdict(config.dp)}) | {"clients.sampling": config.clients.sampling}
    named = [f"{key}={value}" for key, value in settings.items() if value is not None]
    own = [f"noise=custom noise._target_={target}" for target in config.noise.values()]
    return " ".join([PLAIN, "clients.count=4 clients.per_round=2 seed=1", *named, *own, SEEDED])


def floats_of(arrays):
    return np.concatenate([np.ravel(arrays[name]) for name in FLOATS]).astype(np.float64)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config", [*table(), *own_noises()])
def test_a_handler_moves_what_is_seen_by_at_most_the_accounted_sensitivity(config, monkeypatch):
    overrides = overrides_for(config)
    if mechanism_of(config.dp).clips_examples or trust_of(config.dp).needs_secure_sum:
        for door in (fl_dp.PrivacyMod, fl_dp.PrivateStrategy):
            with pytest.raises(InputError, match="fl-dp"):
                door(overrides)
        return
    monkeypatch.setattr("uuid.uuid4", lambda: type("Id", (), {"hex": "run"}))
    guard, views, seen = fl_dp.PrivacyMod(overrides), {}, []
    for name, handler in HANDLERS.items():
        asked = []

        def node(message, context, handler=handler, asked=asked):
            def train(*arguments):
                asked.append(context.node_id)
                return (handler if len(asked) == 1 else adding(0.002))(*arguments)

            return guard(message, context, train)

        nodes, server = Nodes([node] * 4), fl_dp.PrivateStrategy(overrides)
        model = run_one_round(server, nodes)
        session = server._session
        bound = session.aggregator.clipping_norm
        moved = session.plan.sampler.per_round * (floats_of(model) - floats_of(start()))
        views[name] = View(moved[:-3], math.log(bound) * 2 / AdaptiveConfig().lr, len(asked), 0)
        assert asked and session.rows[0]["replies"] == len(asked)
        releases = [arrays_in(reply.content["arrays"]) for reply in nodes.replies[4:]]
        for sent, key in itertools.product(releases, start().keys() - set(FLOATS)):
            assert np.array_equal(sent[key], start()[key])
        if not session.plan.server_adds_noise:
            # The server's step clamps a variance, so look at what it was sent.
            views[name] = View(floats_of(releases[0]), 0, len(asked), 0)
        for reply in nodes.replies[4:] if session.plan.server_adds_noise else ():
            reply.content["fl-dp"].pop("within_bound", None)
        seen.append([everything_in(reply) for reply in nodes.replies])
    assert all(other == seen[0] for other in seen)

    plan, costs = session.plan, {}
    for adversary, guarantee in vars(plan.spent(session.aggregator.log)).items():
        if guarantee.loss is None:
            continue
        if guarantee.relation == "replace_one":
            pairs = itertools.combinations(views, 2)
        elif plan.mechanism.clips_weights:
            continue
        else:
            pairs = ((name, "nothing") for name in views)
        for a, b in pairs:
            costs[adversary, a, b] = loss_between(plan, views[a], views[b], guarantee)
    assert {case: cost for case, cost in costs.items() if not cost <= ROUNDING} == {}
    assert max(costs.values()) > 0.01


def run_one_round(server, nodes):
    """Through the methods that Flower's `start` calls, without its log or the closing summary."""
    asked = server.configure_train(1, record(**start()), ConfigRecord(), nodes)
    return arrays_in(server.aggregate_train(1, nodes.send_and_receive(asked))[0])
