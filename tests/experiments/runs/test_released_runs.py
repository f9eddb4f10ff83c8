"""What fl-dp 0.1 wrote opens and resumes, and says so where its guarantee was wrong."""

import shutil
from pathlib import Path

import pytest
import torch
from command_line import fl_dp as fl_dp
from experiments.runs.released_runs import RUNS, given_to, masked_with_soft_labels
from experiments.runs.run_cases import record_in

from fl_dp import run
from fl_dp.results.report.reading import read_run

FAULTS = {
    "batched": "is too low",
    "adaptive": "is too low",
    "tiny_delta": "may be too low",
    "dp_sgd": "risk is understated",
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "fixtures/runs_v0.1", tmp_path / "runs")


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_with_its_model_its_noise_and_what_it_spent(stored, name):
    before, weights = record_in(stored / name), torch.load(stored / name / "model.pt")
    assert len(read_run(stored / name).rows) == 2
    if not before["config"]["dp"]["target_epsilon"]:
        reopened = run(f"resume={stored / name} rounds=2", **given_to(name))
        torch.testing.assert_close(reopened.state_dict, weights, rtol=0, atol=0)
    result = run(f"resume={stored / name} rounds=4", **given_to(name))
    assert (result.status, result.rounds_completed) == ("finished", 4)
    for key in ("noise_multiplier", "laplace_scale", "seeded_noise"):
        assert result.record[key] == before[key]
    for adversary, planned in before["planned_privacy"].items():
        spent, earlier = (
            each[adversary]["epsilon"] for each in (result.privacy, before["privacy"])
        )
        assert spent is earlier is None or spent >= earlier
        # Two accounts were at fault, and a plan cannot foresee who drops out or declines.
        is_foreseen = name != "distributed" and (name, adversary) != ("local", "public")
        if spent and is_foreseen and name not in ("adaptive", "tiny_delta"):
            assert spent == pytest.approx(planned["epsilon"], rel=1e-3)
    again = run(f"resume={stored / name}", **given_to(name))
    torch.testing.assert_close(again.state_dict, result.state_dict, rtol=0, atol=0)


def test_a_report_names_each_run_whose_guarantee_was_wrong(fl_dp, stored):
    ended = fl_dp(f"report {stored}")
    warnings = [line for line in ended.err.splitlines() if line.startswith("Warning")]
    named = {name: line for name in RUNS for line in warnings if f"{stored / name}:" in line}
    assert (ended.code, named.keys()) == (0, FAULTS.keys())
    page = (stored / "report.html").read_text()
    assert all(words in named[name] and words in page for name, words in FAULTS.items())


@pytest.mark.slow
def test_resuming_restates_an_account_but_cannot_mend_the_training(fl_dp, stored):
    results = {name: run(f"resume={stored / name}", **given_to(name)) for name in FAULTS}
    for name in FAULTS:
        assert ("Warning" in fl_dp(f"report {stored / name}").err) == (name == "batched")
    assert "is too low" in (stored / "batched/report.html").read_text()
    assert "guarantee overstated" in (stored / "batched/summary.csv").read_text()
    assert results["adaptive"].privacy["public"]["epsilon"] > 4
    # No row keeps an ε that was too low.
    for name in ("adaptive", "tiny_delta"):
        epsilons = [row["epsilon_public"] for row in results[name].metrics]
        assert epsilons[:2] == [None, None] and 0 < epsilons[2] <= epsilons[3]
    assert any("start a new run" in text for text in record_in(stored / "adaptive")["warnings"])


def test_a_run_resumes_with_the_tensors_that_it_released_and_the_loss_that_it_had(tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures/masked_v0.1"
    weights = torch.load(shutil.copytree(fixture, tmp_path / "run") / "model.pt")
    reopened = run(f"resume={tmp_path / 'run'}", **masked_with_soft_labels())
    torch.testing.assert_close(reopened.state_dict, weights, rtol=0, atol=0)
    assert reopened.loss == pytest.approx(record_in(fixture)["loss"], rel=1e-4)
    assert (
        run(f"resume={tmp_path / 'run'} rounds=3", **masked_with_soft_labels()).status == "finished"
    )
