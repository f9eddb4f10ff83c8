"""Layers that stay with their client, fine-tuning before scoring, and the states on disk."""

import shutil
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import fl_dp as fl_dp
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, TensorDataset
from training.own_work.test_algorithms import two_classes_each

import fl_dp as package
from fl_dp.base.config.compose import load_config
from fl_dp.experiments.personal import held_out_by_client
from fl_dp.experiments.preparation import prepare
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.state_log import StateLog, logged_states, remove_unused_logs

PLAIN = "server.lr=1 server.momentum=0 server.averaging=0 precision=float64 train.lr=0.3"
PLAIN += " rounds=3 clients.per_round=all train.batch_size=8"
HEAD = f"{PLAIN} personal.layers=[2]"


def given(width=4):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 10)).double()
    train, test = two_classes_each([8] * 4), two_classes_each([2, 4, 6, 8])
    return {"model": model, "train_data": train, "test_data": test}


def stepped(model, data, rate):
    model = deepcopy(model)
    cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
    torch.optim.SGD(model.parameters(), rate).step()
    model.zero_grad()
    return model


def mean_loss(models, held_out):
    pairs = ((models[c](data.tensors[0]), data.tensors[1]) for c, data in held_out.items())
    return torch.cat([cross_entropy(*pair, reduction="none") for pair in pairs]).mean().item()


@pytest.mark.parametrize("engine", ["inprocess", "parallel"])
def test_personal_layers_train_as_in_a_plain_loop_and_are_not_released(run, engine):
    objects = given()
    result = run(f"{HEAD} dp=none engine={engine}", **objects)
    models = dict.fromkeys(objects["train_data"], objects["model"])
    for _ in range(3):
        models = {c: stepped(models[c], data, 0.3) for c, data in objects["train_data"].items()}
        bodies = [model[0].state_dict() for model in models.values()]
        mean = {name: sum(body[name] for body in bodies) / 4 for name in bodies[0]}
        for model in models.values():
            model[0].load_state_dict(mean)
    torch.testing.assert_close(result.state_dict["0.weight"], mean["weight"])
    assert result.state_dict["2.weight"].equal(objects["model"][2].weight)
    assert result.personal_scores["loss"] == pytest.approx(mean_loss(models, objects["test_data"]))
    assert result.metrics[0]["bytes_up"] == 8 * 24
    assert "The personal models, each on its client's own rows: accuracy" in str(result)


def test_under_dp_sgd_they_train_on_the_same_clipped_and_noised_gradient(run):
    settings = "dp=dp_sgd dp.noise_multiplier=1 dp.clipping_norm=0.1 rounds=1 train.steps=5"
    objects = given()
    for role in ("train_data", "test_data"):
        objects[role] = {0: objects[role][0]}
    personal, whole = (run(f"{each} {settings}", **objects) for each in (HEAD, PLAIN))
    torch.testing.assert_close(personal.state_dict["0.weight"], whole.state_dict["0.weight"])
    assert personal.personal_scores["loss"] == pytest.approx(whole.scores["loss"])
    assert personal.privacy == whole.privacy


def test_fine_tuning_is_scored_and_leaves_the_model_alone(run):
    objects, settings = given(), f"{PLAIN} dp.noise_multiplier=0.1"
    tuned, plain = (run(f"{settings} {s}", **objects) for s in ("personal.epochs=1", ""))
    torch.testing.assert_close(tuned.state_dict, plain.state_dict, rtol=0, atol=0)
    objects["model"].load_state_dict(plain.state_dict)
    models = {c: stepped(objects["model"], data, 0.3) for c, data in objects["train_data"].items()}
    assert tuned.personal_scores["loss"] == pytest.approx(mean_loss(models, objects["test_data"]))
    assert not plain.personal_scores and tuned.scores == plain.scores
    assert any("personal models and their scores lie outside" in note for note in tuned.caveats)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_models_that_fine_tuning_leaves_alone_score_as_the_global_one(run, task):
    """A mean of the clients' own AUC or R² would leave out what sets the clients apart."""

    def clients(seed):
        inputs = torch.randn(3, 30, 2, generator=torch.Generator().manual_seed(seed))
        inputs += torch.arange(-1, 2).view(3, 1, 1)
        targets = inputs.sum(2) if task == "regression" else (inputs.sum(2) > 0).long()
        return {n: TensorDataset(inputs[n], targets[n]) for n in range(3)}

    settings = f"rounds=1 dp=none model=linear task={task} personal.epochs=1 personal.lr=1e-12"
    result = run(settings, train_data=clients(0), test_data=clients(1))
    assert result.personal_scores == pytest.approx(result.scores, rel=1e-5)


class Local(package.Algorithm):
    """Each client's model is where its last training left it."""

    def train(self, client):
        update = client.train()
        client.state["own"] = client.start + update
        return update

    def personal(self, weights, state):
        return state.get("own", weights)


@pytest.mark.parametrize("engine", ["inprocess", "parallel"])
def test_an_algorithm_gives_each_client_a_model_of_its_own(run, engine):
    objects, settings = given(), f"{PLAIN} rounds=1 dp.noise_multiplier=1 engine={engine}"
    result = run(settings, algorithm=Local(), **objects)
    models = {c: stepped(objects["model"], data, 0.3) for c, data in objects["train_data"].items()}
    assert result.personal_scores["loss"] == pytest.approx(mean_loss(models, objects["test_data"]))
    torch.testing.assert_close(result.state_dict, torch.load(result.folder / "model.pt"))
    assert result.scores["loss"] != pytest.approx(result.personal_scores["loss"])
    assert any("personal models and their scores lie outside" in note for note in result.caveats)


