import copy
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
from experiments.runs.run_cases import assert_same_run, interrupt_after, resume, start
from federation.ray.memory_grid import MemoryGrid
from scipy.stats import trim_mean
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset
from training.own_work.algorithms import Greedy, Returning

import fl_dp
from fl_dp.privacy.cohorts import Cohorts
from fl_dp.training.algorithms import Median, TrimmedMean

PLAIN = "server.lr=1 server.momentum=0 precision=float64"
PLAIN += " dp.noise_multiplier=0.125 dp.secure_rng=false"
EXAMPLES = Path(__file__).parents[3] / "examples"


def two_classes_each(sizes):
    generator = torch.Generator().manual_seed(0)
    centres, clients = torch.randn(10, 5, generator=generator, dtype=torch.float64), {}
    for client, size in enumerate(sizes):
        labels = (2 * client + torch.arange(size) % 2) % 10
        spread = torch.randn(size, 5, generator=generator, dtype=torch.float64)
        clients[client] = TensorDataset(centres[labels] + spread, labels)
    return clients


def linear():
    model = nn.Linear(5, 10, dtype=torch.float64)
    vector_to_parameters(torch.linspace(-0.1, 0.1, 60, dtype=torch.float64), model.parameters())
    return model


def change(result):
    weights = torch.cat([tensor.flatten() for tensor in result.state_dict.values()])
    return weights - parameters_to_vector(linear().parameters()).detach()


def papers_scaffold(clients, cohorts, steps, rate):
    """Algorithm 1 of Karimireddy et al. with option II, on whole batches."""
    model = linear()

    def gradient(weights, data):
        vector_to_parameters(weights.clone(), model.parameters())
        loss = cross_entropy(model(data.tensors[0]), data.tensors[1])
        return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    x = first = parameters_to_vector(model.parameters()).detach()
    c, own = torch.zeros_like(x), {client: torch.zeros_like(x) for client in clients}
    for cohort in cohorts:
        moves, shifts = [], []
        for i in cohort:
            y = x
            for _ in range(steps):
                y = y - rate * (gradient(y, clients[i]) - own[i] + c)
            new = own[i] - c + (x - y) / (steps * rate)
            moves.append(y - x)
            shifts.append(new - own[i])
            own[i] = new
        x, c = x + sum(moves) / len(cohort), c + sum(shifts) / len(clients)
    return x - first


@pytest.mark.slow
@pytest.mark.parametrize("dp", ["dp=none", "dp.noise_multiplier=0 dp.clipping_norm=1e9"])
@pytest.mark.parametrize("per_round", [5, 2])
def test_scaffold_is_the_papers_rule(run, per_round, dp):
    clients = two_classes_each([8, 12, 20, 6, 10])
    settings = f"{PLAIN} {dp} rounds=7 train.epochs=6 train.lr=0.1 clients.per_round={per_round}"
    result = run(
        f"{settings} algorithm=scaffold", model=linear(), train_data=clients, test_data=clients
    )
    cohorts = [Cohorts(5, per_round, False, 0).cohort(number, None) for number in range(1, 8)]
    expected = papers_scaffold(clients, cohorts, steps=6, rate=0.1)
    torch.testing.assert_close(change(result), expected, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_scaffold_reaches_a_lower_training_loss_than_fedavg(run):
    clients = two_classes_each([40] * 5)
    settings = f"{PLAIN} dp=none rounds=15 train.epochs=15 train.batch_size=20 train.lr=0.2"
    fedavg, scaffold = (
        run(
            f"{settings} eval_every=15 clients.per_round=5 algorithm={name}",
            model=linear(),
            train_data=clients,
            test_data=clients,
        ).loss
        for name in ("fedavg", "scaffold")
    )
    assert scaffold < 0.95 * fedavg


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "algorithm=scaffold",
        "algorithm=scaffold dp=dp_sgd",
        "algorithm=scaffold dp.trust=central dp.adaptive.enabled=true",
        "algorithm=scaffold dp=post_training_gaussian dp.clip_scope=per_layer",
        "algorithm=median",
        "algorithm=custom algorithm._target_=fednova.FedNova +algorithm.typical_steps=2",
    ],
)
def test_state_survives_a_resume(tmp_path, monkeypatch, overrides):
    monkeypatch.syspath_prepend(EXAMPLES)
    overrides += " rounds=8"
    with pytest.raises(KeyboardInterrupt):
        start(tmp_path / "broken", overrides, on_round=interrupt_after(4))
    assert_same_run(resume(tmp_path / "broken"), start(tmp_path / "whole", overrides))


