"""Terminals without ε, and working directories that cannot be written."""

import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from command_line import TINY, ended, result_in, started

FIXTURES = Path(__file__).parents[1] / "fixtures"
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="even root cannot write in /proc")


def printed(encoding, action):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(terminal):
        outcome = action()
    assert terminal.errors == "strict"
    terminal.flush()
    return outcome, terminal.buffer.getvalue().decode(encoding)


@pytest.mark.slow_except("ascii-epsilon *")
@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("ascii", "--help"),
        ("cp1252", "study --help"),
        ("ascii", "audit --help"),
        ("latin-1", TINY),
        ("ascii", f"epsilon {TINY}"),
        ("cp1252", f"report {FIXTURES}/run_v1 --output out"),
    ],
)
def test_a_terminal_without_epsilon_gets_an_escape(fl_dp, encoding, line):
    run, text = printed(encoding, lambda: fl_dp(line))
    assert run.code == 0 and r"\u03b5" in text


def test_so_does_a_python_program_that_prints_its_result(run):
    _, text = printed("ascii", lambda: print(run(TINY)))
    assert r"Planned \u03b5" in text and "Finished 2 rounds" in text


@pytest.mark.slow
def test_a_parallel_sweep_in_the_c_locale(tmp_path):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    line = f"-m {TINY} seed=0,-1 hydra/launcher=joblib hydra.launcher.n_jobs=2 hydra.sweep.dir=s"
    (folder := tmp_path / "café").mkdir()
    with started(line, folder, env=os.environ | plain) as process:
        sweep = ended(process)
    assert sweep.err.endswith("Error: 1 of 2 jobs failed.\n") and r"\u03b5" in sweep.out
    assert "café" in (folder / "s/summary.csv").read_text("utf-8")


@needs_proc
@pytest.mark.parametrize(
    ("line", "key"),
    [(TINY, "hydra.run.dir"), (f"-m {TINY} seed=0,1", "hydra.sweep.dir")],
)
def test_an_unwritable_directory_is_named(fl_dp, monkeypatch, line, key):
    monkeypatch.chdir("/proc")
    run = fl_dp(line)
    [message] = run.err.splitlines()
    assert run.code == 2 and "Cannot write to /proc/outputs" in message and key in message


@pytest.mark.slow
@needs_proc
def test_a_run_that_writes_elsewhere_needs_no_writable_directory(fl_dp, monkeypatch, tmp_path):
    monkeypatch.chdir("/proc")
    assert fl_dp(f"{TINY} hydra.run.dir={tmp_path}").code == 0
    assert fl_dp(f"resume={tmp_path} rounds=3").code == 0
    assert result_in(tmp_path)["rounds_completed"] == 3


def test_a_deleted_directory_is_named(fl_dp, run, monkeypatch, tmp_path):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for line in (TINY, f"-m {TINY} seed=0,1", "study", "epsilon", "audit"):
        refused = fl_dp(line)
        assert refused.code == 2 and "working directory has been deleted" in refused.err
    with pytest.raises(ValueError, match="working directory has been deleted"):
        run(TINY)
