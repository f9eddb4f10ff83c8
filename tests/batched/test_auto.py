import pytest
import torch
from torch import nn


class WarmingUp(nn.Linear):
    """`batched` would count its steps over a whole chunk of clients."""

    def __init__(self):
        super().__init__(3, 2, bias=False)
        self.steps = 0

    def forward(self, inputs):
        self.steps += 1
        return super().forward(inputs) * self.steps


@pytest.mark.parametrize("first_rows", [0.0, 1.0])
@pytest.mark.parametrize(
    ("model", "engine"),
    [
        (WarmingUp, "inprocess"),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(3, 2)), "inprocess"),
        (lambda: nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2, bias=False)), "batched"),
    ],
)
def test_no_clients_rows_choose_the_engine(run, model, engine, first_rows):
    pairs = [(torch.ones(3) * (first_rows if row < 4 else row), row % 2) for row in range(12)]
    result = run("engine=auto rounds=1", model=model(), train_data=pairs, test_data=pairs[4:])
    assert result.config["engine"] == engine
