"""What leaves a client, and what never does."""

import copy
import math

import numpy as np
import pytest
import torch
from federation.parts import (
    Federation,
    Steered,
    built,
    classifier,
    client_for,
    fit,
    flat,
    labelled,
    pull,
    towards,
    update_of,
)
from torch import nn

from fl_dp import PrivateClient

LOCAL = ["update_gaussian", "update_laplace", "post_training_gaussian", "post_training_laplace"]
pytestmark = pytest.mark.filterwarnings("ignore:post_training")


def test_a_client_in_a_few_lines():
    data = [(torch.ones(100), 3)]
    client = PrivateClient.from_overrides(
        "dp.noise_multiplier=2", model=nn.Linear(100, 50), data=data
    )
    start = client.get_parameters({})
    arrays, weight, metrics = client.fit(start, {"round": 1})
    assert (arrays[0] - start[0]).std() == pytest.approx(2, rel=0.05)
    assert (weight, metrics) == (1, {})


@pytest.mark.parametrize(
    ("mechanism", "expected"),
    [
        ("update_gaussian", [1 + 1.2, 1.6]),
        ("update_laplace", [1 + 6 / 7, 8 / 7]),
        ("post_training_gaussian", [math.sqrt(2)] * 2),
        ("post_training_laplace", [math.sqrt(2)] * 2),
        ("none", [4, 4]),
    ],
)
def test_each_mechanism_clips_what_it_says(mechanism, expected):
    overrides = (
        f"dp={mechanism} dp.noise_multiplier=0 dp.laplace_scale=0 dp.clipping_norm=2 train.lr=1"
    )
    client = client_for(overrides, Steered(2), towards([3, 4]), loss=pull)
    assert client.fit([np.float32([1, 0])], {"round": 1})[0][0] == pytest.approx(expected)


@pytest.mark.parametrize("mechanism", LOCAL)
def test_bad_or_missing_data_looks_like_a_zero_update(mechanism):
    def reply(data):
        return fit(client_for(f"dp={mechanism} dp.laplace_scale=1", Steered(3), data, loss=pull))

    zero = reply(towards([0, 0, 0]))
    assert zero.arrays[0].all()
    for data in (towards([math.nan, 1, 1]), towards([math.inf, 1, 1]), []):
        arrays, weight, metrics = reply(data)
        assert np.array_equal(arrays, zero.arrays)
        assert (weight, metrics) == (1, {})


def test_a_run_warns_of_non_finite_updates_and_charges_for_them(run):
    settings = "clients.count=2 clients.per_round=2 rounds=1 dp.noise_multiplier=1"
    data = {"train_data": labelled(6), "test_data": labelled(3)}
    result = run(settings, model=classifier(), loss=lambda out, _: out.sum() * math.nan, **data)
    assert any("NaN" in warning for warning in result.warnings)
    assert result.privacy["server"]["epsilon"] == pytest.approx(9.997256)
    assert result.seeded_noise
    assert any("can subtract it" in caveat for caveat in result.caveats)


