"""The server keeps and mends a model's buffers apart from its weights."""

import numpy as np
import pytest
import torch
from torch import nn

from fl_dp.base.config.compose import load_config
from fl_dp.privacy.planning import make_plan
from fl_dp.training.algorithms import Algorithm
from fl_dp.training.buffers import with_positive_variances
from fl_dp.training.layout import Layout, arrays_of
from fl_dp.training.server_step import ServerSide

MODEL = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
LAYOUT = Layout.of(MODEL)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_an_optimisers_state_that_also_covers_buffers_is_restored(optimizer):
    config = load_config(f"clients.count=4 server.optimizer={optimizer} server.momentum=0.5")
    plan = make_plan(config, LAYOUT.sizes, [8] * 4)
    first, second = (ServerSide(Algorithm(), config.server, LAYOUT, plan) for _ in range(2))
    weights = LAYOUT.flatten(arrays_of(MODEL))
    update = torch.linspace(0.1, 0.2, len(weights), dtype=torch.float64)
    first.step(weights, update, 1, 1, 1, 0)
    state = first.state()
    assert len(state["optimizer"]["velocity"]) == sum(map(torch.numel, MODEL.parameters()))
    for name, value in state["optimizer"].items():
        if torch.is_tensor(value):
            state["optimizer"][name] = torch.zeros_like(update)
            state["optimizer"][name][LAYOUT.parameter_places] = value
    second.restore(state)
    assert torch.equal(*(server.step(weights, update, 2, 1, 1, 0) for server in (first, second)))


def test_only_variances_are_mended_and_nothing_else_is_copied():
    noised = [np.full_like(array, -1) for array in arrays_of(MODEL)]
    mended = with_positive_variances(LAYOUT, noised)
    for name, before, after in zip(LAYOUT.names, noised, mended, strict=True):
        assert (before == -1).all()
        assert (after > 0).all() if name.endswith("running_var") else after is before
