"""`fl-dp audit --run` and `audit_run`, on labels that are coins, and so can only be memorised."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from command_line import fl_dp as fl_dp
from docs.inputs import texts_and_models
from scipy.stats import binomtest, norm
from torch import nn
from torch.utils.data import TensorDataset

from fl_dp import Task
from fl_dp.base.errors import InputError
from fl_dp.experiments.audit.membership import references
from fl_dp.experiments.audit.membership.candidates import choose_candidates
from fl_dp.experiments.audit.membership.finished import attackable, restored
from fl_dp.experiments.audit.membership.run import audit_run
from fl_dp.experiments.preparation import Given
from fl_dp.experiments.unsaved import trained_model
from fl_dp.privacy import mechanism

pytestmark = pytest.mark.usefixtures("blank_figures")

FIXTURES = Path(__file__).parents[2] / "fixtures"
SETTINGS = "model=linear rounds=1 clients.per_round=all server.lr=1 server.momentum=0"
SETTINGS += " train.batch_size=1000 train.epochs=5 train.lr=1 data.test_fraction=0.5"
OVERFIT = f"{SETTINGS} dp=none clients.count=2"
PRIVATE = f"{SETTINGS} dp=dp_sgd dp.target_epsilon=1 clients.count=2"
TABLE = "data=file data.path=table.csv data.label=y data.prepare=exact"
BY_SITE = f"{TABLE} data.client=site partition=natural data.ignore=[person]"
BY_PERSON = f"{TABLE} data.client=site partition=natural data.person=person"
WHOLE_CLIENTS = f"{TABLE} data.client=person partition=natural data.split=clients"
WHOLE_CLIENTS += " data.ignore=[site]"


def coins(count=1000, width=600, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, width, generator=generator)
    return TensorDataset(inputs, torch.randint(2, (count,), generator=generator))


@pytest.fixture
def table(tmp_path, monkeypatch):
    """80 people, with one to five rows each, at three sites. Some rows lack a value."""
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    people = np.arange(80).repeat(1 + np.arange(80) % 5)
    frame = pd.DataFrame(generator.normal(size=(len(people), 30))).add_prefix("x")
    frame = frame.assign(y=generator.integers(2, size=len(people)), person=people, site=people % 3)
    frame.to_csv("table.csv", index=False)
    frame.assign(x0=frame.x0.mask(frame.index % 9 == 0)).to_csv("gaps.csv", index=False)
    return frame


def at_one_percent(record):
    return next(row for row in record["rates"] if row["false_positive_rate"] == 0.01)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def candidates_of(folder, **given):
    state = restored(folder, attackable(folder, Given(**given)), Given(**given))
    everyone = np.ones(len(state.setup.partition), bool)
    return state, choose_candidates(state.setup, everyone, np.random.default_rng(0))


def test_an_overfitted_model_gives_members_away_and_the_run_stays_as_it_was(run):
    folder = run(OVERFIT, train_data=coins()).folder
    before = contents(folder)
    record = audit_run(folder, references=4, train_data=coins())
    row = at_one_percent(record)
    assert row["true_positives_interval"][0] > 0.05 and row["false_positives"] < 0.02
    assert (record["verdict"], record["unit"], row["allowed"]) == ("no_bound", "example", None)
    after = contents(folder)
    assert json.loads(after.pop("membership.json")) == record and record["format"] == 1
    assert after.keys() - before.keys() == {"membership.html", ".fl-dp-written"}
    assert all(after[name] == content for name, content in before.items())
    stored = json.loads((FIXTURES / "membership_v1.json").read_text())
    assert stored.keys() <= record.keys() and stored["rates"][0].keys() <= row.keys()


def test_at_epsilon_1_it_stays_within_the_bound_though_the_budget_is_spent(run):
    folder = run(f"{PRIVATE} budget.max_releases=1", train_data=coins()).folder
    checkpoint = (folder / "checkpoint.pt").read_bytes()
    record = audit_run(folder, references=4, train_data=coins())
    # Without sampling, ε = 1 at δ = 1e-5 is μ = 0.268.
    for row in record["rates"]:
        allowed = norm.cdf(norm.ppf(row["false_positive_rate"]) + 2 * 0.26805)
        assert row["true_positives"] < row["allowed"] == pytest.approx(allowed, rel=1e-3)
    assert record["verdict"] == "within" and record["auc"] > 0.5
    assert (folder / "checkpoint.pt").read_bytes() == checkpoint


@pytest.mark.slow
def test_a_run_whose_noise_was_left_out_exceeds_its_bound_and_exits_1(fl_dp, monkeypatch):
    inputs, labels = coins().tensors
    np.savez("coins.npz", x=inputs.numpy(), y=labels.numpy())
    monkeypatch.setattr(mechanism, "draw_noise", lambda noise, stream, scale, like: 0 * like)
    data = "data=file data.path=coins.npz data.prepare=exact dp.secure_rng=false"
    assert fl_dp(f"{PRIVATE} {data} report=false hydra.run.dir=run").code == 0
    ended = fl_dp("audit --run run --references 2")
    assert ended.code == 1 and "finds more than ε = 1 allows" in ended.out


@pytest.mark.slow
def test_a_test_set_of_another_distribution_gets_no_verdict(run):
    inputs, labels = coins(500, seed=1).tensors
    data = {"train_data": coins(500), "test_data": TensorDataset(4 * inputs, labels)}
    record = audit_run(run(PRIVATE, **data).folder, references=2, **data)
    assert record["verdict"] == "unlike" and "separate test set" in " ".join(record["notes"])


@pytest.mark.slow_except("people")
@pytest.mark.parametrize(
    ("settings", "unit"),
    [
        pytest.param(f"{TABLE} clients.count=4 partition=shards", "example", id="shards"),
        pytest.param(f"{BY_SITE} dp=dp_sgd dp.target_epsilon=8", "example", id="sites"),
        pytest.param(f"{BY_PERSON} dp=dp_sgd dp.trust=central", "person", id="people"),
        pytest.param(f"{BY_PERSON} dp=none", "person", id="people without DP"),
        pytest.param(f"{WHOLE_CLIENTS} dp.trust=distributed", "client", id="clients"),
        pytest.param(
            f"{BY_SITE} dp=dp_sgd data.path=gaps.csv data.missing=drop", "example", id="blanks"
        ),
    ],
)
def test_a_reference_differs_from_the_run_by_its_candidates_alone(run, table, settings, unit):
    state, candidates = candidates_of(run(f"{SETTINGS} {settings}").folder)
    are_members = np.arange(2 * candidates.pairs) < candidates.pairs
    same, other = map(candidates.setup_with, (are_members, ~are_members))
    for found, final in zip(trained_model(same, 1), state.strategy.final_model(), strict=True):
        np.testing.assert_allclose(found, final, atol=1e-5)

    def rows(examples):
        return {row.tobytes() for row in examples.inputs.numpy()}

    data = state.setup.data
    members, others = (
        rows(candidates.pool[np.isin(candidates.of_rows, np.flatnonzero(side)).nonzero()[0]])
        for side in (are_members, ~are_members)
    )
    assert members <= rows(data.train) and others <= rows(data.held_out)
    assert rows(other.data.train) == rows(data.train) - members | others
    assert candidates.unit == unit and candidates.pairs >= 18
    if unit == "example":
        assert (other.partition.sizes() == state.setup.partition.sizes()).all()


def test_a_pair_is_of_one_site_and_has_whole_people(run, table):
    table.assign(x0=table.site, x1=table.person).to_csv("table.csv", index=False)
    _, candidates = candidates_of(run(f"{SETTINGS} {BY_PERSON} dp=dp_sgd").folder)
    sites, people = candidates.pool.inputs[:, :2].numpy().T
    whose = pd.DataFrame({"site": sites, "person": people}).groupby(candidates.of_rows)
    own, others = whose.site.first().drop(-1, errors="ignore").to_numpy().reshape(2, -1)
    assert (own == others).all() and len({*own}) == 3
    assert (whose.person.nunique().drop(-1, errors="ignore") == 1).all()
    assert whose.person.nunique().sum() == 80


def test_references_do_not_share_a_seeded_runs_noise(run):
    state, candidates = candidates_of(run(PRIVATE, train_data=coins()).folder, train_data=coins())
    are_members = np.arange(2 * candidates.pairs) < candidates.pairs
    models = [references.reference_model(candidates, are_members, 1, seed) for seed in (1, 1, 2)]
    first, again, second = (model[0] for model in models)
    assert np.array_equal(first, again)
    assert min(np.abs(first - w).max() for w in (second, state.strategy.final_model()[0])) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "unit", "verdict", "words"),
    [
        pytest.param(BY_SITE, "example", "within", "found together", id="rows of clients"),
        pytest.param(WHOLE_CLIENTS, "client", "within", "two such steps", id="clients"),
        pytest.param(f"{WHOLE_CLIENTS} dp=dp_sgd", "client", "no_bound", "no bound", id="groups"),
        pytest.param(f"{BY_SITE} model=glm dp=dp_sgd", "example", "within", "public", id="glm"),
        pytest.param(
            f"{BY_PERSON} dp=dp_sgd evaluate.epsilon=1", "person", "within", "public", id="people"
        ),
    ],
)
def test_the_unit_decides_the_bound(run, table, settings, unit, verdict, words):
    table.drop(columns=[f"x{n}" for n in range(3, 30)]).to_csv("table.csv", index=False)
    record = audit_run(run(f"{SETTINGS} {settings}").folder, references=2)
    assert (record["unit"], record["verdict"]) == (unit, verdict)
    assert words in " ".join(record["notes"])
    (row,) = record["rates"]
    low, high = row["true_positives_interval"]
    assert (row["allowed"] is None) == (verdict == "no_bound")
    exact = binomtest(round(row["true_positives"] * record["pairs"]), record["pairs"])
    assert (high - low > 1.5 * np.ptp(exact.proportion_ci())) == (words == "found together")


@pytest.mark.slow
def test_only_clients_that_took_part_are_members(run):
    folder = run(f"{OVERFIT} clients.count=10 clients.per_round=1", train_data=coins()).folder
    record = audit_run(folder, references=2, train_data=coins())
    assert record["pairs"] == 50 and record["auc"] > 0.8


class Squares(Task):
    def collate(self, examples):
        return {key: torch.stack([each[key] for each in examples]) for key in ("x", "y")}

    def loss(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["regression", "own task"])
def test_other_tasks_go_by_their_loss(run, kind):
    inputs, targets = torch.randn(200, 200), torch.randn(200)
    given = {"train_data": TensorDataset(inputs, targets)}
    if kind == "own task":
        rows = [{"x": x, "y": y} for x, y in zip(inputs, targets, strict=True)]
        given = {"train_data": rows, "task": Squares(), "model": nn.Linear(200, 1)}
    folder = run(f"{OVERFIT} train.lr=0.1 train.epochs=20 clients.count=1", **given).folder
    record = audit_run(folder, references=2, **given)
    assert record["rates"][0]["true_positives_interval"][0] > 0.2


@pytest.mark.slow
def test_a_language_models_users_are_attacked_on_the_runs_own_engine(run, table):
    pytest.importorskip("peft", reason="the extra hf is not installed")
    texts_and_models()
    words = np.random.default_rng(0).choice(["Good", "Bad", "morrow", "Farewell"], (80, 12))
    pd.DataFrame({"role": range(80), "text": [*map(" ".join, words)]}).to_csv("texts.csv")
    settings = "+experiment=shakespeare_eps8 data.path=texts.csv data.test_fraction=0.5 rounds=2"
    folder = run(f"{settings} clients.per_round=all engine=batched").folder
    record = audit_run(folder, references=2)
    assert (record["unit"], record["verdict"]) == ("client", "within") and record["pairs"] == 29


@pytest.mark.slow
def test_a_lazy_test_set_of_other_clients_is_attacked_client_by_client(run):
    rows = [*coins(160, 200)]
    train = {f"own {n}": coins(4, 200, n + 1) for n in range(40)}
    data = {"train_data": train, "test_data": {n: rows[n::40] for n in range(40)}}
    folder = run(f"{SETTINGS} dp=none engine=batched", **data).folder
    record = audit_run(folder, references=4, **data)
    assert (record["unit"], record["pairs"]) == ("client", 40) and record["auc"] > 0.8


@pytest.mark.slow
def test_objects_from_python_must_be_given_again_as_they_were(run, fl_dp):
    given = {"model": nn.Linear(600, 2), "train_data": coins(100)}
    result = run(OVERFIT, **given)
    ended = fl_dp(f"audit --run {result.folder}")
    assert ended.code == 2 and "fl_dp.audit_run(" in ended.err and "model=..." in ended.err
    with pytest.raises(InputError, match="is not what"):
        audit_run(result.folder, **given | {"train_data": coins(100, seed=1)})
    with pytest.raises(InputError, match="modle= is not"):
        audit_run(result.folder, modle=given["model"])
    given["model"].load_state_dict(result.state_dict)
    with pytest.raises(InputError, match="as it was before training"):
        audit_run(result.folder, **given)


@pytest.mark.slow
def test_the_command_prints_json_and_keeps_a_users_page(fl_dp, table):
    settings = f"{SETTINGS} {BY_SITE} dp.secure_rng=false report=false name='\"<script>\"'"
    assert fl_dp(f"{settings} hydra.run.dir=run").code == 0
    ended = fl_dp("audit --run run --references 2 --confidence 0.9 --json --output out")
    record = json.loads(ended.out)
    assert ended.code == 0 and (record["references"], record["confidence"]) == (2, 0.9)
    assert record["privacy"] == json.loads(Path("run/result.json").read_text())["privacy"]
    assert not Path("run/membership.json").exists()
    page = Path("out/membership.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page

    shown = fl_dp("audit --run run --references 2 --output out").out
    for text in (page, shown):
        assert "proves nothing" in text and "outside the guarantee" in text
    Path("out/membership.html").write_text("Mine")
    assert "would be replaced" in fl_dp("audit --run run --output out").err
    assert Path("out/membership.html").read_text() == "Mine"


def test_data_that_has_changed_or_gone_is_refused(run, table):
    folder = run(f"{OVERFIT} {TABLE}").folder
    table.assign(y=table.y.mask(table.index == 5, 1 - table.y)).to_csv("table.csv", index=False)
    with pytest.raises(InputError, match="nobody can say who its members are"):
        audit_run(folder)
    Path("table.csv").unlink()
    with pytest.raises(InputError, match=r"working directory.*table\.csv: there is no such file"):
        audit_run(folder)
    (folder / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match=r"checkpoint\.pt\. Restore"):
        audit_run(folder)
    assert not (folder / "membership.json").exists()


@pytest.mark.slow_except(every=4)
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model=glm data.test_fraction=0 data.ignore=[site,person]", "no non-members"),
        ("data.test_fraction=0.05", "needs 18 pairs"),
        ("rounds=0", "nothing to attack"),
        ("model=mlp personal.layers=[5]", "personal.layers"),
    ],
)
def test_a_run_that_cannot_be_attacked_is_refused(run, table, settings, words):
    with pytest.raises(InputError, match=words):
        audit_run(run(f"{OVERFIT} {TABLE} {settings}").folder)


@pytest.mark.slow
def test_the_attack_says_that_it_leaves_personal_models_out(run, table):
    record = audit_run(run(f"{OVERFIT} {TABLE} personal.epochs=1").folder, references=2)
    assert any("attack is on the global model" in note for note in record["notes"])


@pytest.mark.slow
def test_an_interrupted_run_is_refused(run, table):
    def interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(f"{OVERFIT} {TABLE} rounds=3", on_round=interrupt)
    with pytest.raises(InputError, match=r"status interrupted.*resume="):
        audit_run("run-0")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--run nodes", "Flower's nodes"),
        ("--run killed", "was killed"),
        ("--run nowhere", "Name the folder of one run"),
        ("--run nodes --references 3", "even number"),
        ("--run nodes --canaries 500", "--canaries does not go with --run"),
        ("--run nodes rounds=3", "Leave out rounds=3"),
        ("--references 4", "--references needs --run"),
    ],
)
def test_bad_input_exits_2(fl_dp, arguments, words):
    shutil.copytree(FIXTURES / "masked_v0.1", "nodes")
    shutil.copy(FIXTURES / "deployed_v1" / "nodes.json", "nodes")
    shutil.copytree(FIXTURES / "run_v4" / "killed", "killed")
    ended = fl_dp(f"audit --json {arguments}")
    assert (ended.code, ended.out) == (2, "") and words in ended.err
