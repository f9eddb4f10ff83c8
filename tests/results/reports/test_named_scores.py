"""A task's own scores, from its evaluation to every place that shows them."""

import csv
import io
import shutil
from html import unescape
from pathlib import Path

import pytest
from experiments.runs.run_cases import record_in, resume, start
from results.reports.test_report_command import ODD, plot_text

from fl_dp.results.folder import COLUMNS
from fl_dp.results.report.comparison import Score, compare, settings_of
from fl_dp.results.report.reading import read_run
from fl_dp.results.report.tables import main_table, summary_csv
from fl_dp.results.scores import score_text
from fl_dp.training.evaluation import Evaluation

NAME = f"{ODD} [/b]"
SCORES = {NAME: 1234567.8, "accuracy": 85.0, "tiny": 1.5e-6, "r2": None, "loss": 0.5}
CLIENTS = {"<i>north": {"examples": 7, NAME: 2.5, "loss": None}, "south": {"examples": 3}}
RELEASED = Path(__file__).parents[2] / "fixtures/runs_v0.1/local"


def score_as(monkeypatch, scores):
    monkeypatch.setattr(
        "fl_dp.experiments.state.RunState.evaluate", lambda state: Evaluation(scores)
    )
    monkeypatch.setattr("fl_dp.experiments.state.client_scores", lambda *_: CLIENTS)
    monkeypatch.setattr("fl_dp.training.preparation.scores_on", lambda *_: (scores, []))


def table_in(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


@pytest.mark.slow
def test_scores_reach_the_rows_files_terminal_and_page(tmp_path, monkeypatch, capsys):
    score_as(monkeypatch, SCORES)
    seen = []
    result = start(tmp_path, "eval_every=2 report=true", on_round=seen.append)
    assert [list(row) for row in seen] == [[*COLUMNS, NAME, "tiny", "r2"]] * 5
    assert [row["tiny"] for row in seen] == [None, 1.5e-6, None, 1.5e-6, 1.5e-6]
    assert result.metrics == seen
    assert table_in(tmp_path / "metrics.csv")[1][f"'{NAME}"] == "1234567.8"
    record = record_in(tmp_path)
    assert list(record["scores"].items()) == list(SCORES.items())
    assert (record["accuracy"], record["auc"], record["per_client"]) == (85.0, None, CLIENTS)
    assert f"Round 2/5  {NAME} 1,234,568" in capsys.readouterr().out
    assert "accuracy 85.000, tiny 1.5e-06, r2 not finite, loss 0.500" in repr(result)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<i>" not in page and NAME in unescape(page)
    assert "outside the guarantee" in page.partition("By client")[2]
    assert "<td>&lt;i&gt;north</td><td>7</td>" in page and "=SUM(1)" in plot_text(page)
    assert read_run(tmp_path).rows[1][NAME] == 1234567.8


def test_a_resumed_run_gains_columns_in_every_row(tmp_path, monkeypatch):
    score_as(monkeypatch, {"accuracy": 0.5, "loss": 1.0})
    start(tmp_path, "rounds=2")
    score_as(monkeypatch, {"f1": 0.25, "accuracy": 0.5, "loss": 1.0})
    files = []
    result = resume(
        tmp_path,
        "rounds=4 eval_every=2",
        on_round=lambda row: files.append([r["f1"] for r in table_in(tmp_path / "metrics.csv")]),
    )
    assert files == [["", "", ""], ["", "", "", "0.25"]]
    assert [row["f1"] for row in result.metrics] == [None, None, None, 0.25]


def test_a_score_that_first_applies_in_a_later_round_gains_a_column(tmp_path, monkeypatch):
    files = []

    def on_round(row):
        files.append([line.get("late") for line in table_in(tmp_path / "metrics.csv")])
        score_as(monkeypatch, {"late": 2.0, "loss": 1.0})

    start(tmp_path, "rounds=2", on_round=on_round)
    assert files == [[None], ["", "2.0"]]


@pytest.mark.slow
def test_a_sweep_shows_the_headline_score(fl_dp, tmp_path, monkeypatch):
    score_as(monkeypatch, SCORES)
    ended = fl_dp("-m model=linear clients.count=8 rounds=0 report=false hydra.sweep.dir=s")
    assert ended.code == 0 and f"Job 0: finished, {NAME} 1,234,568" in ended.out
    assert ended.out.count(NAME) == 2
    [row] = table_in(tmp_path / "s/summary.csv")
    assert (row[f"'{NAME}_mean"], row["accuracy_mean"]) == ("1234567.8", "85.0")
    assert row["r2_mean"] == row["auc_mean"] == ""
    assert r"5\% \& a\_b" in (tmp_path / "s/summary.tex").read_text()
    assert "=SUM(1)" in plot_text((tmp_path / "s/report.html").read_text())


def test_figures_of_any_size_are_readable():
    shown = [score_text(value) for value in (0, 1.234e-6, -0.5, 85, -1e9, 1e30)]
    assert shown == ["0.000", "1.23e-06", "-0.500", "85.000", "-1,000,000,000", "1e+30"]
    assert str(Score(0.7, 0.0004)) == "0.700 ± 0.000"
    assert str(Score(2e-6, 1e-7)) == "2e-06 ± 1e-07"


def test_an_older_run_has_scores_and_differs_only_in_what_it_set(tmp_path, real_run):
    old = read_run(shutil.copytree(RELEASED, tmp_path / "old"))
    names = ("accuracy", "balanced_accuracy", "loss")
    assert list(old.record["scores"].items()) == [(n, record_in(RELEASED)[n]) for n in names]
    before, now = settings_of(old), settings_of(read_run(real_run))
    for key in ("name", "task.name", "algorithm.name", "noise.name"):
        assert before[key] == now[key]
    from_a_file = read_run(RELEASED.parents[1] / "run_v1/run")
    assert settings_of(from_a_file)["data.lazy"] is now["data.lazy"] is False


@pytest.mark.parametrize("role", ["task", "algorithm", "noise"])
def test_given_objects_replace_their_group_and_are_told_apart(stored, role):
    key = f"given.{role}"
    changes = ({key: "A"}, {key: "A", f"config.{role}.name": "unused"}, {key: "B"}, {})
    comparison = compare([read_run(stored(change)) for change in changes])
    assert [len(group.runs) for group in comparison.groups] == [2, 1, 1]


def test_a_name_stands_for_what_its_runs_share(stored):
    ours = {"config.name": "Ours", "config.server.lr": 9}
    comparison = compare(
        [
            read_run(stored(change))
            for change in (
                {"config.name": "Theirs"},
                ours,
                ours | {"config.dp.noise_multiplier": 3},
                ours | {"config.train.lr": 0.1},
            )
        ]
    )
    assert [row[0] for row in main_table(comparison)[0][1:]] == [
        "Theirs",
        "Ours, train.lr=0.5, dp.noise_multiplier=2",
        "Ours, train.lr=0.5, dp.noise_multiplier=3",
        "Ours, train.lr=0.1, dp.noise_multiplier=2",
    ]
    curves = [name for name, _ in comparison.curves("public", "accuracy")]
    assert curves == ["Theirs", "Ours, train.lr=0.5", "Ours, train.lr=0.1"]
    assert "\nTheirs,finished" in summary_csv(comparison)
