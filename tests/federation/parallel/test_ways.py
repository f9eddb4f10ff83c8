"""Each way of `engine=parallel` trains as `inprocess` does. These runs have one core."""

import pytest
import torch
from federation.parts import built
from torch import nn
from torch.utils.data import TensorDataset
from training.stacked.test_batched import DIGITS, EXACT, change, prepared

from fl_dp.base.machine import strict_float32
from fl_dp.federation.engines.fast import Chunks, Replies, Updates, fastest_job
from fl_dp.training.kernels import QuickLayers


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2))
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.body(images).view(len(images), -1).tanh())


class WritesThroughAView(LeNet):
    def forward(self, images):
        features = self.body(images).clone()
        features.view(len(images), -1)[:, :20] = 0
        return self.head(features.flatten(1))


class WritesThroughFlatten(LeNet):
    def forward(self, images):
        features = self.body(images).clone()
        features.flatten(1)[:, :20] = 0
        return self.head(features.flatten(1))


class WritesToWhatWasACopy(LeNet):
    def forward(self, images):
        features = self.body(images).clone()
        pixels = features.permute(0, 2, 3, 1).contiguous().relu_()
        return self.head(features.flatten(1) + pixels.flatten(1))


class FrozenEncoder(nn.Module):
    """torch gives the padded positions zeros, unless something watches its operations."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, 8, 14, 14), nn.Linear(32, 10)
        layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False)

    def forward(self, images):
        padding = (torch.arange(4) > 2).expand(len(images), 4)
        with torch.no_grad():
            tokens = self.patches(images).flatten(2).transpose(1, 2)
            seen = self.encoder.eval()(tokens, src_key_padding_mask=padding)
        return self.head(seen.flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.LSTM(196, 8, batch_first=True), nn.Linear(8, 10)

    def forward(self, images):
        return self.head(self.rows(images.view(-1, 4, 196))[0][:, -1])


def normed():
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(784), nn.Linear(784, 10))


def with_buffers():
    return nn.Sequential(nn.Conv2d(1, 2, 7, 7), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 10))


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    ("settings", "model", "way"),
    [
        ("model=mlp", None, Chunks),
        ("model=cnn dp.clip_scope=per_layer", None, Chunks),
        ("train.momentum=0.5", normed, Chunks),
        ("dp=none", LeNet, Updates),
        ("dp.clipping_norm=0.1 dp.clip_scope=per_layer", LeNet, Updates),
        ("dp=post_training_gaussian dp.clipping_norm=2", LeNet, Updates),
        ("dp.trust=central dp.noise_multiplier=0.01 dp.adaptive.enabled=true", LeNet, Updates),
        ("budget.max_releases=1", WritesThroughAView, Updates),
        ("dp=none", WritesThroughFlatten, Updates),
        ("dp=none", WritesToWhatWasACopy, Updates),
        ("dp=none", FrozenEncoder, Updates),
        ("algorithm=scaffold", WritesThroughFlatten, Replies),
        ("train.optimizer=adam train.lr=0.001 train.schedule=linear", Recurrent, Updates),
        ("dp.clipping_norm=0.1", with_buffers, Updates),
        ("dp=update_laplace dp.laplace_scale=0.001 budget.max_releases=1", LeNet, Replies),
        ("dp=dp_sgd dp.noise_multiplier=1", LeNet, Replies),
        ("algorithm=scaffold", LeNet, Replies),
    ],
)
def test_every_way_agrees_with_inprocess(settings, model, way):
    settings, given = f"{EXACT} {settings}", {"model": built(model)} if model else {}
    assert type(fastest_job(prepared(settings, **given).clients)) is way
    alone = change(settings, **given)
    assert alone.abs().max() > 1e-6
    shared = change(f"{settings} engine=parallel", **given)
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-9)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("model", ["mlp", "cnn", LeNet])
def test_one_clients_nan_leaves_the_others_as_they_were(run, model):
    rows = DIGITS.train[::100]

    def trained(first):
        clients = {c: TensorDataset(rows.inputs[c::5], rows.targets[c::5]) for c in range(1, 5)}
        given = {"model": built(model)} if callable(model) else {}
        settings = "engine=parallel rounds=1 clients.per_round=5 precision=float64"
        settings += " dp.trust=central dp.noise_multiplier=0.01 clients.sampling=cyclic"
        settings += "" if given else f" model={model}"
        return run(settings, train_data={0: first} | clients, test_data=clients[1], **given)

    broken = trained(TensorDataset(rows.inputs[:8] * torch.nan, rows.targets[:8]))
    for name, tensor in trained(
        TensorDataset(rows.inputs[:0], rows.targets[:0])
    ).state_dict.items():
        torch.testing.assert_close(broken.state_dict[name], tensor, rtol=0, atol=1e-12)


def test_the_form_of_one_clients_data_does_not_change_the_others_dropout(run):
    rows = DIGITS.train[::100]
    model = built(lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(784, 10)))
    others = {c: TensorDataset(rows.inputs[c::5], rows.targets[c::5]) for c in range(1, 5)}
    one, other = (
        run(
            "engine=auto rounds=1 clients.per_round=5",
            model=model,
            train_data={0: TensorDataset(torch.full(shape, torch.nan), rows.targets[:1])} | others,
            test_data=others[1],
        ).state_dict
        for shape in ((1, 1, 28, 28), (1, 1, 14, 56))
    )
    torch.testing.assert_close(one, other, rtol=0, atol=1e-6)


@pytest.mark.parametrize("fault", [OSError, RuntimeError])
def test_a_passing_fault_is_raised_and_does_not_choose_another_way(fault):
    quick = QuickLayers(prepared("", model=LeNet()).recipe.network)
    faults = [fault("just once")]

    def training():
        if faults:
            raise faults.pop()

    with pytest.raises(fault, match="just once"):
        quick.run(training)


def test_the_quick_layers_keep_the_values_and_the_rate_of_dropout():
    model = built(lambda: nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(5408, 16)))
    network = prepared("", model=nn.Sequential(model, nn.Dropout(0.25))).recipe.network
    quick, (layers, dropout) = QuickLayers(network), network.module

    def gradients():
        loss = layers(DIGITS.train.inputs[:64]).square().mean()
        return torch.autograd.grad(loss, network.trainable)

    torch.testing.assert_close(quick.run(gradients), gradients(), rtol=1e-4, atol=1e-5)
    dropout.train()
    with network.seeded(0):
        first, second = (quick.run(lambda: dropout(torch.ones(99_999))) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((first * second).mean()) == pytest.approx(1, abs=0.02)
    assert float(first.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_coarse_products_are_off_during_a_run_and_back_after_it(run):
    seen = []
    torch.set_float32_matmul_precision("medium")
    try:
        with strict_float32(torch.device("cpu")):
            seen.append(torch.get_float32_matmul_precision())
        run(
            "model=linear rounds=1",
            on_round=lambda _: seen.append(torch.get_float32_matmul_precision()),
        )
        seen.append(torch.get_float32_matmul_precision())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == ["highest", "highest", "medium"]
