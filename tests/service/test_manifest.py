import math
from types import SimpleNamespace

import pytest
import torch

from fl_dp.service import apply_dp_mechanism, resolve_dp_config

OFF = {"enabled": False, "mode": "disabled", "mechanism": "none", "parameters": {}}


def resolve(block):
    return resolve_dp_config(SimpleNamespace(get_manifest_key={"dp": block}.get))


def enabled(mechanism="update", **parameters):
    return {"enabled": True, "mechanism": mechanism, "parameters": parameters}


def test_dp_is_off_without_a_runtime_or_a_block():
    assert resolve_dp_config() == OFF
    assert resolve_dp_config(SimpleNamespace(get_manifest_key={}.get)) == OFF


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "block",
    [{}, OFF, {"enabled": False}, {"enabled": False, "mode": "afterTraining"}]
    + [{"mode": mode} for mode in ("disabled", " None ", "OFF", "false", False)],
)
def test_blocks_that_turn_dp_off(block):
    assert resolve(block) == OFF


@pytest.mark.parametrize(
    "block",
    [{"enabled": True}, {"enabled": True, "mode": "disabled"}]
    + [{"mode": mode} for mode in ("afterTraining", "after_training", " AFTER-TRAINING ")],
)
def test_blocks_that_turn_dp_on_get_the_defaults(block):
    assert resolve(block) == {
        "enabled": True,
        "mode": "afterTraining",
        "mechanism": "post_training_gaussian",
        "parameters": {"clipping_norm": 1.0, "noise_multiplier": 0.5, "clip_scope": "global"},
    }


@pytest.mark.parametrize(
    ("name", "mechanism"),
    [
        ("gaussian", "post_training_gaussian"),
        (" Laplace", "post_training_laplace"),
        ("UPDATE", "update_gaussian"),
        ("update-laplace ", "update_laplace"),
        ("Post-Training_Gaussian", "post_training_gaussian"),
    ],
)
def test_names_aliases_and_the_warning_on_each_call(name, mechanism, capsys):
    block = enabled(name, laplace_scale=2, noise_multiplier=3, clip_scope=" Per-Layer")
    resolved = resolve(block)
    assert resolved["mechanism"] == mechanism
    assert resolved["parameters"] == {
        "clipping_norm": 1,
        "noise_multiplier": 3,
        "laplace_scale": 2,
        "clip_scope": "per_layer",
    }
    assert resolve(resolved) == resolved
    printed = capsys.readouterr()
    assert not printed.err
    for words in (mechanism, "experimental", "no formal privacy guarantee", "update_gaussian"):
        assert printed.out.count(words) == (2 if mechanism.startswith("post") else 0)


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    ("block", "named"),
    [
        (None, "dp=None"),
        (True, "dp=True"),
        ([], "dp="),
        ({"mode": "duringTraining"}, "dp.mode"),
        ({"mode": None}, "dp.mode"),
        ({"mode": True}, "dp.mode"),
        ({"enabled": False, "mode": "on"}, "dp.mode"),
        ({"mechanism": "update"}, "dp.enabled"),
        ({"enabled": "true"}, "dp.enabled"),
        ({"enabled": 0}, "dp.enabled"),
        ({"enabled": None, "mode": "afterTraining"}, "dp.enabled"),
        ({"enable": True, "mode": "off"}, "dp.enable "),
        ({"enabled": True, "clipping_norm": 1}, "dp.clipping_norm"),
        ({"enabled": True, "parameters": None}, "dp.parameters"),
        (enabled("none"), "dp.mechanism"),
        (enabled("dp_sgd"), "update_gaussian, update_laplace, post_training_gaussian, post_"),
        (enabled("laplace", noise_multiplier=1), "laplace_scale"),
        (enabled("update_laplace"), "laplace_scale"),
        (enabled(sigma=1), "dp.parameters.sigma"),
        (enabled(secure_rng=False), "dp.parameters.secure_rng"),
        (enabled(clip_scope="layer"), "clip_scope"),
        (enabled(clipping_norm=0), "clipping_norm"),
        (enabled(clipping_norm=1e20, noise_multiplier=1e20), "noise_multiplier"),
        (enabled(noise_multiplier=None), "noise_multiplier"),
    ]
    + [
        (enabled(**{key: value}), f"dp.parameters.{key}")
        for key in ("clipping_norm", "noise_multiplier", "laplace_scale")
        for value in (-1, math.nan, math.inf, "1", True)
    ],
)
def test_a_bad_block_is_refused_by_key_wherever_it_is_read(block, named):
    with pytest.raises(ValueError, match=named):
        resolve(block)
    state = {"weight": torch.ones(2)}
    with pytest.raises(ValueError, match=named):
        apply_dp_mechanism(state, block, state)
