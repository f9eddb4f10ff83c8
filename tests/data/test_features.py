import sys

import pytest
import torch
from torch import nn

from fl_dp.base.errors import InputError
from fl_dp.data.examples import Data, Examples
from fl_dp.data.images.features import PRETRAINING_CAVEAT, with_features

CPU = torch.device("cpu")
SCATTERING = {"name": "scattering"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "fl-dp" / "features"


@pytest.fixture
def custom(monkeypatch):
    """Settings for the network that a factory makes."""

    def settings(factory, **arguments):
        monkeypatch.setitem(sys.modules, "users_file", type(sys)("users_file"))
        sys.modules["users_file"].make = factory
        return {"_target_": "users_file.make", **arguments}

    return settings


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Counts(nn.Module):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return inputs + self.calls


def data_of(inputs):
    examples = Examples(inputs, torch.arange(len(inputs)) % 2)
    return Data(examples[2:], examples[:2], ("a", "b"), caveats=("Earlier.",))


def random_data(*shape):
    return data_of(torch.rand(9, *shape, generator=torch.Generator().manual_seed(1)))


def test_none_changes_nothing(cache):
    data = random_data(3)
    assert with_features(data, {"name": "none"}, CPU) is data
    assert not cache.exists()


def test_scattering_of_colour_images_keeps_all_but_the_inputs():
    data = random_data(3, 8, 12)
    features = with_features(data, SCATTERING, CPU)
    assert features.train.inputs.shape == (7, 243, 2, 3)
    assert features.held_out.inputs.shape == (2, 243, 2, 3)
    assert torch.equal(features.train.targets, data.train.targets)
    assert features.caveats == data.caveats


@pytest.mark.parametrize("shape", [(20,), (8, 8), (1, 3, 8)])
def test_scattering_refuses_what_is_not_an_image(shape):
    with pytest.raises(InputError, match="features=scattering needs images"):
        with_features(random_data(*shape), SCATTERING, CPU)


def test_changing_one_example_changes_only_its_features():
    data = random_data(1, 8, 8)
    before = with_features(data, SCATTERING, CPU).train.inputs
    data.train.inputs[3, 0, 0, 0] = 50
    after = with_features(data, SCATTERING, CPU).train.inputs
    assert (before != after).flatten(1).any(1).nonzero().flatten().tolist() == [3]


def test_progress_shows_on_stderr_and_only_while_computing(capsys):
    first = with_features(random_data(1, 8, 8), SCATTERING, CPU)
    assert capsys.readouterr() == (
        "",
        "Computing training features: 0%\nComputing test features: 0%\n",
    )
    second = with_features(random_data(1, 8, 8), SCATTERING, CPU)
    assert capsys.readouterr() == ("", "")
    assert torch.equal(first.train.inputs, second.train.inputs)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with_features(random_data(1, 8, 8), SCATTERING, CPU)
    assert "━" in capsys.readouterr().err


def test_custom_runs_frozen_and_adds_its_caveat(custom):
    network = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout())
    data = random_data(3)
    features = with_features(data, custom(lambda: network), CPU)
    torch.testing.assert_close(features.train.inputs, network.eval()(data.train.inputs))
    assert not features.train.inputs.requires_grad
    assert network[1].num_batches_tracked == 0
    assert features.caveats == ("Earlier.", PRETRAINING_CAVEAT)


@pytest.mark.parametrize("factory", [lambda: nn.Linear(3, 5), lambda: nn.LazyLinear(5)])
def test_random_weights_are_the_same_each_time_and_leave_the_generator_alone(custom, factory):
    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(with_features(random_data(3), custom(factory), CPU).train.inputs)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("network", "fault"),
    [
        (nn.BatchNorm1d(3, track_running_stats=False), "rest of its batch"),
        (Applies(lambda x: x / x.max()), "rest of its batch"),
        (Applies(lambda x: x - x.min()), "rest of its batch"),
        (Applies(lambda x: x + 1e-6 * x.mean()), "rest of its batch"),
        (Applies(lambda x: x.cumsum(0)), "rest of its batch"),
        (Applies(lambda x: x.flip(0)), "rest of its batch"),
        (Applies(lambda x: x / len(x)), "rest of its batch"),
        (Applies(lambda x: x + torch.arange(len(x))[:, None]), "rest of its batch"),
        (Applies(nn.functional.dropout), "different features for the same input"),
        (Counts(), "different features for the same input"),
        (Applies(lambda x: (x, x)), "returned tuple"),
        (Applies(lambda x: x[:1]), r"returned \(1, 3\)"),
        (Applies(lambda x: x / 0), "NaN or infinite"),
        (nn.Linear(4, 2), r"failed on a batch of shape \(4, 3\)"),
    ],
)
def test_unfit_networks_are_refused_before_they_see_data(custom, cache, network, fault):
    with pytest.raises(InputError, match=f"features._target_=users_file.make .*{fault}"):
        with_features(random_data(3), custom(lambda: network), CPU)
    assert not cache.exists()


def test_features_that_are_not_finite_are_refused_and_not_kept(custom, cache):
    with pytest.raises(InputError, match="training examples 0 to 2"):
        with_features(data_of(-torch.ones(5, 3)), custom(lambda: Applies(torch.sqrt)), CPU)
    assert [path.suffix for path in cache.iterdir()] in ([], [".lock"])


def test_edited_code_misses_the_cache(custom):
    data = data_of(torch.linspace(-2, 2, 15).view(5, 3))
    for function in (torch.clone, torch.relu, torch.abs):
        features = with_features(data, custom(lambda f=function: Applies(f)), CPU)
        assert torch.equal(features.train.inputs, function(data.train.inputs))


def test_weights_that_the_probe_does_not_reach_miss_the_cache(custom):
    network, data = nn.Embedding(10, 2), data_of(torch.full((5, 3), 9))
    for value in (1.0, 2.0):
        network.weight.data[9] = value
        features = with_features(data, custom(lambda: network), CPU)
        assert features.train.inputs.unique().tolist() == [value]


def test_settings_that_the_probe_does_not_reach_miss_the_cache(custom):
    data = data_of(torch.full((5, 3), 1e6))
    for top in (1e4, 1e5):
        settings = custom(lambda top: nn.Hardtanh(-top, top), top=top)
        assert with_features(data, settings, CPU).train.inputs.unique().tolist() == [top]


def test_a_network_that_works_in_place_leaves_the_data_alone(custom):
    data = random_data(3)
    with_features(data, custom(lambda: Applies(lambda x: x.mul_(2))), CPU)
    assert torch.equal(data.train.inputs, random_data(3).train.inputs)


def test_float64_inputs_suit_a_float32_network(custom):
    data = data_of(torch.ones(5, 3, dtype=torch.float64))
    features = with_features(data, custom(lambda: nn.Linear(3, 2)), CPU)
    assert features.train.inputs.dtype == torch.float32
