import numpy as np
import pytest
import torch
from federation.parts import built
from torch import nn
from training.stacked.test_batched import EXACT, change

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.schema import Config, TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.engines.fast import stacking_trainer
from fl_dp.training.network import Network
from fl_dp.training.stacked.vectorised import VectorisedTrainer


class Reader(nn.Module):
    def __init__(self, kind, width=6, dropout=0.0):
        super().__init__()
        self.cells = kind(196, width, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * width, 10))

    def forward(self, images):
        return self.head(self.cells(images.view(-1, 4, 196))[0].mean(dim=1))


@pytest.mark.slow_except("GRU")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_stack_trains_each_recurrent_client_as_it_would_alone(kind):
    model = built(lambda: Reader(kind))
    alone, stacked = (change(f"{EXACT} engine={e}", model=model) for e in ("inprocess", "batched"))
    assert alone.abs().max() > 1e-4
    torch.testing.assert_close(stacked, alone, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "width", "batch", "stacks"),
    [
        (nn.GRU, 64, 10, True),
        (nn.LSTM, 16, 10, True),
        (nn.LSTM, 16, 100, False),
        (nn.GRU, 300, 10, False),
    ],
)
def test_auto_stacks_recurrent_clients_with_their_dropout_where_that_pays(
    kind, width, batch, stacks
):
    pairs = [(torch.ones(784) * row, row % 2) for row in range(12)]
    given = Given(Reader(kind, width, dropout=0.2), pairs, pairs[4:])
    setup = prepare(load_config(f"engine=auto train.batch_size={batch}"), given)
    assert (stacking_trainer(setup.clients) is not None) == stacks


@pytest.mark.parametrize("width", [25, 32, 75])
def test_a_clients_place_in_a_stack_does_not_change_one_bit_of_its_update(width):
    generator = torch.Generator().manual_seed(0)
    examples = Examples(torch.randn(13, 784, generator=generator), torch.arange(13) % 10)
    network = Network(built(lambda: Reader(nn.RNN, width)), Config(device="cpu"), whole=False)
    network.load(network.initial, training=True)
    trainer = VectorisedTrainer(network, examples, TrainConfig(batch_size=10, lr=0.1))
    for update in trainer.updates([np.arange(13)[None]] * 6, 10):
        assert (update.dense() == update.dense()[0]).all() and update.dense().any()
