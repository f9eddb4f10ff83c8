import json
import os
import pty
import re
import signal
from contextlib import suppress

import pytest
import torch
from command_line import TINY, ended, result_in, started


def test_a_run_prints_plain_lines_and_fills_its_folder(fl_dp, tmp_path):
    run = fl_dp(f"{TINY} dp.noise_multiplier=0.125 report=true")
    assert (run.code, run.err) == (0, "")
    assert re.search(r"^Round 2/2  accuracy 0\.\d+  ε server [\d.]+, public [\d.]+$", run.out, re.M)
    assert "Against the server" in run.out and "Against the public" in run.out
    assert "\x1b" not in run.out and "\r" not in run.out
    [folder] = tmp_path.glob("outputs/*/*")
    names = {path.name for path in folder.iterdir()}
    assert names >= {"result.json", "metrics.csv", "model.pt", "report.html"}


def test_epsilon_foretells_the_run(fl_dp, tmp_path):
    words, figures = fl_dp(f"epsilon {TINY}"), fl_dp(f"epsilon --json {TINY}")
    assert not list(tmp_path.iterdir())
    run = fl_dp(f"{TINY} hydra.run.dir=run")
    assert (words.code, figures.code) == (0, 0)
    result, foretold = result_in(tmp_path / "run"), json.loads(figures.out)
    for key in ("privacy", "risk", "noise_multiplier"):
        assert foretold[key] == result[key]
    headlines = re.findall("^Against.*", words.out, re.M)
    assert len(headlines) == 2 and headlines == re.findall("^Against.*", run.out, re.M)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", ["1e-300", "1e-3", "1e300"])
def test_extreme_dirichlet_alphas_run(fl_dp, tmp_path, alpha):
    line = f"{TINY} clients.count=40 partition=dirichlet partition.alpha={alpha} hydra.run.dir=run"
    assert fl_dp(line).code == 0
    assert result_in(tmp_path / "run")["status"] == "finished"


@pytest.mark.filterwarnings("error:.*experimental")
def test_the_experimental_warning_comes_once_on_stderr(fl_dp):
    run = fl_dp(f"{TINY} dp=post_training_gaussian")
    assert (run.code, run.err.count("is experimental"), run.out.count("is experimental")) == (
        0,
        1,
        0,
    )


@pytest.mark.slow
def test_ctrl_c_leaves_a_readable_result(tmp_path):
    with started(f"{TINY} rounds=100000 report=true hydra.run.dir=run", tmp_path) as process:
        next(line for line in process.stdout if line.startswith("Round 2/"))
        process.send_signal(signal.SIGINT)
        run = ended(process)
    assert run.code == 130 and "Traceback" not in run.err
    result = result_in(tmp_path / "run")
    assert result["status"] == "interrupted" and result["rounds_completed"] >= 2
    assert torch.load(tmp_path / "run/model.pt", weights_only=True)
    assert "was interrupted" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "80"}, b""
    with started(TINY, tmp_path, stdout=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):
            while more := screen.read(4096):
                shown += more
        assert ended(process).code == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"━+ 2/2 .* accuracy 0\.\d+  ε server [\d.]+, public [\d.]+", text)
    assert "Round 1/2" not in text
