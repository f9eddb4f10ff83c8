"""The trial's examples may be private, so none of them may show in which values get noise."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 2, padding_idx=0)


class ScoredByTable(Table):
    def forward(self, tokens):
        mean = self.embed(tokens).sum(1) / (tokens > 0).sum(1, keepdim=True)
        return mean @ self.embed.weight[:2].T


class Indexed(Table):
    def forward(self, tokens):
        return self.embed(tokens).sum(1) + self.embed.weight[tokens[:, 0]]


class KeepsMaximum(Table):
    def __init__(self):
        super().__init__()
        self.register_buffer("most", torch.tensor(7.0))

    def forward(self, tokens):
        if self.training and tokens.max() > self.most:
            self.most.fill_(tokens.max())
        return self.embed(tokens).sum(1)


@pytest.mark.parametrize(
    ("kind", "dp"),
    [(kind, "update_gaussian") for kind in (ScoredByTable, Indexed, KeepsMaximum)]
    + [(kind, "dp_sgd") for kind in (ScoredByTable, Indexed)],
)
def test_one_held_out_record_changes_nothing_of_the_model(run, kind, dp):
    tokens = torch.randint(1, 7, (8, 3), generator=torch.Generator().manual_seed(0))
    model, labels, found = kind(), torch.arange(8) % 2, []
    for first in (1, 0, 8):
        held_out = TensorDataset(tokens.index_fill(0, torch.tensor(0), first), labels)
        given = {"train_data": TensorDataset(tokens, labels), "test_data": held_out}
        found.append(run(f"dp={dp} rounds=1 clients.count=1", model=model, **given).state_dict)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
