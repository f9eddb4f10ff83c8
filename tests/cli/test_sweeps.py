import csv
import os
import re
import signal
import time

import pytest
import torch
from command_line import PATIENCE, TINY, ended, result_in, started

SWEEP = f"-m {TINY} dp.noise_multiplier=0.125 hydra.sweep.dir=sweep"
MODELS = """
import os, sys, torch

class Net(torch.nn.Linear):
    def __init__(self, fate):
        super().__init__(784, 10)
        self.fate = fate
        with open(f"threads-{os.getpid()}", "w") as file:
            file.write(str(torch.get_num_threads()))
        if fate == "exits":
            sys.exit(3)
        if fate == "dies":
            os._exit(9)

    def forward(self, images):
        if self.fate == "breaks" and self.training and len(images) > 4:
            raise ArithmeticError("broken layer")
        if self.fate == "is_stopped" and self.training and len(images) > 4:
            raise KeyboardInterrupt
        return super().forward(images.flatten(1))
"""
FATED = f"{SWEEP.replace('linear', 'custom')} model._target_=fated.Net +model.fate="


@pytest.fixture(autouse=True)
def fated_model(tmp_path):
    (tmp_path / "fated.py").write_text(MODELS)


def summary(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def statuses(folder):
    return [result_in(job)["status"] for job in sorted(folder.glob("[0-9]*"))]


@pytest.mark.slow
def test_failed_jobs_are_named_and_the_others_finish(fl_dp, tmp_path):
    sweep = fl_dp(f"{FATED}breaks,exits,works train.lr=-1,0.1")
    assert sweep.code == 1
    assert statuses(tmp_path / "sweep") == [*["failed"] * 5, "finished"]
    warning, *failures, last = sweep.err.splitlines()
    assert warning == "Warning: Round 1 was cut short, and the ε includes it."
    assert last == "Error: 5 of 6 jobs failed." and len(failures) == 5
    page = (tmp_path / "sweep/report.html").read_text()
    for job, (overrides, cause) in enumerate(
        [
            ("+model.fate=breaks train.lr=-1", "train.lr=-1 is not valid"),
            ("+model.fate=breaks train.lr=0.1", "broken layer"),
            ("+model.fate=exits train.lr=-1", "train.lr=-1 is not valid"),
            ("+model.fate=exits train.lr=0.1", "SystemExit: 3"),
        ]
    ):
        assert overrides in failures[job] and cause in failures[job]
        assert overrides in page and cause in page
        assert cause in result_in(tmp_path / f"sweep/{job}")["error"]
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["finished", *["failed"] * 5]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_second_sweep_replaces_only_jobs_that_never_began(fl_dp, tmp_path):
    assert fl_dp(f"{SWEEP} seed=0,1,-1").code == 1
    kept = [tmp_path / f"sweep/{job}/result.json" for job in (0, 1)]
    before = [path.read_bytes() for path in kept]
    again = fl_dp(f"{SWEEP} seed=5,-6,2")
    assert again.code == 1 and "already holds a run" in again.err and "seed=-6 is not" in again.err
    assert [path.read_bytes() for path in kept] == before
    assert summary(tmp_path / "sweep")[0]["seeds"] == "0 1 2"


@pytest.mark.slow
def test_a_sweep_in_which_every_job_fails_has_a_report(fl_dp, tmp_path):
    assert fl_dp(f"{SWEEP} train.lr=nan,-1").code == 1
    assert fl_dp("report sweep").code == 0
    assert "train.lr=nan" in (tmp_path / "sweep/report.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_an_interrupt_ends_the_sweep_and_keeps_what_finished(fl_dp, tmp_path):
    sweep = fl_dp(f"{FATED}works,is_stopped,never_starts")
    assert sweep.code == 130
    assert re.search(r"^Not started: .*fate=never_starts", sweep.err, re.M)
    assert "fate=never_starts" in (tmp_path / "sweep/report.html").read_text()
    assert fl_dp("report sweep").code == 0
    assert statuses(tmp_path / "sweep") == ["finished", "interrupted"]
    listed = [row["status"] for row in summary(tmp_path / "sweep")]
    assert listed == ["finished", "interrupted", "not started"]


@pytest.mark.slow
def test_a_sweep_across_mechanisms_leaves_eight_results(fl_dp, tmp_path):
    sweep = fl_dp(
        "-m dp=update_gaussian,post_training_gaussian dp.clip_scope=global,per_layer "
        "dp.noise_multiplier=0.05,0.5 rounds=3 clients.per_round=4"
    )
    [folder] = tmp_path.glob("outputs/*/*")
    assert (sweep.code, statuses(folder)) == (0, ["finished"] * 8)
    assert len({row["setting"] for row in summary(folder)}) == 8


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.usefixtures("blank_figures")
def test_a_parallel_sweep_matches_a_serial_one(fl_dp, tmp_path, launcher):
    if launcher == "submitit_local":
        pytest.importorskip("submitit", reason="hydra-submitit-launcher is not installed")
    line = f"{FATED}works seed=0,-1,1"
    workers = "hydra.launcher.n_jobs=2" if launcher == "joblib" else ""
    parallel = f"{line.replace('hydra.sweep.dir=sweep', '')} hydra/launcher={launcher} {workers}"
    with started(parallel, tmp_path) as process:
        sweep = ended(process)
    assert sweep.code == 1 and "seed=-1 is not valid" in sweep.err and "Traceback" not in sweep.err
    [folder] = tmp_path.glob("outputs/*/*")
    assert [row["status"] for row in summary(folder)] == ["finished", "failed"]
    fl_dp(line)
    for job in ("0", "2"):
        weights = [torch.load(sweep / job / "model.pt") for sweep in (folder, tmp_path / "sweep")]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_joblib_shares_out_threads_and_reports_a_worker_that_dies(tmp_path):
    from joblib import cpu_count

    line = f"{FATED}dies,dies,dies,dies,works hydra/launcher=joblib hydra.launcher.n_jobs=2"
    with started(line, tmp_path, env=os.environ | {"OMP_NUM_THREADS": str(cpu_count())}) as process:
        sweep = ended(process)
    assert sweep.code == 1 and "cut short" in sweep.err and "Traceback" not in sweep.err
    assert {row["status"] for row in summary(tmp_path / "sweep")} == {"unfinished", "not started"}
    assert "out of memory" in sweep.err.splitlines()[-1]
    assert re.search(r"^Not started: .*fate=works", sweep.err, re.M)
    threads = [int(text) for path in tmp_path.glob("threads-*") if (text := path.read_text())]
    assert max(threads) <= max(1, cpu_count() // 2)


@pytest.mark.slow
def test_ctrl_c_ends_a_parallel_sweep(tmp_path):
    line = f"{SWEEP} rounds=1,100000,100001 hydra/launcher=joblib hydra.launcher.n_jobs=2"
    with started(line, tmp_path) as process:
        deadline = time.monotonic() + PATIENCE
        while not all((tmp_path / f"sweep/{job}/metrics.csv").exists() for job in range(3)):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        sweep = ended(process)
    assert sweep.code == 130 and "Traceback" not in sweep.err
    first, *stopped = [row["status"] for row in summary(tmp_path / "sweep")]
    assert first == "finished" and len(stopped) == 2
    assert set(stopped) == {"interrupted"}
