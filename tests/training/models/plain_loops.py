"""Settings under which a run is a plain loop, and small data for one."""

import pytest
import torch
from torch.utils.data import default_collate

ONE_CLIENT = "clients.count=1 clients.per_round=1 rounds=1 server.lr=1 server.momentum=0"
NOISELESS = {
    "none": "dp=none",
    "update": "dp.noise_multiplier=0 dp.clipping_norm=1000",
    "parallel": "dp.noise_multiplier=0 dp.clipping_norm=1000 engine=parallel",
    "dp_sgd": "dp=dp_sgd dp.noise_multiplier=0 dp.clipping_norm=1000",
}
every_way = pytest.mark.parametrize("way", NOISELESS)
both_ways = pytest.mark.parametrize("way", ["update", "dp_sgd"])


def points(count=12, classes=3):
    rows = [(torch.randn(4), n % classes) for n in range(count)]
    return rows, *default_collate(rows)


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(model)


def said(result):
    return " ".join(result.warnings)
