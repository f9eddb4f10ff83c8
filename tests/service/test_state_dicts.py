import copy
import math
from collections import OrderedDict, defaultdict
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import kurtosis
from torch.testing import assert_close

from fl_dp.service import add_gaussian_noise, add_laplace_noise, apply_dp_mechanism, clip_state_dict

MECHANISMS = ["update", "update_laplace", "gaussian", "laplace"]


def block(mechanism, noise, **parameters):
    parameters = {"noise_multiplier": noise, "laplace_scale": noise} | parameters
    return {"enabled": True, "mechanism": mechanism, "parameters": parameters}


def awkward_state():
    tied = torch.randn(3, 4)
    return OrderedDict(
        first=tied,
        second=tied.detach(),
        scalar=torch.tensor(0.3),
        half=torch.randn(50).half(),
        brain=torch.randn(50).bfloat16(),
        double=torch.randn(4, 2, dtype=torch.float64).T,
        parameter=torch.nn.Parameter(torch.randn(2)),
        empty=torch.empty(0),
        counter=torch.tensor(7),
        mask=torch.tensor([True, False]),
        note=["text"],
    )


def same(left, right):
    return torch.equal(left, right) if isinstance(left, torch.Tensor) else left == right


def assert_noise(noise, scale, laplace):
    """Secure noise has no seed, so the margins are over seven standard errors at 200,000 draws."""
    assert float(noise.mean()) == pytest.approx(0, abs=0.03 * scale)
    assert float(noise.std()) == pytest.approx(scale * (math.sqrt(2) if laplace else 1), rel=0.02)
    assert kurtosis(noise.numpy()) == pytest.approx(3 if laplace else 0, abs=0.9)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_every_float_is_noised_once_and_the_inputs_are_left_alone(mechanism):
    trained, reference = awkward_state(), awkward_state() | {"counter": torch.tensor(0)}
    before = copy.deepcopy((trained, reference))
    result = apply_dp_mechanism(trained, block(mechanism, 1.0, clipping_norm=100), reference)
    assert type(result) is OrderedDict and list(result) == list(trained)
    for name, value in trained.items():
        assert same(result[name], value) == (name in ("empty", "counter", "mask", "note"))
        assert result[name] is not value
        assert same(value, before[0][name]) and same(reference[name], before[1][name])
        if name != "note":
            assert (result[name].dtype, result[name].shape) == (value.dtype, value.shape)
    assert torch.equal(result["first"], result["second"])


@pytest.mark.parametrize("settings", [{}, *(block(m, 0, clipping_norm=1e6) for m in MECHANISMS)])
def test_without_noise_or_clipping_the_weights_come_back_exactly(settings):
    trained = awkward_state()
    result = apply_dp_mechanism(trained, settings, awkward_state())
    assert all(same(result[name], trained[name]) for name in trained)
    assert result["first"].data_ptr() != trained["first"].data_ptr()


@pytest.mark.parametrize("kind", [dict, MappingProxyType, lambda d: defaultdict(list, d)])
def test_the_mapping_type_is_kept(kind):
    state = kind({"weight": torch.ones(2)})
    assert type(apply_dp_mechanism(state, block("gaussian", 1))) is type(state)


@pytest.mark.parametrize(
    ("mechanism", "scope", "expected"),
    [
        ("update", "global", [1 + 2 / 5, 1 + 2 / 5 * 4 / 3]),
        ("update_laplace", "global", [1 + 2 / 7, 1 + 2 / 7 * 4 / 3]),
        ("update", "per_layer", [1 + 2 / 3, 1 + 2 / 3]),
        ("gaussian", "global", [2 / 3 * 4 / 41**0.5, 2 / 3 * 5 / 41**0.5]),
        ("laplace", "global", [2 / 3 * 4 / 41**0.5, 2 / 3 * 5 / 41**0.5]),
    ],
)
def test_each_mechanism_clips_its_own_quantity_and_a_tied_tensor_counts_once(
    mechanism, scope, expected
):
    tied = torch.tensor([4.0])
    trained = {"a": tied, "again": tied, "b": torch.tensor(5.0)}
    reference = {name: torch.ones_like(value) for name, value in trained.items()}
    settings = block(mechanism, 0, clipping_norm=2 / 3, clip_scope=scope)
    result = apply_dp_mechanism(trained, settings, reference)
    assert [float(result["a"]), float(result["b"])] == pytest.approx(expected)


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("value", [0, math.nan])
def test_the_noise_has_its_scale_even_on_a_zero_or_broken_update(mechanism, value):
    settings = block(mechanism, 0.5, clipping_norm=3, laplace_scale=0.2)
    trained, reference = ({"w": torch.full((200_000,), float(v))} for v in (value, 0))
    noise = apply_dp_mechanism(trained, settings, reference)["w"]
    assert_noise(noise, 0.6 if "laplace" in mechanism else 1.5, "laplace" in mechanism)


def test_seeding_torch_does_not_repeat_the_noise():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(apply_dp_mechanism({"w": torch.zeros(9)}, block("gaussian", 1))["w"])
    assert not torch.equal(*draws)


