"""What fl-dp 0.2 wrote opens and resumes, and does not export where its ε was too low."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from command_line import fl_dp as fl_dp
from experiments.runs.run_cases import record_in
from experiments.runs.runs_of_0_2 import AUGMENTED, ENDED, RUNS, SHARED, given_to

from fl_dp import ClientLedger, predict, run
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger
from fl_dp.results.report.reading import read_run

FAULTS = {
    "seeded": "many times too low",
    "stratified": "many times too low",
    "float64": "low bits",
    "generator": "kept state",
}


@pytest.fixture(autouse=True)
def _stored(fl_dp, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/runs_v0.2", tmp_path, dirs_exist_ok=True)


def epsilons(privacy):
    return {adversary: stated["epsilon"] for adversary, stated in privacy.items()}


@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"killed"}))
def test_a_result_opens_whole(name):
    stored, opened = record_in(name), read_run(Path(name))
    assert len(opened.rows) == stored["rounds_completed"]
    assert epsilons(opened.record["privacy"]) == epsilons(stored["privacy"])
    assert opened.record["scores"] == stored["scores"]
    assert not {note.code for note in opened.record["notes"]} & {"unknown"}


@pytest.mark.parametrize("name", ENDED)
def test_a_finished_run_resumes_unchanged(name):
    stored, weights = record_in(name), torch.load(f"{name}/model.pt")
    result = run(f"resume={name}", **given_to(name))
    torch.testing.assert_close(result.state_dict, weights, rtol=0, atol=0)
    assert epsilons(result.privacy) == pytest.approx(epsilons(stored["privacy"]))
    assert result.loss == pytest.approx(stored["loss"], rel=1e-4)


def test_a_seeded_run_keeps_its_split_and_its_noise_under_the_command_that_began_it():
    result = run(f"{SHARED} {RUNS['seeded']} resume=seeded")
    torch.testing.assert_close(result.state_dict, torch.load("seeded/final.pt"))
    assert (result.seeded_noise, result.noise_multiplier) == (True, 0.125)


@pytest.mark.parametrize("name", ["per_client", "adaptive"])
def test_an_interrupted_run_ends_on_its_target(name):
    stored, result = record_in(name), run(f"resume={name}")
    assert (result.status, result.rounds_completed) == ("finished", 4)
    assert result.noise_multiplier == stored["noise_multiplier"]
    assert 2.95 < result.privacy["public"]["epsilon"] <= 3


def test_a_killed_run_pays_for_the_round_that_it_lost():
    result = run("resume=killed")
    assert [row["replies"] for row in result.metrics] == [2, 2, 0, 2]
    assert 2.95 < result.privacy["server"]["epsilon"] <= 3


@pytest.mark.slow
def test_a_report_names_each_run_whose_epsilon_was_too_low(fl_dp):
    ended = fl_dp("report .")
    warnings = [line for line in ended.err.splitlines() if line.startswith("Warning")]
    named = {name: line for name in RUNS for line in warnings if f"{name}:" in line}
    assert (ended.code, named.keys()) == (0, FAULTS.keys())
    page = Path("report.html").read_text()
    assert all(words in named[name] and words in page for name, words in FAULTS.items())


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"seeded"}))
def test_such_a_run_does_not_export(fl_dp, name, resumed):
    if resumed:
        run(f"resume={name}", **given_to(name))
    ended = fl_dp(f"export {name} out")
    assert ended.code == 2 and FAULTS[name] in ended.err
    assert not Path("out").exists()


def test_a_sound_run_exports(fl_dp):
    assert fl_dp("export sound out").code == 0
    pd.testing.assert_frame_equal(predict("out", "test.csv"), predict("sound_export", "test.csv"))


def test_a_run_on_datasets_exports_once_a_resume_has_seen_that_they_are_tensors(fl_dp):
    assert "Datasets" in fl_dp("export datasets out").err
    run("resume=datasets", **given_to("datasets"))
    assert fl_dp("export datasets out").code == 0


@pytest.mark.parametrize("name", AUGMENTED)
def test_one_whose_datasets_kept_state_resumes_and_never_exports(fl_dp, name):
    for _ in range(2):
        assert run(f"resume={name}", **given_to(name)).rounds_completed == 4
        assert "Datasets" in fl_dp(f"export {name} out").err


@pytest.mark.parametrize("name", ["sound", "stratified"])
def test_an_export_still_predicts(name):
    expected = pd.read_csv(f"{name}.csv")
    pd.testing.assert_frame_equal(predict(f"{name}_export", "test.csv"), expected, atol=1e-6)


def test_its_ledgers_keep_what_they_spent():
    loss = PrivacyLoss.gaussian(2, 0.125, 8)
    with ReleaseLedger.open(Path("releases.sqlite"), Budget(max_epsilon=3), b"fixture") as ledger:
        assert ledger.lifetime() == loss + loss
        assert ledger.release(Charge("bb", loss, "example", "0"), pytest.fail) == b"update"
    with ClientLedger(0.5, 2, "monday", b"fixture", "values.sqlite") as ledger:
        assert (ledger.spent(), ledger.report(2, pytest.fail)) == (0.5, 7)
