"""Models that behave in one way while they train, and in another while they are scored."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from training.models.plain_loops import ONE_CLIENT, both_ways, points, said

import fl_dp


class TwoHeads(NamedTuple):
    logits: torch.Tensor
    side: torch.Tensor


class WithSideHead(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.head, self.side = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.pack = pack

    def forward(self, x):
        hidden = self.body(x).tanh()
        return (
            self.pack(self.head(hidden), self.side(hidden)) if self.training else self.head(hidden)
        )


def assert_scored_in_eval_mode(result, model, x, y):
    model.load_state_dict(result.state_dict)
    outputs = model.eval()(x)
    assert result.loss == pytest.approx(cross_entropy(outputs, y).item(), rel=1e-5)
    assert result.accuracy == pytest.approx((outputs.argmax(1) == y).float().mean().item())


@pytest.mark.slow_except(every=3)
@both_ways
@pytest.mark.parametrize("pack", [TwoHeads, lambda *both: both], ids=["named", "tuple"])
def test_a_loss_on_both_training_outputs(one_step, way, pack):
    def loss(outputs, labels):
        return cross_entropy(outputs[0], labels) + cross_entropy(outputs[1], labels) / 4

    (rows, x, y), model = points(), WithSideHead(pack)
    result = one_step(model, rows, lambda model: loss(model(x), y), way, loss=loss)
    assert_scored_in_eval_mode(result, model, x, y)
    assert "built-in" in said(result) and "gradient" not in said(result)


@both_ways
def test_the_built_in_loss_takes_the_head_that_predicts_and_names_the_other(one_step, way):
    (rows, x, y), model = points(), WithSideHead(lambda main, side: (side, main))
    result = one_step(model, rows, lambda model: cross_entropy(model(x)[1], y), way)
    assert_scored_in_eval_mode(result, model, x, y)
    assert "'side.weight', 'side.bias' got no gradient" in said(result)


class Detector(nn.Linear):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return {"class": cross_entropy(scores, labels)} if self.training else [*scores]


class Detection(fl_dp.Task):
    def loss(self, model, batch):
        return sum(model(*batch).values())


class ScoredDetection(Detection):
    def scores(self, model, batches):
        losses = [cross_entropy(torch.stack(model(x)), y) for x, y in batches]
        return {"loss": torch.stack(losses).mean()}


@both_ways
@pytest.mark.parametrize("task", [Detection(), ScoredDetection()], ids=["loss", "scores"])
def test_a_model_that_gives_its_losses_only_in_training(one_step, way, task):
    (rows, x, y), model = points(), Detector(4, 3)
    result = one_step(model, rows, lambda model: model(x, y)["class"], way, task=task)
    model.load_state_dict(result.state_dict)
    assert result.loss == pytest.approx(model(x, y)["class"].item())
    assert ("taken in training mode" in said(result)) == (type(task) is Detection)


class SquashedInEval(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        if self.training:
            return logits
        return logits.softmax(1) if self.out_features > 1 else logits.sigmoid()


def yes_or_no(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())


@pytest.mark.parametrize("own", [False, True], ids=["built-in", "own"])
@pytest.mark.parametrize(("width", "loss"), [(1, yes_or_no), (3, cross_entropy)])
def test_outputs_that_are_probabilities_only_in_eval_mode(one_step, width, loss, own):
    (rows, x, y), model = points(classes=max(width, 2)), SquashedInEval(4, width)
    result = one_step(model, rows, lambda model: loss(model(x), y), loss=loss if own else None)
    model.load_state_dict(result.state_dict)
    assert result.loss == pytest.approx(loss(model(x), y).item(), rel=1e-5)
    predicted = fl_dp.predict(result.folder, x.numpy(), model=model)
    assert (predicted.prediction == y.numpy()).mean() == pytest.approx(result.accuracy)
    assert predicted.iloc[:, -1].tolist() == pytest.approx(model.eval()(x)[:, -1].tolist())


class InTraining(nn.Linear):
    def __init__(self, change):
        super().__init__(4, 3)
        self.change = change

    def forward(self, x):
        return super().forward(self.change(x) if self.training else x)


def standardised(x):
    return functional.batch_norm(x, None, None, training=True)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda x: x.view(5, -1), "", "cannot train"),
        (standardised, "train.batch_size=11", "batch of one"),
        (lambda x: x - x.mean(0) / 2, "dp=dp_sgd", "depends on the others"),
    ],
    ids=["raises", "one example", "mixes"],
)
def test_what_goes_wrong_only_in_training_is_refused_before_round_1(run, change, settings, cause):
    rows = points()[0]
    with pytest.raises(ValueError, match=cause):
        run(f"{ONE_CLIENT} {settings}", model=InTraining(change), train_data=rows, test_data=rows)


def test_a_model_that_draws_in_training_is_not_taken_to_mix_examples(run):
    model = InTraining(lambda x: functional.dropout(x) + torch.randn_like(x))
    assert run(f"{ONE_CLIENT} dp=dp_sgd", model=model, train_data=points(40)[0]).rounds_completed
