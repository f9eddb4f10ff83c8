import numpy as np
import pytest
import torch
from torch import nn

from fl_dp.base.config.compose import load_config
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.engines import choice
from fl_dp.federation.engines.fast import stacking_trainer

FEW = "model=linear clients.count=40 clients.per_round=4"


class WarmingUp(nn.Linear):
    """A stack would count its steps over a whole chunk of clients."""

    def __init__(self):
        super().__init__(3, 2, bias=False)
        self.steps = 0

    def forward(self, inputs):
        self.steps += 1
        return super().forward(inputs) * self.steps


class RarelySkipping(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, inputs):
        return super().forward(inputs) * (np.random.uniform() > 1e-9)


@pytest.mark.parametrize("first_rows", [0.0, 1.0])
@pytest.mark.parametrize(
    ("model", "stacks"),
    [
        (WarmingUp, False),
        (RarelySkipping, False),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(3, 2)), False),
        (lambda: nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2, bias=False)), True),
    ],
)
def test_no_clients_rows_choose_the_way(model, stacks, first_rows):
    pairs = [(torch.ones(3) * (first_rows if row < 4 else row), row % 2) for row in range(12)]
    setup = prepare(load_config("engine=auto"), Given(model(), pairs, pairs[4:]))
    assert (stacking_trainer(setup.clients) is not None) == stacks


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("settings", "cores", "engine"),
    [
        ("", 2, "parallel"),
        ("clients.per_round=8", 64, "parallel"),
        ("", 64, "inprocess"),
        ("dp=dp_sgd", 2, "parallel"),
        ("dp=dp_sgd", 64, "inprocess"),
        ("clients.per_round=1 model=mlp train.momentum=0.5", 2, "inprocess"),
    ],
)
def test_the_choice_follows_the_cohort_and_the_cores(settings, cores, engine, monkeypatch):
    monkeypatch.setattr(choice, "cores", lambda: cores)
    assert prepare(load_config(f"{FEW} {settings} engine=auto")).recipe.config.engine == engine


def test_a_run_says_and_records_its_choice_and_keeps_it_on_another_machine(
    run, capsys, monkeypatch
):
    first = run(f"{FEW} engine=auto rounds=1 device=cpu")
    assert "engine=auto chose parallel." in capsys.readouterr().out
    assert '"device": "cpu"' in (first.folder / "result.json").read_text()
    monkeypatch.setattr(choice, "cores", lambda: 64)
    assert run(f"engine=auto resume={first.folder} rounds=2").config["engine"] == "parallel"


@pytest.mark.parametrize(
    ("engine", "long_seconds", "tips"),
    [("inprocess", 1e-9, 1), ("inprocess", 1e9, 0), ("auto", 0, 0)],
)
def test_a_long_run_on_the_default_engine_says_once_that_auto_is_faster(
    run, engine, long_seconds, tips, capsys, monkeypatch
):
    monkeypatch.setattr(choice, "cores", lambda: 2)
    monkeypatch.setattr(choice, "_LONG_SECONDS", long_seconds)
    run(f"{FEW} engine={engine} rounds=3")
    assert capsys.readouterr().out.count("engine=auto runs this faster") == tips


@pytest.mark.parametrize("secret", [False, True])
def test_a_gpu_would_stack_a_model_with_dropout_whatever_the_noise(secret):
    pairs = [(torch.ones(3) * row, row % 2) for row in range(12)]
    given = Given(nn.Sequential(nn.Dropout(), nn.Linear(3, 2)), pairs, pairs[4:])
    setup = prepare(load_config(f"dp.noise_multiplier=1 dp.secure_rng={secret}"), given)
    assert choice._can_batch(setup.clients)
