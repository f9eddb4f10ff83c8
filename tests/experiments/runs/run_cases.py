"""A tiny experiment, and the comparisons that tests of whole runs share."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_dp.base.config.compose import load_config, override_list
from fl_dp.experiments.preparation import Given
from fl_dp.experiments.run import execute

SMALL = "report=false clients.count=6 clients.per_round=2 train.batch_size=4 rounds=5"
SMALL += " dp.secure_rng=false"
STATEFUL = "server.optimizer=adam server.lr=0.05 server.averaging=0.5 dp.noise_multiplier=1.0"


def examples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:]).argmax(dim=1))


def tiny_model(activation=nn.Tanh):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), activation(), nn.Dropout(0.1), nn.Linear(5, 3))


def start(folder, overrides="", **given):
    overrides = f"{SMALL} {overrides}"
    return _run(load_config(overrides), overrides, folder, **given)


def resume(folder, overrides="", **given):
    return _run(replace(load_config(overrides), resume=str(folder)), overrides, folder, **given)


def _run(config, overrides, folder, on_round=None, **given):
    usual = {"model": tiny_model(), "train_data": examples(54, 0), "test_data": examples(30, 1)}
    return execute(config, override_list(overrides), Path(folder), Given(**usual | given), on_round)


def interrupt_after(number):
    def on_round(row):
        if row["round"] == number:
            raise KeyboardInterrupt

    return on_round


def record_in(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


def assert_same_run(left, right):
    torch.testing.assert_close(left.state_dict, right.state_dict, rtol=0, atol=0)
    assert left.record == right.record
    assert [row | {"seconds": 0} for row in left.metrics] == [
        row | {"seconds": 0} for row in right.metrics
    ]
