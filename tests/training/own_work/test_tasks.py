import csv
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments.runs.run_cases import assert_same_run, interrupt_after
from sklearn import metrics
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import fl_dp
from fl_dp.training.tasks.builtin import Classification

FOUR = "clients.count=4 clients.per_round=4 rounds=8 eval_every=4 server.lr=1 dp=none"
EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/sequence_tagging.py"))
INPUTS = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def trained(run, overrides, model, targets, **given):
    pairs = list(zip(INPUTS, targets, strict=True))
    result = run(f"{FOUR} {overrides}", model=model, train_data=pairs, test_data=pairs, **given)
    model.load_state_dict(result.state_dict)
    return result, model(INPUTS).detach()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("engine", ["inprocess", "batched"])
@pytest.mark.parametrize(
    ("task", "targets"),
    [
        ("auto", INPUTS[:, 0] + 5),
        ("auto", INPUTS[:, :2].square() + INPUTS[:, 1:]),
        ("regression", (3 * INPUTS[:, 0]).long()),
    ],
)
def test_regression_scores_agree_with_scikit_learn(run, task, targets, engine):
    model = nn.Linear(3, targets[0].numel())
    result, outputs = trained(
        run, f"task={task} train.lr=0.05 server.momentum=0 engine={engine}", model, targets
    )
    pair = targets.numpy(), outputs.view_as(targets).numpy()
    assert result.accuracy is None and result.scores["r2"] > 0.2
    assert result.scores == pytest.approx(
        {
            "rmse": metrics.mean_squared_error(*pair) ** 0.5,
            "mae": metrics.mean_absolute_error(*pair),
            "r2": metrics.r2_score(*pair, multioutput="variance_weighted"),
            "loss": metrics.mean_squared_error(*pair),
        },
        rel=1e-4,
    )


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("dp", ["dp=none", "dp=dp_sgd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_multilabel_scores_agree_with_scikit_learn(run, dtype, dp):
    targets = (INPUTS + INPUTS.roll(1, 1).square() > 1).to(dtype)
    result, outputs = trained(run, dp, nn.Linear(3, 3), targets)
    assert result.scores["f1"] > 0.6
    assert result.scores["f1"] == pytest.approx(
        metrics.f1_score(targets, outputs > 0, average="micro")
    )
    assert result.accuracy == pytest.approx(1 - metrics.hamming_loss(targets, outputs > 0))
    assert result.auc == pytest.approx(metrics.roc_auc_score(targets, outputs))


def test_chances_for_each_class_are_still_trained_by_cross_entropy(run):
    result, outputs = trained(run, "", nn.Linear(3, 3), INPUTS.softmax(dim=1))
    assert result.loss == pytest.approx(float(cross_entropy(outputs, INPUTS.softmax(dim=1))))
    assert result.accuracy > 0.9


def test_an_own_loss_that_no_task_can_score_keeps_its_loss(run):
    def gaussian(outputs, targets):
        return mse_loss(outputs[:, 0], targets) + outputs[:, 1].square().mean()

    result, _ = trained(run, "train.lr=0.05", nn.Linear(3, 2), INPUTS[:, 0], loss=gaussian)
    assert list(result.scores) == ["loss"] and "only score" in result.warnings[0]


def test_whole_numbers_with_many_values_are_not_silently_classes(run):
    pairs = list(zip(INPUTS, (10 * INPUTS[:, 0] + 50).long(), strict=True))
    assert "task=regression" in run("rounds=0", train_data=pairs).warnings[0]
    assert not run("rounds=0 task=classification", train_data=pairs).warnings
    with pytest.raises(ValueError, match="task=regression"):
        run("rounds=0", model=nn.Linear(3, 1), train_data=pairs)


def test_a_table_is_regressed_in_its_own_units(run, tmp_path):
    load_diabetes(as_frame=True, scaled=False).frame.to_csv(tmp_path / "t.csv", index=False)
    table = f"data=file data.path={tmp_path / 't.csv'} data.label=target model=linear"
    result = run(f"{FOUR} {table} task=regression server.momentum=0")
    assert 40 < result.scores["rmse"] < 65
    rows = list(csv.DictReader((result.folder / "metrics.csv").read_text().splitlines()))
    assert (rows[0]["rmse"], float(rows[-1]["rmse"])) == ("", result.scores["rmse"])


class Distance(fl_dp.Task):
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]).abs().mean()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("overrides", ["", "engine=batched", "dp=dp_sgd"])
def test_a_task_needs_only_its_loss(run, overrides):
    target = f"task=custom task._target_={__name__}.Distance train.lr=0.05 {overrides}"
    result, outputs = trained(run, target, nn.Linear(3, 1), INPUTS[:, 0])
    assert result.scores == pytest.approx({"loss": float((outputs - INPUTS[:, :1]).abs().mean())})
    assert result.loss < 0.3


