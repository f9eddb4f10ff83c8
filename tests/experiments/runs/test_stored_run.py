"""A run folder of each format must open and resume for ever. Never write these fixtures again."""

import shutil
from pathlib import Path

import pytest
import torch
from experiments.runs.run_cases import record_in

import fl_dp
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.report.reading import read_run


def test_a_format_1_folder_opens_and_resumes_with_its_budgets(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/run_v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored, weights = record_in("run"), torch.load("run/model.pt", weights_only=True)
    assert read_run(Path("run")).record["rounds_completed"] == 2

    reopened = fl_dp.run("resume=run")
    torch.testing.assert_close(reopened.state_dict, weights, rtol=0, atol=0)
    assert reopened.loss == pytest.approx(stored["loss"], rel=1e-4)
    for adversary, guarantee in stored["privacy"].items():
        assert reopened.privacy[adversary]["epsilon"] == pytest.approx(guarantee["epsilon"])

    # Both clients have used two of their three releases, each with μ = 2/z = 1.
    longer = fl_dp.run("resume=run rounds=9")
    assert longer.status == "budget_exhausted"
    assert [row["replies"] for row in longer.metrics if row["replies"]] == [2, 2, 2]
    assert longer.privacy["server"]["epsilon"] == pytest.approx(PrivacyLoss(3).epsilon(1e-5))
    assert torch.load("run/checkpoint.pt", weights_only=True)["format"] == 3
    assert Checkpoint.load(Path("run")).first_format == 1


def test_format_2_resumes_from_a_run_that_ended_and_one_that_was_killed(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/run_v2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    weights = torch.load("run/model.pt", weights_only=True)
    torch.testing.assert_close(fl_dp.run("resume=run").state_dict, weights, rtol=0, atol=0)

    # It was killed after 20 of the same run's 22 rounds.
    resumed = fl_dp.run("resume=killed")
    torch.testing.assert_close(resumed.state_dict, weights)
    assert [row["round"] for row in resumed.metrics] == list(range(1, 23))
    assert Checkpoint.load(Path("killed")).first_format == 2

    longer = fl_dp.run("resume=killed rounds=30")
    assert longer.status == "budget_exhausted"
    assert longer.privacy["server"]["epsilon"] == pytest.approx(PrivacyLoss(23).epsilon(1e-5))


def test_format_3_keeps_its_default_noise_its_split_and_its_notes(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/run_v3", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored, weights = record_in("run"), torch.load("run/model.pt", weights_only=True)
    assert [note.as_json() for note in read_run(Path("run")).record["notes"]] == stored["notes"]
    reopened = fl_dp.run("resume=run")
    torch.testing.assert_close(reopened.state_dict, weights, rtol=0, atol=0)
    assert reopened.loss == pytest.approx(stored["loss"], rel=1e-4)

    # The same run with other noise, which was killed after one of its three rounds.
    resumed = fl_dp.run("resume=killed rounds=4")
    assert [row["replies"] for row in resumed.metrics] == [2, 0, 2, 2]
    assert resumed.noise_multiplier == stored["noise_multiplier"]
    # The server may have seen the lost round, and the public saw three models as before.
    assert resumed.privacy["server"]["epsilon"] > stored["privacy"]["server"]["epsilon"]
    assert resumed.privacy["public"] == pytest.approx(stored["privacy"]["public"])
