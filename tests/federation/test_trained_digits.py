"""What clipping and noise do to an `mlp` that has learnt real digits."""

import math

import numpy as np
import pytest
import torch
from federation.parts import client_for, fit, flat, update_of
from torch.utils.data import TensorDataset

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data
from fl_dp.training.models import build_model

pytestmark = pytest.mark.filterwarnings("ignore:post_training")
NO_NOISE = "dp.noise_multiplier=0 dp.laplace_scale=0"


@pytest.fixture(scope="module")
def digits():
    return load_data(DataConfig())


def holding(arrays):
    model = build_model({"name": "mlp"}, (1, 28, 28), 10, seed=0)
    if arrays:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


def accuracy(arrays, digits):
    guesses = holding(arrays)(digits.held_out.inputs).argmax(dim=1)
    return float((guesses == digits.held_out.targets).float().mean())


@pytest.fixture(scope="module")
def trained(digits):
    data = TensorDataset(digits.train.inputs, digits.train.targets)
    return fit(client_for("dp=none train.lr=0.1 train.epochs=3", holding(None), data)).arrays


@pytest.fixture
def client(digits, trained):
    """A client that goes on from the trained model, with a few digits."""
    data = TensorDataset(digits.train.inputs[::100], digits.train.targets[::100])
    return lambda overrides: client_for(f"train.lr=0.01 {overrides}", holding(trained), data)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "mechanism", ["update_gaussian", "update_laplace", "post_training_gaussian"]
)
def test_a_bound_above_the_norm_changes_nothing(client, mechanism):
    released = fit(client(f"dp={mechanism} {NO_NOISE} dp.clipping_norm=1000")).arrays
    assert np.array_equal(flat(released), flat(fit(client("dp=none")).arrays))


def test_noise_on_the_weights_destroys_the_model(client, trained, digits):
    assert accuracy(trained, digits) > 0.88
    assert 8 < np.linalg.norm(flat(trained)) < 13
    settings = "dp=post_training_gaussian dp.clipping_norm=10 dp.noise_multiplier="
    assert accuracy(fit(client(f"{settings}0")).arrays, digits) > 0.88
    assert accuracy(fit(client(f"{settings}0.5")).arrays, digits) < 0.2


@pytest.mark.parametrize("family", ["update", "post_training"])
@pytest.mark.parametrize(
    ("noise", "key", "factor"),
    [("gaussian", "noise_multiplier", 1), ("laplace", "laplace_scale", math.sqrt(2))],
)
def test_noise_is_in_proportion_to_the_bound_and_the_multiplier(client, family, noise, key, factor):
    for bound, multiplier in ((1, 0.5), (10, 0.5), (10, 0.05)):
        overrides = f"dp={family}_{noise} dp.clipping_norm={bound} dp.{key}={multiplier}"
        sender = client(overrides)
        # Two draws of noise on much the same signal.
        difference = update_of(sender, 1) - update_of(sender, 2)
        assert difference.std() / math.sqrt(2) == pytest.approx(factor * bound * multiplier, 0.02)


@pytest.mark.parametrize(("scope", "norm"), [("global", 0.01), ("per_layer", 0.01 * math.sqrt(6))])
def test_clipping_each_of_six_tensors_reaches_root_six_times_the_bound(client, scope, norm):
    settings = f"{NO_NOISE} dp.clipping_norm=0.01 dp.clip_scope={scope}"
    weights = flat(fit(client(f"dp=post_training_gaussian {settings}")).arrays)
    assert np.linalg.norm(weights) == pytest.approx(norm, rel=1e-3)
    assert np.linalg.norm(update_of(client(f"{settings} train.lr=1"))) == pytest.approx(norm, 1e-3)