@pytest.mark.parametrize(
    ("trained", "reference", "named"),
    [
        ({"w": torch.ones(2)}, None, "reference_state_dict"),
        ({"w": torch.ones(2)}, {"v": torch.ones(2)}, "no tensor w"),
        ({"w": torch.ones(2)}, {"w": torch.ones(1)}, "no tensor w"),
        ({"w": torch.ones(2)}, {"w": torch.ones(2) / 0}, "infinity in w"),
        ({"w": torch.ones(2, dtype=torch.cfloat)}, {}, "w is not a real"),
        ({"w": torch.ones(2).to_sparse()}, {}, "w is not a real"),
        ({"model": {"w": torch.ones(2)}}, {}, "model holds tensors"),
        (torch.nn.Linear(1, 1), {}, "not a Linear"),
    ],
)
def test_what_cannot_be_privatised_is_refused(trained, reference, named):
    with pytest.raises(ValueError, match=named):
        apply_dp_mechanism(trained, block("update", 1), reference)


def test_clipping_alone_is_per_layer_by_default():
    state = {"a": torch.tensor([3.0, 4.0]), "b": torch.tensor(0.5), "n": torch.tensor(9)}
    assert_close(clip_state_dict(state, 1), state | {"a": torch.tensor([0.6, 0.8])})
    factor = 1 / math.hypot(5, 0.5)
    scaled = {"a": state["a"] * factor, "b": state["b"] * factor}
    assert_close(clip_state_dict(state, 1, "global"), state | scaled)
    assert_close(clip_state_dict({"a": torch.tensor([3e38])}, 2), {"a": torch.tensor([2.0])})
    assert_close(clip_state_dict({"n": state["n"]}, 1), {"n": state["n"]})
    with pytest.raises(ValueError, match="clipping_norm"):
        clip_state_dict(state, math.nan)


@pytest.mark.parametrize("add", [add_gaussian_noise, add_laplace_noise])
def test_noise_alone(add):
    weights = torch.ones(200_000)
    assert_noise(add(weights, 2) - weights, 2, add is add_laplace_noise)
    assert torch.equal(add(weights, 0), torch.ones(200_000))
    assert add(torch.tensor(7), 5) == 7
    assert add({"w": torch.tensor(1.0)}, 5)["w"] != 1
    for scale in (-1, math.nan, math.inf, "1", None):
        with pytest.raises(ValueError, match=r"sigma=|scale="):
            add(weights, scale)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bound", [1e-9, 1e-6, 3e-6, 1.0])
def test_a_narrow_type_cannot_round_a_clipped_tensor_past_the_bound(dtype, bound):
    clipped = clip_state_dict({"weight": torch.ones(1000, dtype=dtype)}, bound)["weight"]
    assert clipped.dtype == dtype and clipped.double().norm() <= bound


STEPS = {
    "mechanism": lambda state, start: apply_dp_mechanism(state, block("update", 0.01), start),
    "clip": lambda state, start: clip_state_dict(state, 1),
    "gaussian": lambda state, start: add_gaussian_noise(state, 100),
    "laplace": lambda state, start: add_laplace_noise(state, 100),
}


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
def test_numpys_floats_are_clipped_and_noised_as_tensors_are(step, dtype):
    def state(value):
        array = np.full((40, 50), value, dtype)
        floats = {"w": array, "tied": array, "back": array[::-1, :3], "scalar": array[0, 0]}
        return floats | {"0-d": np.array(value, dtype), "count": np.arange(3)}

    trained = state(64)
    result = STEPS[step](trained, state(0))
    for name, value in state(64).items():
        assert np.array_equal(trained[name], value) and type(result[name]) is type(value)
        assert (result[name].dtype, result[name].shape) == (value.dtype, value.shape)
    assert np.array_equal(result["w"], result["tied"]) and result["count"].tolist() == [0, 1, 2]
    assert (result["w"] == 64).mean() < 0.01 and (result["back"] == 64).mean() < 0.1
    assert (result["scalar"], result["0-d"]) != (64, 64)
    if step in ("mechanism", "clip"):
        assert np.linalg.norm(result["w"].astype(float)) < (1 if step == "clip" else 1.2)


def test_an_array_alone_is_noised():
    assert add_gaussian_noise(np.zeros(100_000), 2).std() == pytest.approx(2, rel=0.02)


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "value",
    [
        0.5,
        1j,
        [[0.5]],
        (np.ones(2),),
        [torch.ones(2)],
        {"deep": {"er": [np.float32(1)]}},
        {0.5},
        np.ones(2, complex),
        np.ones(2, np.longdouble),
        np.ones(2, object),
        np.ones(2, [("x", "f4")]),
        np.ma.ones(2),
        pd.Series([0.5]),
        torch.nn.Linear(1, 1),
    ],
)
def test_floats_that_cannot_be_noised_are_refused(step, value):
    with pytest.raises(ValueError, match=r"^odd .*no noise"):
        STEPS[step]({"w": torch.ones(2), "odd": value}, {"w": torch.ones(2), "odd": 0.0})


def test_what_holds_no_private_float_passes():
    state = {"w": torch.ones(2), "lr": 0.5, "about": {"shape": [2, (3, None)], "name": "a"}}
    result = apply_dp_mechanism(state, block("update", 1), state)
    assert (result["lr"], result["about"]) == (0.5, state["about"])
    assert apply_dp_mechanism({"w": [0.5]}, {"enabled": False}) == {"w": [0.5]}