def test_a_personal_model_of_another_shape_is_named(run):
    short = type("Short", (package.Algorithm,), {"personal": lambda self, weights, _: weights[1:]})
    with pytest.raises(RuntimeError, match="personal must return a vector of 74 values"):
        run(f"{PLAIN} rounds=1", algorithm=short(), **given())


def test_fine_tuning_that_does_harm_is_named(run):
    result = run(f"{PLAIN} dp=none personal.epochs=1 personal.lr=1000", **given())
    assert any("Fine-tuning raised the held-out loss" in note for note in result.warnings)


def test_a_client_that_diverges_keeps_the_layers_that_it_had(run):
    objects = given()
    objects["train_data"][3].tensors[0][5] = 1e200
    objects["model"][1] = nn.Identity()
    result = run(f"{HEAD} dp.noise_multiplier=0.01 train.epochs=4", **objects)
    assert set(Checkpoint.load(result.folder).client_states) == {0, 1, 2}


@pytest.mark.parametrize("partition", ["shards", "dirichlet", "iid"])
def test_a_built_in_partition_deals_out_held_out_rows_like_each_clients_own(partition):
    settings = f"model=linear partition={partition} clients.count=20 personal.epochs=1"
    setup = prepare(load_config(settings))
    dealt = held_out_by_client(setup.recipe.config, setup.data, setup.rows)
    assert sorted(np.concatenate(dealt)) == list(range(1000))
    for client, rows in enumerate(dealt):
        trained, held = setup.data.train[setup.rows[client]], setup.data.held_out[rows]
        own, like = (part.targets.bincount(minlength=10) for part in (trained, held))
        assert len(rows) == 50 if partition == "iid" else (like - own / 4).abs().max() <= 1


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ("personal.layers=[head]", {}, "personal.layers: 'head' matches none"),
        ("personal.layers=[0,2]", {}, "leaves no parameter"),
        ("finetune.freeze=[2]", {}, "only frozen tensors"),
        ("algorithm=scaffold", {}, "cannot go with Scaffold"),
        ("engine=batched", {}, "each client has personal layers"),
        ("", {"test_data": ConcatDataset(given()["test_data"].values())}, "none has any"),
    ],
)
def test_what_cannot_be_personal_is_refused(run, settings, change, cause):
    with pytest.raises(ValueError, match=cause):
        run(f"{HEAD} {settings}", **given() | change)


def test_real_clients_refuse_it_as_they_would_release_every_layer():
    objects, settings = given(), "personal.layers=[2]"
    with pytest.raises(ValueError, match="is for simulations"):
        package.PrivateClient.from_overrides(
            settings, model=objects["model"], data=objects["train_data"][0], client_id=0
        )
    with pytest.raises(ValueError, match="is for simulations"):
        package.PrivacyMod(settings)


def test_a_model_without_its_personal_layers_neither_predicts_nor_exports(default_run, fl_dp):
    result = default_run(f"{HEAD} dp.noise_multiplier=1", **given())
    with pytest.raises(ValueError, match="stayed with the clients"):
        package.predict(result.folder, np.ones((1, 5)), model=given()["model"])
    refused = fl_dp(f"export {result.folder} out")
    assert refused.code == 2 and "stayed with the clients" in refused.err


def test_a_comparison_goes_by_the_personal_scores(run, fl_dp, tmp_path, blank_figures):
    personal, whole = (run(f"{each} dp=none report=true", **given()) for each in (HEAD, PLAIN))
    assert "Personal models" in (personal.folder / "report.html").read_text()
    assert not fl_dp(f"report {personal.folder} {whole.folder} --output both").code
    losses = sorted([personal.personal_scores["loss"], whole.scores["loss"]])
    assert sorted(pd.read_csv(tmp_path / "both" / "summary.csv").loss_mean) == pytest.approx(losses)


@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
def test_a_killed_run_resumes_exactly_from_its_states_on_disk(run, tmp_path, mechanism):
    def copy_as_a_kill_leaves_it(row):
        shutil.copytree(tmp_path / "run-0", tmp_path / f"killed-{row['round']}")

    settings = f"{HEAD} dp={mechanism} dp.noise_multiplier=0.01 rounds=7 clients.per_round=2"
    whole = run(settings, on_round=copy_as_a_kill_leaves_it, **given(2000))
    assert not list(whole.folder.glob("checkpoint.states*"))
    for number in (3, 5):
        ended = run(f"resume={tmp_path}/killed-{number}", **given(2000))
        torch.testing.assert_close(ended.state_dict, whole.state_dict, rtol=0, atol=0)
        assert (ended.personal_scores, ended.privacy) == (whole.personal_scores, whole.privacy)
    (log,) = (tmp_path / "killed-4").glob("checkpoint.states*")
    log.write_bytes(log.read_bytes()[:-9] + bytes(9))
    with pytest.raises(ValueError, match="is damaged"):
        run(f"resume={log.parent}", **given(2000))


def test_a_round_writes_what_it_changed_and_the_file_stays_bounded(tmp_path):
    size, generator = 10_000, np.random.default_rng(0)
    log, states = StateLog(tmp_path), {client: generator.bytes(size) for client in range(50)}
    index, written, before = log.take(states), 0, 50 * size
    for _ in range(40):
        earlier = index, dict(states)
        states |= {int(client): generator.bytes(size) for client in generator.choice(50, 5, False)}
        index = log.take(states)
        # Until the next checkpoint is on disk, the last one must still find its states.
        assert logged_states(tmp_path, earlier[0]) == earlier[1]
        remove_unused_logs(tmp_path, index)
        (file,) = tmp_path.iterdir()
        now = file.stat().st_size
        written, before = written + (now - before if now > before else now), now
        assert logged_states(tmp_path, index) == states and now <= 2 * 50 * size
    assert written <= 2 * 40 * 5 * size
