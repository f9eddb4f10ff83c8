"""Signals to real `fl-dp` processes, as a terminal, Docker and Slurm send them."""

import csv
import os
import signal
import time

import psutil
import pytest
from command_line import PATIENCE, TINY, ended, result_in, started
from federation.ray.comparison import living, wait_until

pytestmark = pytest.mark.slow
JOBLIB = "hydra/launcher=joblib hydra.launcher.n_jobs"


def stopped(line, folder, ready, send, number=signal.SIGTERM):
    """Signals the command once `ready` holds, and checks that it ends with all that it started."""
    # Nobody reads a pipe meanwhile, and a full one would block the run.
    with (folder / "out").open("w") as out, started(line, folder, stdout=out) as process:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        outcome = ended(process)
        wait_until(lambda: not living(family), 30)
    assert outcome.code == 128 + number and "Traceback" not in outcome.err, outcome.err
    return outcome


def training(*folders):
    return lambda: all((folder / "metrics.csv").exists() for folder in folders)


def listed(sweep):
    with (sweep / "summary.csv").open(newline="") as file:
        return [row["status"] for row in csv.DictReader(file)]


def again_and_again(pid, number):
    for _ in range(20):
        os.kill(pid, number)
        time.sleep(0.01)


def test_sigterm_leaves_a_runs_result_and_report(tmp_path):
    line, folder = f"{TINY} rounds=100000 report=true hydra.run.dir=run", tmp_path / "run"
    stopped(line, tmp_path, training(folder), again_and_again)
    assert result_in(folder)["status"] == "interrupted" and result_in(folder)["accuracy"]
    assert "was interrupted" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("command", "send", "number", "running", "waiting"),
    [
        ("study seed=0", os.kill, signal.SIGTERM, 1, 6),
        (f"-m seed=0,1,2,3,4 {JOBLIB}=2", os.kill, signal.SIGTERM, 2, 3),
        (f"-m seed=0,1,2 {JOBLIB}=2", os.killpg, signal.SIGINT, 2, 1),
        # Two workers are idle.
        (f"-m seed=0 {JOBLIB}=3", os.killpg, signal.SIGTERM, 1, 0),
    ],
)
def test_a_stopped_sweep_has_each_result_and_lists_the_rest(
    command, send, number, running, waiting, tmp_path
):
    sweep = tmp_path / "sweep"
    jobs = [sweep / str(job) for job in range(running)]
    line = f"{command} {TINY} rounds=100000 hydra.sweep.dir=sweep"
    outcome = stopped(line, tmp_path, training(*jobs), send, number)
    assert [result_in(job)["status"] for job in jobs] == ["interrupted"] * running
    assert listed(sweep) == ["interrupted"] * running + ["not started"] * waiting
    # A study names five of its seven runs, to stay brief.
    unnamed = 2 if command.startswith("study") else 0
    assert outcome.err.count("Not started: ") == waiting - unnamed
    assert ("And 2 more, in the report." in outcome.err) == bool(unnamed)
    assert (sweep / "report.html").read_text().count("<td>not started</td>") == waiting


def test_sigterm_ends_an_audit_without_a_verdict(tmp_path):
    line = f"audit {TINY} dp.noise_multiplier=2 --canaries 100000 hydra.run.dir=audit"
    stopped(line, tmp_path, (tmp_path / "audit").exists, os.kill)
    assert not list(tmp_path.glob("audit/[!.]*"))