class Flat(Classification):
    def loss(self, model, batch):
        return 0 * super().loss(model, batch)


FAINT_DP_SGD = "dp=dp_sgd dp.noise_multiplier=1e-3"


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["engine=batched", FAINT_DP_SGD])
def test_no_fast_path_skips_an_overridden_loss(run, tmp_path, overrides):
    np.savez(tmp_path / "set.npz", x=INPUTS.numpy(), y=(INPUTS[:, 0] > 0).long().numpy())
    model = nn.Linear(3, 2)
    own = f"data=file data.path={tmp_path}/set.npz task=custom task._target_={__name__}.Flat"
    result = run(f"{FOUR} {own} {overrides}", model=model)
    assert (result.state_dict["weight"] - model.weight).abs().max() < 0.01


@pytest.mark.slow
def test_no_fast_path_skips_a_backward_hook(run):
    model = nn.Linear(3, 2)
    model.register_full_backward_pre_hook(lambda layer, slopes: (0 * slopes[0],))
    before = model.weight.detach().clone()
    trained(run, FAINT_DP_SGD, model, (INPUTS[:, 0] > 0).long())
    assert (model.weight - before).abs().max() < 0.01


def scoring(scores):
    return type("Scoring", (Distance,), {"scores": lambda self, model, batches: scores})()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"task": fl_dp.Task()}, "must define loss"),
        ({"task": Distance}, "instance"),
        ({"task": Distance(), "loss": mse_loss}, "both given"),
        ({"task": scoring(0.5)}, "dict of single numbers"),
        ({"task": scoring({"hits": torch.ones(3)})}, "dict of single numbers"),
        ({"task": scoring({"epsilon_public": 0})}, "cannot be named"),
    ],
)
def test_a_mistake_in_a_task_is_refused(run, given, cause):
    with pytest.raises(ValueError, match=cause):
        trained(run, "", nn.Linear(3, 1), INPUTS[:, 0], **given)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["inprocess", pytest.param("flower", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dp", ["update_gaussian dp.noise_multiplier=0.01", "dp_sgd"])
def test_an_lstm_tags_sequences_of_unequal_length_and_resumes_exactly(run, tmp_path, dp, engine):
    clients = {f"site {n}": EXAMPLE["sequences"](40 + 10 * n) for n in range(3)}
    given = {"model": EXAMPLE["Tagger"](), "task": EXAMPLE["Tagging"]()}
    given |= {"train_data": clients, "test_data": {"site 1": EXAMPLE["sequences"](30)}}
    settings = f"dp={dp} engine={engine} rounds=4 clients.per_round=3 server.lr=1 "
    settings += "server.momentum=0 train.optimizer=adam train.lr=0.03 train.batch_size=20"
    whole = run(settings, **given)
    assert whole.loss < run(f"{settings} rounds=0 engine=inprocess", **given).loss
    scored = {name: own for name, own in whole.per_client.items() if own["examples"]}
    assert scored.keys() == {"site 1"}
    assert scored["site 1"].items() >= {"examples": 30, **whole.scores}.items()
    assert list(whole.scores) == ["tag_accuracy", "loss"]
    with pytest.raises(KeyboardInterrupt):
        fl_dp.run(
            f"{settings} report=false dp.secure_rng=false hydra.run.dir={tmp_path / 'broken'}",
            on_round=interrupt_after(2),
            **given,
        )
    assert_same_run(fl_dp.run(f"resume={tmp_path / 'broken'}", **given), whole)


class Huber(fl_dp.Task):
    labels_as = "regression"

    def __init__(self, delta):
        self.delta, self.calls = delta, 0

    def loss(self, model, batch):
        self.calls += 1
        return nn.functional.huber_loss(model(batch[0]), batch[1], delta=self.delta)


def test_an_own_task_says_how_a_table_is_read_and_resumes_only_with_its_settings(run, tmp_path):
    load_diabetes(as_frame=True).frame.to_csv(tmp_path / "t.csv", index=False)
    task, table = Huber(1.0), f"data=file data.path={tmp_path / 't.csv'} data.label=target"
    result = run(f"rounds=1 model=linear {table}", task=task)
    assert result.state_dict["1.weight"].shape == (1, 10)
    assert result.given == {"task": "Huber(delta=1.0)"}
    assert run(f"resume={result.folder} rounds=2", task=task).rounds_completed == 2
    with pytest.raises(ValueError, match="the task"):
        run(f"resume={result.folder} rounds=3", task=Huber(0.01))


def test_a_task_that_follows_from_the_labels_values_is_named_as_a_look_at_the_data(run):
    def named(overrides, targets):
        data = list(zip(INPUTS, targets, strict=True))
        result = run(f"rounds=0 dp=none {overrides}", model=nn.Linear(3, 1), train_data=data)
        return any("inferred from the labels" in caveat for caveat in result.caveats)

    signs = INPUTS[:, 0] > 0
    assert named("", signs.float())
    assert not named("task=classification", signs.float()) and not named("", signs.long())


def test_a_lone_client_never_lets_a_labels_value_choose_its_loss():
    def client(overrides):
        data = list(zip(INPUTS, (INPUTS[:, 0] > 0).float(), strict=True))
        return fl_dp.PrivateClient.from_overrides(overrides, model=nn.Linear(3, 1), data=data)

    with pytest.raises(ValueError, match="task=regression"):
        client("")
    regressing = client("task=regression dp=none")
    start = regressing.get_parameters({})
    assert regressing.fit(start, {"round": 1})[0][1] == pytest.approx(0.5, abs=0.1)


def test_rounded_chances_are_still_chances(run):
    result, _ = trained(run, "", nn.Linear(3, 3), INPUTS.softmax(dim=1).round(decimals=2))
    assert result.accuracy > 0.9


def test_a_few_labels_do_not_make_amounts_a_yes_or_no(run):
    amounts = torch.zeros(600).index_fill(0, torch.tensor(1), 7.5)
    clients = {"site": list(zip(INPUTS, amounts, strict=True))}
    assert "rmse" in run("rounds=0", model=nn.Linear(3, 1), train_data=clients).scores


def test_outputs_that_are_not_in_the_targets_units_get_no_false_error(run):
    loss, chances = nn.BCEWithLogitsLoss(), INPUTS[:, :1].sigmoid()
    result, _ = trained(run, "rounds=0", nn.Linear(3, 1), chances, loss=loss)
    assert list(result.scores) == ["loss"]


class Shifting(nn.Embedding):
    def forward(self, input_ids, labels=None):
        return {"logits": super().forward(input_ids)}


def test_labels_that_a_built_in_task_would_misread_are_refused(run):
    with pytest.raises(ValueError, match="one-hot"):
        trained(run, "", nn.Linear(3, 3), nn.functional.one_hot(INPUTS.argmax(dim=1)))
    text = [{"input_ids": row, "labels": row} for row in torch.randint(9, (20, 5))]
    with pytest.raises(ValueError, match=r"model\(\*\*batch\)\.loss"):
        run("rounds=0", model=Shifting(9, 9), train_data=text)
