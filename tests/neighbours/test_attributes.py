"""Whatever one client's pass leaves in an attribute is gone before the next client's."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

from fl_dp.config.schema import Config
from fl_dp.learning.network import Network


class Span(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.clip, self.other = nn.Linear(2, 2), nn.Hardtanh(), nn.Identity()
        self.bank = self.other.bank = torch.zeros(2**15)
        self.span, self.hidden = Span(torch.zeros(()), torch.ones(())), torch.zeros(2)
        self.tied = (self.head.weight,)

    def seen(self):
        return self.bank.sum(), self.span.low.clone(), self.clip.max_val, self.hidden is None


WRITES = {
    "a large tensor in place": lambda model: model.bank.add_(1),
    "a large tensor's data": lambda model: model.bank.data.add_(1),
    "a tensor in a tuple": lambda model: model.span.low.fill_(-3),
    "a float of torch's layer": lambda model: setattr(model.clip, "max_val", 7.0),
    "a tensor that becomes None": lambda model: setattr(model, "hidden", None),
}


@pytest.mark.parametrize("write", WRITES)
def test_it_is_put_back(write):
    network = Network(Keeping(), Config(device="cpu"))
    model, before = network.module, network.module.seen()
    for _ in range(2):
        WRITES[write](model)
        assert model.seen() != before
        network.load(network.initial, training=True)
        assert model.seen() == before
    assert model.bank is model.other.bank and model.tied[0] is model.head.weight
