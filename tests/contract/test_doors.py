"""What every door promises: the same tensors are frozen, clipped and noised, by one release."""

import sys
import weakref

import pytest
import torch
from contract.doors import CLIENTS, DOORS, Trial, mixed
from federation.parts import connected
from flower.app.flower_app import Nodes, adding, context_of, request
from flower.nodes.conftest import network  # noqa: F401
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp

import fl_dp
from fl_dp.federation import release

FROZEN = {"fixed.weight", "fixed.bias", "mask", "norm.num_batches_tracked"}
START = mixed().state_dict()

pytestmark = pytest.mark.usefixtures("network")
every_door = pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)


def change(state):
    """Of each released value once, but for the variances, which the server keeps positive."""
    names = sorted(START.keys() - FROZEN - {"second.weight", "norm.running_var"})
    parts = ((state[name] - START[name])[int(name == "signs.weight") :] for name in names)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.slow_except(every=3)
@every_door
def test_the_same_tensors_get_the_planned_noise(door, tmp_path):
    state = door(Trial(tmp_path, noise=4, bound=0.01, lr=0.1))
    assert {
        name for name in START if torch.equal(state[name].to(START[name]), START[name])
    } == FROZEN
    assert torch.equal(state["first.weight"], state["second.weight"])
    assert not state["signs.weight"][0].any() and state["signs.weight"][1].ne(0).all()
    # The noise is secret, and 5 standard errors of 562 values are 15%.
    assert change(state).std() == pytest.approx(0.04 / CLIENTS**0.5, rel=0.15)


@pytest.fixture(scope="module")
def clipped_by_a_run(tmp_path_factory):
    return DOORS["inprocess"](Trial(tmp_path_factory.mktemp("run"), noise=1e-6, bound=0.1, lr=1))


@pytest.mark.slow_except(every=3)
@every_door
def test_the_same_update_is_clipped_to_the_same_bound(door, tmp_path, clipped_by_a_run):
    state = door(Trial(tmp_path, noise=1e-6, bound=0.1, lr=1))
    variances = state["norm.running_var"] - START["norm.running_var"]
    assert torch.cat([change(state), variances]).norm() == pytest.approx(0.1, rel=1e-3)
    torch.testing.assert_close(change(state), change(clipped_by_a_run), rtol=0, atol=1e-5)


@pytest.mark.slow_except("inprocess")
@every_door
def test_an_update_that_is_not_finite_becomes_noise_alone(door, tmp_path):
    state = door(Trial(tmp_path, noise=1e-3, bound=1, lr=0.1, scale=torch.nan))
    assert change(state).std() == pytest.approx(1e-3 / CLIENTS**0.5, rel=0.15)


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or real(*a, **k))
    return calls


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("name", sorted(DOORS.keys() - {"parallel"}))
def test_each_reply_passes_through_the_one_release(name, tmp_path, monkeypatch):
    callers = [
        m
        for m in sys.modules.values()
        if getattr(m, "__dict__", {}).get("release") is release.release
    ]
    calls = [count_calls(monkeypatch, module, "release") for module in callers]
    DOORS[name](Trial(tmp_path, noise=1, bound=1, lr=0.1))
    assert sum(map(len, calls)) == CLIENTS


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("name", ["inprocess", "flower", "client and strategy", "real nodes"])
def test_engines_and_nodes_run_the_public_client_and_strategy(name, tmp_path, monkeypatch):
    fits = count_calls(monkeypatch, fl_dp.PrivateClient, "fit")
    aggregations = count_calls(monkeypatch, fl_dp.PrivateFedAvg, "aggregate_fit")
    DOORS[name](Trial(tmp_path, noise=1, bound=1, lr=0.1))
    assert (len(fits), len(aggregations)) == (CLIENTS, 1)


def test_the_default_run_does_so_too_and_holds_no_more_than_two_replies(default_run, monkeypatch):
    fit, replies, held = fl_dp.PrivateClient.fit, [], []

    def watched(client, parameters, config):
        reply = fit(client, parameters, config)
        replies.append(weakref.ref(reply.arrays[0]))
        held.append(sum(each() is not None for each in replies))
        return reply

    monkeypatch.setattr(fl_dp.PrivateClient, "fit", watched)
    aggregations = count_calls(monkeypatch, fl_dp.PrivateFedAvg, "aggregate_fit")
    result = default_run("rounds=2")
    assert len(replies) == sum(row["replies"] for row in result.metrics) >= 200
    assert len(aggregations) == 2 and max(held) == 2


class Unguessable(torch.nn.Module):
    """It takes only inputs of 3 × 5 values, which none of its layers tells."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 2)
        self.register_buffer("mask", torch.ones(5))

    def forward(self, x):
        return self.head(x.view(len(x), 3, 5) @ self.mask)


def test_a_client_names_a_constant_that_its_strategy_cannot_know_of():
    given = {"model": Unguessable(), "data": [(torch.ones(15), 0), (torch.zeros(15), 1)] * 2}
    with pytest.warns(UserWarning, match=r"Add finetune\.freeze=\[mask\]"):
        fl_dp.PrivateClient.from_overrides("", **given)
    client = fl_dp.PrivateClient.from_overrides("finetune.freeze=[mask]", **given)
    mask, weight, _ = client.fit(start := client.get_parameters({}), {"round": 1})[0]
    assert (mask == 1).all() and (weight != start[1]).all()


@pytest.mark.parametrize("count", [0, 1])
def test_a_client_with_few_examples_replies_and_noises_the_same_tensors(count):
    client = fl_dp.PrivateClient.from_overrides(
        "", model=mixed(), data=[(torch.ones(20), 1)] * count
    )
    reply = client.fit(start := client.get_parameters({}), {"round": 1})[0]
    assert {
        name for name, a, b in zip(START, reply, start, strict=True) if (a == b).all()
    } == FROZEN


def test_a_mod_refuses_arrays_that_are_not_those_of_its_model():
    reply = fl_dp.PrivacyMod(model=mixed())(request({"w": [0.0]}), context_of(100), adding(1))
    assert "not the state_dict of model=" in reply.error.reason


def test_a_mod_with_a_model_names_the_cause_to_a_strategy_without_it():
    app = ClientApp(mods=[fl_dp.PrivacyMod("clients.count=1", model=mixed())])
    app.train()(adding(1))
    with pytest.raises(RuntimeError, match="Give both the same model="):
        fl_dp.PrivateStrategy("clients.count=1").start(Nodes([app]), ArrayRecord(START))


def test_a_strategy_says_which_buffers_it_freezes_and_takes_flowers_results_lazily():
    overrides = "clients.count=1 clients.per_round=1"
    with pytest.warns(UserWarning, match="'mask' did not change"):
        strategy = fl_dp.PrivateFedAvg.from_overrides(overrides, model=mixed())
    manager = connected(
        [lambda: fl_dp.PrivateClient.from_overrides(overrides, model=mixed(), data=[])]
    )
    start = strategy.initialize_parameters(manager)
    asked = strategy.configure_fit(1, start, manager)
    after, _ = strategy.aggregate_fit(1, ((p, p.fit(ins, None, 0)) for p, ins in asked), [])
    assert after.tensors != start.tensors
