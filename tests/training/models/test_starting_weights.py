"""`finetune.weights`, as trainers save them."""

import argparse
import os

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from training.models.plain_loops import points


class AttributeDict(dict):
    pass


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def under(start, weights):
    return {start + name: tensor for name, tensor in weights.items()}


CHECKPOINTS = {
    "lightning": lambda w: {"epoch": 2, "state_dict": w, "optimizer_states": [{"state": {}}]},
    "wrapped": lambda w: {"state_dict": under("model.", w) | {"loss.weight": torch.ones(3)}},
    "hydra": lambda w: {"state_dict": w, "hyper_parameters": OmegaConf.create({"a": {"b": [1]}})},
    "attributes": lambda w: {"state_dict": w, "hyper_parameters": AttributeDict(lr=0.1)},
    "script": lambda w: {"model": w, "args": argparse.Namespace(lr=0.1), "best": np.float64(1)},
    "tutorial": lambda w: {"model_state_dict": under("module._orig_mod.", w), "loss": 0.3},
}


@pytest.fixture
def started(run, tmp_path):
    def start_from(stored, **options):
        torch.save(stored, path := tmp_path / "epoch=2-step=9.ckpt", **options)
        settings = ["rounds=0", f"finetune.weights='{path}'"]
        return run(settings, model=nn.Linear(4, 3), train_data=points()[0]).state_dict

    return start_from


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_weights_in_a_trainers_checkpoint(started, kind):
    weights = dict(nn.Linear(4, 3).state_dict())
    torch.testing.assert_close(started(CHECKPOINTS[kind](weights)), weights, rtol=0, atol=0)


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="torch no longer reads it safely")
def test_torchs_older_format(started):
    weights = dict(nn.Linear(4, 3).state_dict())
    torch.testing.assert_close(started(weights, _use_new_zipfile_serialization=False), weights)


def test_what_is_unclear_is_refused(started):
    weights = nn.Linear(4, 3).state_dict()
    with pytest.raises(ValueError, match=r"several such models.*'model\.', 'ema\.'"):
        started({"state_dict": under("model.", weights) | under("ema.", weights)})
    with pytest.raises(ValueError, match="does not fit"):
        started({"state_dict": under("model.", weights | {"extra": torch.ones(1)})})
    with pytest.raises(ValueError, match=r"state_dict\(\)"):
        started(nn.Linear(4, 3))


def test_no_code_that_a_checkpoint_names_is_run(started, tmp_path):
    with pytest.raises(ValueError, match="more than tensors"):
        started({"state_dict": nn.Linear(4, 3).state_dict(), "hook": Runs(tmp_path / "made")})
    assert not (tmp_path / "made").exists()
