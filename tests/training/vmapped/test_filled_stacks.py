"""A stack is filled to one of a few sizes, and the filling counts for nothing."""

import pytest
import torch
from federation.parts import built
from torch import nn
from training.vmapped.modules import MODULES, Joined
from training.vmapped.test_layers import BOUND, loaded, plain_gradient

from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import clip_and_sum
from fl_dp.privacy.sensitivity import Clipper
from fl_dp.training import dp_sgd
from fl_dp.training.vmapped import examples

COUNT = 33
INPUTS = torch.randn(COUNT, 1, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(COUNT) % 2


def chain():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2))


def branching():
    def how(m, x):
        return m.a(x) if x.sum() > 0 else m.b(x)

    return Joined(how, a=nn.Conv1d(6, 4, 3), b=nn.Conv1d(6, 4, 3))


@pytest.mark.parametrize("last", ["sound", "not finite", "raises"])
@pytest.mark.parametrize("make", [chain, branching, MODULES["conv2d_wide"], MODULES["lstm_long"]])
def test_each_example_counts_once(make, last):
    model, inputs, labels, errors = built(make), INPUTS.clone(), LABELS.clone(), []
    if last == "not finite":
        inputs[-1] = torch.nan
    elif last == "raises":
        labels[-1] = 7
    network, given = loaded(model), Examples(inputs, labels)
    assert examples.stacking_of(network, [inputs[:1], labels[:1]]).size_for(COUNT) > COUNT
    clipper = Clipper(BOUND, 2, "global", tuple(network.layout.sizes))
    chunks = dp_sgd.example_gradients(network, given, torch.arange(COUNT), 0, errors.append)
    sums, clipped = zip(*(clip_and_sum(clipper, chunk) for chunk in chunks), strict=True)
    sound = range(COUNT - (last != "sound"))
    each = [plain_gradient(model, inputs[n, None], labels[n, None]) for n in sound]
    wanted = sum(gradient * min(1, BOUND / gradient.norm()) for gradient in each)
    assert (sum(sums) - wanted).norm() <= 1e-4 * BOUND
    assert sum(len(part.norms) for part in clipped) == COUNT
    assert len(errors) == (last == "raises")


@pytest.mark.parametrize("most", [1, 7, 56, 128, 1024])
def test_poisson_batches_take_few_sizes_and_little_filling(most):
    way, sizes = examples.Stacking(examples.Shortcuts(), most, unit=16), set()
    for count in range(200, 300):
        chunks = dp_sgd._chunks([*range(count)], most, way.size_for)
        filled = [way.size_for(len(chunk)) for chunk in chunks]
        assert [row for chunk in chunks for row in chunk] == [*range(count)]
        assert max(filled) <= most and count <= sum(filled) < count + 16
        sizes.update(filled)
    assert len(sizes) <= 10
