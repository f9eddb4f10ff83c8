"""BatchNorm's running statistics under the mod."""

import numpy as np
import pytest
import torch
from flower.app.flower_app import PLAIN, SEEDED, Nodes, app_with, arrays_in, record, replying
from flower.app.older_app import client_app, fitting, serve
from flower.app.test_older_api import LABELS, PIXELS, weights_of
from flwr.app import ArrayRecord
from torch import nn

import fl_dp
from fl_dp.training.layout import Layout

FOUR = f"{SEEDED} {PLAIN} clients.count=4 clients.per_round=4"


def layer(values=8):
    return {
        "w": np.zeros(4, np.float32),
        "bn.running_mean": np.zeros(values, np.float32),
        "bn.running_var": np.ones(values, np.float32),
    }


def after(overrides, change, initial):
    def handler(message, context):
        arrays = arrays_in(message.content["arrays"])
        return replying(message, arrays | change(arrays))

    overrides = f"{FOUR} {overrides}"
    nodes = Nodes([app_with(overrides, handler)] * 4)
    strategy = fl_dp.PrivateStrategy(overrides)
    return arrays_in(strategy.start(nodes, record(**initial), 1).arrays)


def network(arrays=None):
    model = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))
    if arrays:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


def training(part):
    def fit(arrays):
        model = network(arrays)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for rows in torch.arange(300 + part, len(LABELS), 4).chunk(6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(100 * PIXELS[rows]), LABELS[rows]).backward()
            optimizer.step()
        return weights_of(model)

    return fitting(fit)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["named", "list", "older", "older_in_floats"])
def test_a_model_with_large_statistics_learns_and_works_in_eval_mode(server):
    overrides = f"{FOUR} dp.noise_multiplier=0.01"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = network()
    nodes = Nodes([client_app(overrides, training(part)) for part in range(4)])
    if server.startswith("older"):
        settings = {"fraction_evaluate": 0, "inplace": server == "older"}
        arrays = serve(nodes, 10, weights_of(model), **settings)[-1]
    else:
        initial = ArrayRecord(model.state_dict() if server == "named" else weights_of(model))
        arrays = fl_dp.PrivateStrategy(overrides).start(nodes, initial, 10).arrays
        arrays = arrays.to_numpy_ndarrays()
    found = network(arrays).eval()(100 * PIXELS[:300]).argmax(1)
    assert (found == LABELS[:300]).float().mean() > 0.8


@pytest.mark.parametrize(
    ("settings", "step", "kept"),
    [
        ("", 0.4, 0.4),
        ("", 0.5, 0.5 / 1.25**0.5),
        ("", 1000, 0.5 / 1.25**0.5),
        ("dp.trust=central clients.sampling=cyclic", 1000, 0.5 / 1.25**0.5),
        ("dp.clip_scope=per_layer", 1000, 0.5),
        ("dp=update_laplace dp.laplace_scale=0", 1000, 0.25 / 1.5),
    ],
)
def test_neither_the_statistics_nor_the_weights_crowd_out_the_other(settings, step, kept):
    def change(arrays):
        return {name: array + (step if name == "w" else 1e6) for name, array in arrays.items()}

    found = after(f"dp.noise_multiplier=0 {settings}", change, layer())
    assert found["w"] == pytest.approx(kept, rel=1e-5)
    assert found["bn.running_mean"].min() > 0.02 and found["bn.running_var"].min() > 1.02


def test_a_node_sends_its_statistics_with_the_full_noise():
    overrides = f"{FOUR} dp.noise_multiplier=2 dp.clipping_norm=3"
    nodes = Nodes([client_app(overrides, fitting(list))] * 4)
    fl_dp.PrivateStrategy(overrides).start(nodes, record(**layer(10_000)), 1)
    sent = arrays_in(nodes.replies[-1].content["arrays"])
    for name in ("bn.running_mean", "bn.running_var"):
        assert sent[name].std() == pytest.approx(6, rel=0.03)


def test_flowers_own_strategy_gets_no_negative_variance():
    nodes = Nodes([client_app(f"{FOUR} dp.noise_multiplier=9", fitting(list))] * 4)
    arrays = serve(nodes, 2, weights_of(network()), fraction_evaluate=0)[-1]
    assert network(arrays)[1].running_var.min() > 0 > network(arrays)[1].running_mean.min()


def test_frozen_statistics_keep_the_servers_values():
    def change(arrays):
        return {name: array + 0.125 for name, array in arrays.items()}

    found = after("""dp.noise_multiplier=0 'finetune.freeze=["*_var"]'""", change, layer())
    assert [array[0] for array in found.values()] == pytest.approx([0.125, 0.125, 1])


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)],
        [nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False), nn.PReLU()],
        [nn.Linear(3, 4), nn.LayerNorm(4), nn.LayerNorm(4), nn.ParameterList([torch.tensor(1.0)])],
        [nn.Linear(3, 4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4, track_running_stats=False)],
    ],
)
def test_in_a_list_just_the_statistics_that_names_would_show_are_found(layers):
    model = nn.Sequential(*layers)
    arrays, names = weights_of(model), list(model.state_dict())
    for given in (names, [str(place) for place in range(len(names))]):
        slots = Layout.of_arrays(given, arrays).slots
        found = {names[slot.entries[0]]: slot.statistic for slot in slots if slot.is_buffer}
        assert found == {name: name.partition(".")[2] for name in names if "running" in name}


@pytest.mark.parametrize("shared", [(0, 1, 7, 8), (0, 1, 2, 3, 7, 8)], ids=["layer", "statistics"])
def test_a_list_may_leave_out_batch_norm_as_fedbn_does(shared):
    start = weights_of(network())
    fit = fitting(lambda arrays: [arrays[place] + 0.001 for place in shared])
    found = serve(
        Nodes([client_app(f"{FOUR} dp.noise_multiplier=0", fit)] * 4), 1, start, fraction_evaluate=0
    )
    assert tuple(n for n, old in enumerate(start) if not np.allclose(found[-1][n], old)) == shared
