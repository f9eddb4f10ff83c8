"""Ordinary models and losses: each trains as meant, or is refused before round 1."""

import math
import threading

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import Dataset
from torchvision.models import VisionTransformer
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.ops import StochasticDepth
from torchvision.transforms import v2

import fl_dp

FOUR = "clients.count=4 clients.per_round=4 rounds=8 eval_every=8 "


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def signs(rows=400, above=0.0):
    x = torch.randn(rows, 6)
    y = (x[:, 0] > above).long()
    return (
        x,
        y,
        {"train_data": list(zip(x, y, strict=True)), "test_data": list(zip(x, y, strict=True))},
    )


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.slow
def test_constant_mask_buffer_stays_causal(run):
    """Tokens are independent, so no causal model can score below ln 4."""

    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(4, 16), nn.Parameter(torch.randn(6, 16))
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 4)
            self.register_buffer("mask", torch.ones(6, 6).tril())

        def forward(self, x):
            h = self.tokens(x) + self.places
            q, k, v = self.qkv(h).chunk(3, -1)
            attention = (q @ k.mT / 4).masked_fill(self.mask == 0, -math.inf).softmax(-1)
            return self.out(h + attention @ v).transpose(1, 2)

    text = torch.randint(4, (1200, 7))
    pairs = list(zip(text[:, :-1], text[:, 1:], strict=True))
    result = run(
        "clients.count=20 clients.per_round=10 rounds=25 eval_every=25 server.lr=1 "
        "train.batch_size=20 dp.noise_multiplier=0.02",
        model=Causal(),
        train_data=pairs[:800],
        test_data=pairs[800:],
    )
    assert result.loss > math.log(4) - 0.05 and result.accuracy < 0.3
    assert torch.equal(result.state_dict["mask"], torch.ones(6, 6).tril())


@pytest.mark.slow
def test_dp_sgd_heeds_class_weights(run):
    _, _, data = signs(above=1.4)
    model = nn.Linear(6, 2)
    settings = FOUR + "dp=dp_sgd dp.noise_multiplier=0 dp.clipping_norm=20 train.lr=0.1"
    plain = run(settings, model=model, loss=nn.CrossEntropyLoss(), **data)
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 12.0]))
    weighted = run(settings, model=model, loss=loss, **data)
    assert weighted.per_class[1]["accuracy"] > plain.per_class[1]["accuracy"] + 0.2
    hidden = run(f"{settings} rounds=0", model=model, loss=lambda out, t: loss(out, t), **data)
    assert any("Class weights" in warning for warning in hidden.warnings)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("dp", ["update_gaussian dp.noise_multiplier=0.01", "dp_sgd"])
def test_accuracy_of_a_sigmoid_output(run, dp):
    x, y, data = signs()
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    result = run(
        FOUR + f"dp={dp}",
        model=model,
        loss=lambda out, t: F.binary_cross_entropy(out[:, 0], t.float()),
        **data,
    )
    model.load_state_dict(result.state_dict)
    right = ((model(x)[:, 0] > 0.5) == y).float().mean().item()
    assert result.accuracy == pytest.approx(right, abs=0.01)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.float(), lambda y: y[:, None].float()])
def test_one_output_under_the_default_loss_learns(run, form, ending):
    """A softmax over one output is always 1, so cross-entropy would learn nothing."""
    x, y, _ = signs()
    pairs = list(zip(x, form(y), strict=True))
    result = run(FOUR + "dp=none", model=nn.Sequential(nn.Linear(6, 1), ending), train_data=pairs)
    assert result.loss > 0 and result.accuracy > 0.9


@pytest.mark.slow
def test_a_penalty_on_the_given_models_weights_is_refused_and_works_in_a_task(run):
    _, _, data = signs()
    model = nn.Linear(6, 2)

    def penalised(out, t, weight=model.weight):
        return F.cross_entropy(out, t) + 0.5 * weight.square().sum()

    class Penalised(fl_dp.Task):
        def loss(self, model, batch):
            return penalised(model(batch[0]), batch[1], model.weight)

    with pytest.raises(ValueError, match=r"uses weight of the model.*fl_dp\.Task"):
        run(FOUR + "dp=none", model=model, loss=penalised, **data)
    plain, small = (run(FOUR + "dp=none", model=model, task=t, **data) for t in (None, Penalised()))
    assert small.state_dict["weight"].norm() < 0.9 * plain.state_dict["weight"].norm()


@pytest.mark.parametrize("settings", ["dp=dp_sgd", "train.batch_size=33"])
@pytest.mark.parametrize("kind", ["in_loss", "in_model"])
def test_a_squeeze_that_fails_on_one_example_is_refused(run, kind, settings):
    model, loss = {
        "in_loss": (
            nn.Linear(6, 1),
            lambda out, t: F.binary_cross_entropy_with_logits(out.squeeze(), t.float()),
        ),
        "in_model": (Net(lambda s, x: s.l(x[..., None].squeeze()), l=nn.Linear(6, 2)), None),
    }[kind]
    with pytest.raises(ValueError, match=r"batch of one.*squeeze\(-1\)"):
        run(FOUR + settings, model=model, loss=loss, **signs()[2])


@pytest.mark.slow
def test_data_parallel_learns_under_dp_sgd(run):
    model = nn.DataParallel(nn.Linear(6, 2))
    assert run(FOUR + "dp=dp_sgd", model=model, **signs()[2]).accuracy > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dp", ["none", "dp_sgd"])
