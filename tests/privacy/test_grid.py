"""Every noised value is a multiple of a public step, so its low bits show nothing."""

import math

import numpy as np
import pytest
import torch
from federation.parts import Steered, pull, towards
from flower.app.flower_app import adding, app_with, context_of, request
from privacy.plans import plan_for

import fl_dp
from fl_dp import service
from fl_dp.privacy.mechanism import Curator, NoisySum, privatise

SIZE = 2000


def assert_on_the_grid_of(scale, values):
    """On it, and on no coarser one."""
    steps = np.asarray(values, float) / 2.0 ** (math.floor(math.log2(scale)) - 20)
    assert (steps == steps.round()).all()
    assert 0.4 < (steps % 2).mean() < 0.6


def update(size):
    return torch.from_numpy(np.random.default_rng(0).normal(size=SIZE) * size)


@pytest.mark.parametrize("size", [0, 1e-300, 0.02, 1e6])
@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"noise_multiplier": 100},
        {"noise_multiplier": 0.003, "clipping_norm": 1e-6},
        {"noise_multiplier": 2, "trust": "distributed"},
        {"noise_multiplier": 2, "mechanism": "post_training_gaussian"},
        {"laplace_scale": 3, "mechanism": "update_laplace"},
    ],
)
def test_a_clients_release_lies_on_it_whatever_the_update(settings, secret, size):
    plan = plan_for([1] * 3, (SIZE,), secure_rng=secret, **settings)
    release = privatise(plan, update(0), update(size), plan.stream("noise", 0, 1))
    assert_on_the_grid_of(plan.client_noise, release.weights)


def test_so_does_a_step_of_dp_sgd():
    plan = plan_for([9], (SIZE,), mechanism="dp_sgd", noise_multiplier=1.5)
    step = NoisySum(plan)
    step.add(update(0.01))
    assert_on_the_grid_of(1.5, step.release(plan.client_noise, [plan.stream("noise", 0, 1)]))


@pytest.mark.parametrize("bands", [1, 2])
def test_so_does_a_servers_sum(bands):
    cyclic = {"sampling": "cyclic"}
    settings = {"trust": "central", "noise_multiplier": 3, "bands": bands, "clients": cyclic}
    curator = Curator(plan_for([1] * 4, (SIZE,), rounds=2, per_round=2, **settings))
    for number in (1, 2):
        assert_on_the_grid_of(3, 2 * curator.noised_mean(update(0.01), number))


@pytest.mark.parametrize("size", [0, 0.02])
def test_so_does_what_a_mod_sends_to_a_server_that_chose_float64(size):
    app = app_with("dp.noise_multiplier=100", adding(update(size).numpy()))
    reply = app(request({"w": np.zeros(SIZE)}), context_of(1))
    assert_on_the_grid_of(100, reply.content["arrays"]["w"].numpy())


@pytest.mark.parametrize("add", [service.add_gaussian_noise, service.add_laplace_noise])
def test_so_does_the_noise_of_the_service(add):
    assert_on_the_grid_of(0.3, add({"w": update(0.02)}, 0.3)["w"])


def test_zero_noise_rounds_nothing():
    step = update(1e-9).float()
    client = fl_dp.PrivateClient.from_overrides(
        "dp.noise_multiplier=0 train.lr=1", model=Steered(SIZE), data=towards(step), loss=pull
    )
    assert np.array_equal(client.fit(client.get_parameters({}), {"round": 1})[0][0], step)