class Awkward(nn.Module):
    """Every kind of tensor, and each of them learns something from the data."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.first, self.tied, self.frozen = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.tensor(0.0))

    def forward(self, inputs):
        self.total += inputs.sum()
        self.frozen.weight.data += inputs.mean() / 100
        return self.scale * self.norm(self.frozen(self.tied(self.first(inputs))))


KEPT = ["frozen.weight", "norm.num_batches_tracked"]


def changes(overrides, data):
    model = built(Awkward)
    client = client_for(overrides, model, data)
    pairs = zip(model.state_dict(), fit(client).arrays, client.get_parameters({}), strict=True)
    return {name: after - before for name, after, before in pairs}


def test_every_float_that_can_change_is_clipped_once():
    changed = changes("dp.noise_multiplier=0 dp.clipping_norm=0.1 train.batch_size=3", labelled(9))
    assert [name for name, change in changed.items() if not change.any()] == KEPT
    assert np.array_equal(changed.pop("tied.weight"), changed["first.weight"])
    assert np.linalg.norm(flat(changed.values())) == pytest.approx(0.1, rel=1e-4)


def test_every_float_that_can_change_is_noised_once():
    changed = changes("dp.noise_multiplier=1", [])
    assert [name for name, change in changed.items() if not change.all()] == KEPT
    assert np.array_equal(changed["tied.weight"], changed["first.weight"])


def test_noise_leaves_no_negative_variance_in_the_global_model():
    model = nn.BatchNorm1d(50)
    federation = Federation("dp.noise_multiplier=10", model, [labelled(4, shape=(50,))])
    federation.step()
    variance = list(model.state_dict()).index("running_var")
    assert (
        federation.replies[0].arrays[variance].min()
        < 0
        < federation.strategy.arrays[variance].min()
    )


@pytest.mark.parametrize("overrides", ["", "dp.trust=central", "budget.max_releases=1"])
def test_only_the_release_depends_on_the_data(overrides):
    client = client_for(overrides, data=labelled(7), client_id=2)
    before = client.get_parameters({})
    assert fit(client)[1:] == (1, {})
    assert np.array_equal(flat(client.get_parameters({})), flat(before))
    assert client.get_properties({}) == {"client_id": 2}
    assert client.evaluate(before, {}) == (0.0, 0, {})


def failing(outputs, labels):
    raise ValueError("the record of a patient")


def test_a_simulated_client_raises_the_cause():
    with pytest.raises(ValueError, match="the record of a patient"):
        fit(client_for("", loss=failing))


@pytest.mark.parametrize("mechanism", ["update_gaussian", "post_training_gaussian"])
def test_a_server_cannot_change_a_fixed_bound(mechanism):
    client = client_for(f"dp={mechanism} train.lr=100")
    assert np.array_equal(flat(fit(client, clipping_norm=1e6).arrays), flat(fit(client).arrays))


@pytest.mark.parametrize(
    ("config", "message"),
    [({}, "needs the round"), ({"round": 1, "plan": "other"}, "planned another")],
)
def test_a_request_that_would_make_epsilon_wrong_is_refused(config, message):
    client = client_for("")
    with pytest.raises(ValueError, match=message):
        client.fit(client.get_parameters({}), config)


@pytest.mark.parametrize("mechanism", LOCAL[2:])
def test_post_training_mechanisms_warn_by_name(mechanism):
    words = f"{mechanism} is experimental.*no formal privacy guarantee.*update_gaussian"
    with pytest.warns(UserWarning, match=words):
        client_for(f"dp={mechanism} dp.laplace_scale=1")


@pytest.mark.parametrize("proximal_mu", [0, 0.7])
@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        ("", lambda weights: torch.optim.SGD(weights, 0.1)),
        ("train.momentum=0.8", lambda weights: torch.optim.SGD(weights, 0.1, 0.8)),
        ("train.optimizer=adam", lambda weights: torch.optim.Adam(weights, 0.1)),
    ],
    ids=["sgd", "momentum", "adam"],
)
def test_local_training_matches_torch(overrides, make, proximal_mu):
    start, data = classifier().requires_grad_(True), labelled(8)
    model = copy.deepcopy(start)
    inputs, labels = torch.utils.data.default_collate(data)
    optimizer = make(model.parameters())
    for _ in range(5):
        pairs = list(zip(model.parameters(), start.parameters(), strict=True))
        drift = sum((new - old.detach()).square().sum() for new, old in pairs)
        optimizer.zero_grad()
        (nn.functional.cross_entropy(model(inputs), labels) + proximal_mu / 2 * drift).backward()
        optimizer.step()
    settings = f"dp=none train.lr=0.1 train.epochs=5 train.proximal_mu={proximal_mu} {overrides}"
    expected = flat((new - old).detach().numpy() for new, old in pairs)
    assert update_of(client_for(settings, start, data)) == pytest.approx(expected, abs=1e-5)
