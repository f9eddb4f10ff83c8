import pytest
import torch
from federation.parts import built
from torch import nn
from torch.func import vmap
from training.stacked.test_batched import EXACT, change

from fl_dp.federation.engines import fast as chunks
from fl_dp.training.vmapped.dropout import KeyedDropout


def dropped_twice(layer, inputs, keys):
    def one(key):
        with KeyedDropout(key):
            return torch.stack([layer(inputs), layer(inputs)])

    return vmap(one)(torch.tensor(keys))


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
def test_masks_have_the_rate_and_scale_and_are_independent(chance):
    masks = dropped_twice(nn.Dropout(chance), torch.ones(50_000), [0, 1, 2]).flatten(0, 1)
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - chance)])
    assert ((masks == 0).float().mean(dim=1) - chance).abs().max() < 0.01
    beside = torch.cat([masks, masks.roll(1, dims=1)]).corrcoef()
    assert (beside - torch.eye(12)).abs().max() < 0.02


def test_whole_channels_are_dropped_and_nothing_in_evaluation():
    images = torch.ones(4, 50, 3, 3)
    masks = dropped_twice(nn.Dropout2d(), images, [7])
    assert torch.equal(masks.amax((-1, -2)), masks.amin((-1, -2))) and 0.8 < masks.mean() < 1.2
    assert dropped_twice(nn.Dropout2d().eval(), images, [7]).eq(1).all()


def test_a_clients_masks_do_not_follow_its_place_in_a_stack(monkeypatch):
    def trained(chance):
        layers = nn.Flatten(), nn.Dropout(chance)
        model = built(lambda: nn.Sequential(*layers, nn.Linear(784, 10)))
        return change(f"{EXACT} engine=batched", model=model)

    together = trained(0.5)
    assert (together - trained(0.0)).abs().max() > 1e-4
    monkeypatch.setitem(chunks._CHUNK_VALUES, "cpu", 1)
    torch.testing.assert_close(trained(0.5), together, rtol=0, atol=1e-12)
