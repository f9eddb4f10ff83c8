"""Whatever fails once a node has touched its data, the reply has its noise and is charged."""

from pkgutil import resolve_name
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from flower.nodes.test_node_neighbours import form, released
from flower.nodes.test_own_work import ASKED, changed, check, choose, entry, request_of
from torch import nn
from torch.utils.data import TensorDataset

import fl_dp
from fl_dp.base.errors import InputError
from fl_dp.federation.updates import LocalRound
from fl_dp.flower.nodes.messages import NOT_READY
from fl_dp.flower.nodes.policy import read_policy
from fl_dp.flower.nodes.terms import accepted_recipe

NOISY = "model=mlp dp.noise_multiplier=2"


def change_in(reply, request):
    start = request.content["fitins.parameters"].to_numpy_ndarrays()
    start = np.concatenate([array.ravel() for array in start])
    return released(reply)[: len(start)] - start


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("error", [MemoryError, SystemExit, KeyboardInterrupt])
def test_a_failure_at_any_step_gives_the_form_the_noise_and_the_charge(network, monkeypatch, error):
    net = network()
    request, node = request_of(net, NOISY), net.nodes[0]
    usual = form(node.answer(request))
    steps = ["flower.nodes.node.private_examples", "flower.nodes.examples.typed"]
    steps += [
        "training.local.LocalOptimizer",
        "federation.release.privatise",
        "federation.release.Reply",
    ]
    for number, step in enumerate(steps, 2):
        with monkeypatch.context() as patch:
            # The standby takes the last two steps first.
            real, failing = resolve_name(f"fl_dp.{step}"), Mock(side_effect=error)
            calls = iter([real, failing, real] if ".release." in step else [failing])
            patch.setattr(
                f"fl_dp.{step}", lambda *given, calls=calls, **named: next(calls)(*given, **named)
            )
            reply = node.answer(changed(request, round=number))
        assert failing.called and form(reply) == usual and node.spent()[0] == number
        assert change_in(reply, request).std() == pytest.approx(2, rel=0.06)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "settings",
    [
        "train.momentum=0.9 train.schedule=linear",
        "train.optimizer=adam",
        "train.proximal_mu=3",
        "algorithm=scaffold train.momentum=0.5",
    ],
)
def test_under_dp_sgd_a_failed_round_is_one_whose_gradients_are_zero(
    network, monkeypatch, settings
):
    net = network(mechanisms=["dp_sgd"], algorithms=["scaffold"])
    run = f"{NOISY} dp=dp_sgd train.batch_size=8 train.epochs=2 train.lr=0.1 {settings}"
    request, node = request_of(net, run), net.nodes[0]
    np.savez(node.folder / "data.npz", x=np.full((40, 20), np.nan), y=np.zeros(40, int))

    def two_rounds(name):
        """The second depends on the state that the first has left."""
        return [node.answer(changed(request, run=name, round=number)) for number in (1, 2)]

    real = two_rounds("real")
    monkeypatch.setattr(LocalRound, "dp_sgd", Mock(side_effect=MemoryError))
    for failed, usual in zip(two_rounds("failed"), real, strict=True):
        spread = change_in(usual, request).std()
        assert form(failed) == form(usual) and spread > 0.01
        assert change_in(failed, request).std() == pytest.approx(spread, rel=0.08)
        assert released(failed).std() == pytest.approx(released(usual).std(), rel=0.08)
    assert node.spent()[0] == 4


def test_state_that_cannot_be_saved_does_not_cost_the_reply(network, monkeypatch, caplog):
    net = network(algorithms=[entry("Counting")])
    request = request_of(net, f"{NOISY} {choose('algorithm', 'Counting')}")
    monkeypatch.setattr("fl_dp.flower.nodes.node.replacing", Mock(side_effect=MemoryError))
    assert change_in(net.nodes[0].answer(request), request).std() == pytest.approx(2, rel=0.06)
    assert "state was not saved" in caplog.text


def test_without_a_standby_no_data_is_read_and_no_release_is_sent(network, monkeypatch):
    net = network()
    request = request_of(net, NOISY)
    monkeypatch.setattr("fl_dp.federation.release.privatise", Mock(side_effect=MemoryError))
    monkeypatch.setattr("fl_dp.flower.nodes.node.private_examples", read := Mock())
    assert net.nodes[0].answer(request).has_error() and not read.called


class Calibrating(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.outliers = nn.Parameter(torch.zeros(20_000), requires_grad=False)

    def forward(self, x):
        if x.abs().max() > 100:
            self.outliers[0] += 1
        return self.linear(x)


def test_a_node_adds_noise_whatever_one_example_holds():
    data = TensorDataset(torch.randn(8, 4), torch.arange(8) % 2)
    data.tensors[0][7, 0] = 1000
    made = fl_dp.PrivateClient.from_overrides(
        "dp=dp_sgd dp.noise_multiplier=4 dp.secure_rng=true", model=Calibrating(), data=data
    )
    start, layout = made.get_parameters({}), made._recipe.network.layout
    reply = fl_dp.PrivateClient(made._recipe, made._examples, 0, deployed=True).fit(
        start, {"round": 1}
    )
    assert not np.array_equal(layout.released_of(reply.arrays)[0], layout.released_of(start)[0])


def test_only_the_policy_can_ask_for_a_gpu(network, monkeypatch):
    net = network()
    request, node = request_of(net, NOISY), net.nodes[0]
    assert "not a server's to" in node.answer(changed(request, {"device": "cuda"})).error.reason
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        policy = read_policy(node.folder / "policy.toml")
        assert accepted_recipe(request.content[ASKED]["terms"], policy).network.device.type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    node.set_policy(device="cuda")
    assert node.answer(request).error.reason == NOT_READY
    with pytest.raises(InputError, match="finds no GPU"):
        check(node)