def test_a_resume_refuses_another_algorithm_or_other_settings(tmp_path):
    start(tmp_path, "rounds=1", algorithm=Returning(0.1))
    for other in (None, Returning(0.2)):
        with pytest.raises(ValueError, match="algorithm"):
            resume(tmp_path, "rounds=2", algorithm=other)


@pytest.mark.slow
@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_state_travels_with_flowers_messages(run, tmp_path, trust):
    clients = two_classes_each([8, 12, 20])
    given = {"model": linear(), "train_data": clients, "test_data": clients}
    settings = f"{PLAIN} algorithm=scaffold rounds=3 clients.per_round=3 dp.trust={trust}"
    on_flower = MemoryGrid(3).run(settings, tmp_path / "flower", **given)
    torch.testing.assert_close(change(on_flower), change(run(settings, **given)), rtol=0, atol=1e-6)


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("value", [1e3, 1e300, math.inf, math.nan])
@pytest.mark.parametrize("trust", ["local", "central"])
def test_no_update_moves_the_sum_by_more_than_the_bound(run, trust, value):
    given = {
        "model": linear(),
        "train_data": two_classes_each([4]),
        "test_data": two_classes_each([4]),
    }
    settings = f"{PLAIN} rounds=1 dp.trust={trust} dp.clipping_norm=0.3"
    wild, still = (change(run(settings, algorithm=Returning(v), **given)) for v in (value, 0.0))
    assert still.norm() > 0.1
    # Each value of a release is rounded to the grid of its noise.
    rounding = len(wild.flatten()) ** 0.5 * 0.3 * 0.125 * 2**-20
    assert (wild - still).norm() == pytest.approx(0.3 if math.isfinite(value) else 0, abs=rounding)


def test_an_algorithm_sees_the_same_whatever_its_clients_noise(run):
    """But for the global weights, which a server that takes no step keeps the same too."""

    def seen_with(noise):
        seen = []

        class Watching(fl_dp.Algorithm):
            def train(self, client):
                public = {k: v for k, v in vars(client).items() if not k.startswith("_")}
                update = client.state["last"] = client.train()
                seen.append(copy.deepcopy([public, update, client.clipped(update, update[:0])]))
                return update

        clients = two_classes_each([8, 8])
        settings = f"rounds=3 clients.per_round=2 server.lr=0 dp.noise_multiplier={noise}"
        run(settings, model=linear(), train_data=clients, test_data=clients, algorithm=Watching())
        return seen

    torch.testing.assert_close(seen_with(0), seen_with(5), rtol=0, atol=0)


@pytest.mark.slow
def test_under_dp_sgd_it_gets_only_the_noised_gradients_that_are_accounted(run):
    norms = []

    class Measuring(fl_dp.Algorithm):
        def train(self, client):
            return client.train(lambda gradient: norms.append(gradient.norm()) or gradient)

    given = {
        "model": linear(),
        "train_data": two_classes_each([20]),
        "test_data": two_classes_each([4]),
    }
    settings = "dp=dp_sgd rounds=1 train.batch_size=10 dp.noise_multiplier=1000"
    run(settings, algorithm=Measuring(), **given)
    assert norms == pytest.approx([100 * math.sqrt(60)] * 2, rel=0.3)
    with pytest.raises(RuntimeError, match="more than this round's 2 gradients"):
        run(settings, algorithm=Greedy(), **given)