def test_legacy_weight_norm_trains(run, dp):
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 2)))
    assert run(FOUR + f"dp={dp}", model=model, **signs()[2]).accuracy > 0.9


def test_autocast_with_two_classes(run):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return self.l(x)

    assert run(FOUR + "dp=none", model=Net(forward, l=nn.Linear(6, 2)), **signs()[2]).auc > 0.9


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    ("outputs", "key"),
    [
        (lambda s, x: (s.l(x), x), 0),
        (lambda s, x: (wide := s.wide(x), s.l(wide)), 1),
        (lambda s, x: {"logits": s.l(x)}, "logits"),
        (lambda s, x: {"hidden": s.wide(x), "out": s.l(x)}, "out"),
    ],
)
@pytest.mark.parametrize("own_loss", [False, True])
def test_classifier_with_several_outputs(run, outputs, key, own_loss):
    model = Net(outputs, l=nn.Linear(6, 2), wide=nn.Linear(6, 6))
    loss = (lambda out, t: F.cross_entropy(out[key], t)) if own_loss else None
    assert run(FOUR + "dp=none", model=model, loss=loss, **signs()[2]).accuracy > 0.9


def test_stock_bce_with_logits_gives_an_accuracy(run):
    x, y, _ = signs()
    pairs = list(zip(x, y[:, None].float(), strict=True))
    result = run(
        FOUR + "dp=none", model=nn.Linear(6, 1), loss=nn.BCEWithLogitsLoss(), train_data=pairs
    )
    assert result.accuracy is not None and result.accuracy > 0.9


@pytest.mark.parametrize("freeze", ["[]", "[*._u,*._v]"])
def test_spectral_norm_under_dp_sgd_is_refused_without_advice_that_fails(run, freeze):
    """With its vectors frozen, the estimate of the norm can take the wrong sign."""
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2)))
    with pytest.raises(ValueError, match="Remove the layer"):
        run(f"dp=dp_sgd rounds=1 finetune.freeze={freeze}", model=model, **signs(40)[2])


@pytest.mark.slow
def test_head_wider_than_the_labels_present(run):
    """A vocabulary, or a pretrained head, whose last classes this sample lacks."""
    assert run(FOUR + "dp=none", model=nn.Linear(6, 10), **signs()[2]).accuracy > 0.9


def test_dataset_of_dicts(run):
    x, y, _ = signs(40)
    rows = [{"image": a, "label": int(b)} for a, b in zip(x, y, strict=True)]
    assert run("rounds=1", train_data=rows).status == "finished"


@pytest.mark.slow
def test_a_run_that_does_harm_or_learns_nothing_says_so(run):
    given = {"model": nn.Linear(6, 2), **signs()[2]}
    assert not run(FOUR + "dp=none", **given).warnings
    assert "above the" in run(FOUR + "dp.noise_multiplier=1000 seed=1", **given).warnings[-1]
    broken = run(FOUR, loss=lambda out, t: (out - out).sqrt().mean(), **given)
    assert any("every gradient or update failed" in warning for warning in broken.warnings)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda out, t: F.cross_entropy(out, t).detach(), "neither item"),
        (lambda out, t: F.cross_entropy(out, t).item(), "neither item"),
        (lambda out, t: F.cross_entropy(out.detach().requires_grad_(), t), "no trainable weight"),
    ],
)
def test_a_loss_that_would_train_nothing_is_refused(run, loss, cause):
    with pytest.raises(ValueError, match=cause):
        run(FOUR, model=nn.Linear(6, 2), loss=loss, **signs()[2])


def mobile_net():
    settings = InvertedResidualConfig(8, 3, 8, 8, True, "HS", 1, 1, 1)
    block = InvertedResidual(settings, lambda channels: nn.GroupNorm(1, channels))
    layers = StochasticDepth(0.2, "row"), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 8, 3), block, *layers, weight_norm(nn.Linear(8, 2)))


def lstm():
    return Net(
        lambda net, x: net.head(net.activation(net.lstm(x.flatten(2))[0][:, -1])),
        lstm=nn.LSTM(64, 4, 2, dropout=0.2, batch_first=True),
        activation=torch.ops.aten.relu.default,
        head=nn.Linear(4, 2),
    )


class Pictures(Dataset):
    def __init__(self):
        self.table, self.lock = pd.DataFrame(torch.rand(12, 192).numpy()), threading.Lock()
        self.transform = v2.Compose([v2.RandomCrop(8, padding=1), v2.RandomHorizontalFlip()])

    def __len__(self):
        return len(self.table)

    def __getitem__(self, row):
        with self.lock:
            return self.transform(torch.tensor(self.table.values[row]).view(3, 8, 8)), row % 2


@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
@pytest.mark.parametrize(
    "build", [mobile_net, lstm, lambda: VisionTransformer(8, 4, 1, 2, 8, 8, 0.1, num_classes=2)]
)
def test_layers_and_data_that_draw_are_not_taken_for_state(run, build, dp):
    model, data = build(), {"train_data": {"site": Pictures()}, "test_data": Pictures()}
    result = run(f"dp={dp} dp.noise_multiplier=0.1 rounds=1", model=model, **data)
    assert result.status == "finished"
    assert not any("zero" in warning for warning in result.warnings)
