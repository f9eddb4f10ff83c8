"""What a forward pass writes: a stack must keep it as a client alone does, or not be used."""

import numpy as np
import pytest
import torch
from federation.parts import built
from torch import nn
from training.stacked.test_batched import EXACT, assert_engines_agree, change, prepared

from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.engines.fast import stacking_trainer


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(784, 10)

    def forward(self, images):
        return self.scale(images) * self.head(images.flatten(1))


class Clamping(Small):
    def scale(self, images):
        with torch.no_grad():
            self.head.weight.clamp_(-0.01, 0.01)
        return 1


class ClampingData(Small):
    """The bound is met only after some training."""

    def scale(self, images):
        self.head.weight.data.clamp_(-0.05, 0.05)
        return 1


class ReplacingData(Small):
    def scale(self, images):
        self.head.weight.data = self.head.weight.data.clamp(-0.05, 0.05)
        return 1


class WarmingUp(Small):
    """It changes nothing in its first steps."""

    def __init__(self, keep):
        super().__init__()
        keep(self)

    def scale(self, images):
        self.steps += 1
        return 2.0 if self.steps > 5 else 1.0


class Peaking(Small):
    """Made-up pixels stay below the peak."""

    def __init__(self):
        super().__init__()
        self.peak = torch.tensor(2.0)

    def scale(self, images):
        self.peak = torch.maximum(self.peak, images.max())
        return 1 / self.peak


class Noting(Small):
    def scale(self, images):
        self.brightness = images.mean()
        return 1


class NotingOddly(Small):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones((), requires_grad=True))

    def scale(self, images):
        self.corner, self.turned = images[:1, 0, 0, 0], torch.fft.fft(images).conj()
        return self.gain


class OfFullBatches(Small):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(())

    def scale(self, images):
        if len(images) >= 8:
            self.mean = self.mean + images.std()
        return 1 + self.mean


COUNTERS = {
    "integer": lambda model: setattr(model, "steps", 0),
    "array": lambda model: setattr(model, "steps", np.zeros(())),
    "float": lambda model: setattr(model, "steps", 0.0),
    "tensor": lambda model: setattr(model, "steps", torch.zeros(())),
    "buffer": lambda model: model.register_buffer("steps", torch.tensor(0)),
    "unsaved": lambda model: model.register_buffer("steps", torch.zeros(()), persistent=False),
    "frozen": lambda model: setattr(model, "steps", nn.Parameter(torch.zeros(()), False)),
}
LONG = f"{EXACT} train.epochs=3"


def assert_parallel_agrees(model):
    alone, shared = (change(f"{LONG} engine={e}", model=model) for e in ("inprocess", "parallel"))
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_writes_to_the_weights_last_in_a_stack_of_unequal_clients():
    model = built(Clamping)
    assert stacking_trainer(prepared(LONG, model=model).clients)
    assert_engines_agree(LONG, model=model)
    assert_parallel_agrees(model)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("kind", [ClampingData, ReplacingData, Peaking, Noting])
def test_parallel_keeps_writes_that_change_nothing_in_a_trial(kind):
    assert_parallel_agrees(built(kind))


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("counter", COUNTERS)
def test_a_warm_up_is_never_stacked(counter):
    model = built(lambda: WarmingUp(COUNTERS[counter]))
    assert_parallel_agrees(model)
    with pytest.raises(ValueError, match=r"cannot run this exactly.*engine=inprocess"):
        open_engine(prepared("engine=batched", model=model).clients)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("kind", [Noting, NotingOddly])
def test_batched_takes_a_model_that_only_notes_what_it_saw(kind):
    assert_engines_agree(LONG, model=built(kind))


def test_state_that_only_a_full_batch_writes_is_not_stacked():
    model = built(OfFullBatches)
    assert stacking_trainer(prepared("train.batch_size=4", model=model).clients)
    assert not stacking_trainer(prepared("train.batch_size=8", model=model).clients)