@pytest.mark.slow
def test_buffers_go_beside_an_algorithms_own_training(run):
    class Manual(fl_dp.Algorithm):
        def train(self, client):
            weights = client.start
            for _ in range(client.steps):
                weights = weights - client.lr * client.gradient(weights)
            return weights - client.start

    model = nn.Sequential(nn.BatchNorm1d(5), linear())
    given = {
        "model": model,
        "train_data": two_classes_each([9, 12]),
        "test_data": two_classes_each([4]),
    }
    settings = f"{PLAIN} rounds=3 train.batch_size=4 clients.per_round=2"
    manual, plain = (run(settings, algorithm=a, **given).state_dict for a in (Manual(), None))
    torch.testing.assert_close(manual, plain, rtol=0, atol=1e-9)


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_robust_rules_agree_with_scipy(count):
    replies = torch.randn(count, 6, generator=torch.Generator().manual_seed(0)).double()
    assert TrimmedMean(0.2).combine(replies).numpy() == pytest.approx(
        trim_mean(replies.numpy(), 0.2)
    )
    torch.testing.assert_close(Median().combine(replies), replies.quantile(0.5, dim=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["median", "trimmed_mean algorithm.trim=0.2"])
def test_a_robust_rule_ignores_a_wild_client_and_has_only_the_servers_epsilon(run, name):
    clients = two_classes_each([8] * 5)
    clients[0].tensors[0].mul_(1e4)
    given = {"model": linear(), "train_data": clients, "test_data": two_classes_each([4])}
    settings = f"{PLAIN} rounds=1 clients.per_round=5"
    assert change(run(f"{settings} dp=none", **given)).norm() > 100
    assert change(run(f"{settings} dp=none algorithm={name}", **given)).norm() < 1
    private = run(f"{settings} algorithm={name}", **given).privacy
    assert private["public"] == private["server"]
    for refused in ("dp.trust=central", "dp.trust=distributed", "engine=batched"):
        with pytest.raises(ValueError, match=r"dp\.trust=local|engine=inprocess"):
            run(f"{settings} algorithm={name} {refused}", **given)


@pytest.mark.parametrize(
    ("overrides", "given", "cause"),
    [
        ("algorithm=trimmed_mean algorithm.trim=0.5", {}, r"algorithm\.trim"),
        ("algorithm=custom algorithm._target_=builtins.dict", {}, r"fl_dp\.Algorithm"),
        ("algorithm=scaffold engine=batched", {}, "its own training"),
        ("", {"algorithm": Returning}, "instance"),
    ],
)
def test_a_mistake_is_refused(tmp_path, overrides, given, cause):
    with pytest.raises(ValueError, match=cause):
        start(tmp_path, overrides, **given)


def test_flowers_own_doors_refuse_state_that_they_cannot_keep():
    with pytest.raises(ValueError, match="its own training"):
        fl_dp.PrivateClient.from_overrides("algorithm=scaffold", model=linear(), data=[])
    with pytest.raises(ValueError, match="its own training"):
        fl_dp.PrivateFedAvg.from_overrides("algorithm=scaffold clients.count=2", model=linear())


@pytest.mark.slow
def test_the_fednova_example_learns(tmp_path, monkeypatch, capsys):
    arguments = ["fednova.py", "rounds=4", "report=false", f"hydra.run.dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", arguments)
    runpy.run_path(str(EXAMPLES / "fednova.py"), run_name="__main__")
    assert float(capsys.readouterr().out.partition("test set: accuracy ")[2][:5]) > 0.7


def test_under_dp_sgd_an_algorithms_own_draws_do_not_show_how_many_the_model_took(run):
    class Drawing(nn.Linear):
        def forward(self, inputs):
            torch.rand(1 + int(inputs.abs().sum()))
            return super().forward(inputs)

    def draw_after_training(scale):
        drawn = []

        class Random(fl_dp.Algorithm):
            def train(self, client):
                torch.manual_seed(client.round)
                update = client.train()
                drawn.append(float(torch.rand(())))
                return update

        clients = two_classes_each([6])
        clients[0].tensors[0][0] *= scale
        given = {"train_data": clients, "test_data": two_classes_each([4]), "algorithm": Random()}
        run("dp=dp_sgd rounds=1", model=Drawing(5, 10), **given)
        return drawn

    assert draw_after_training(1) == draw_after_training(50)
