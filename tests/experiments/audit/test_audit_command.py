import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fl_dp import cli
from fl_dp.privacy import mechanism

PUBLIC = "engine=batched rounds=1 clients.count=20 clients.per_round=20 dp.noise_multiplier=0.3"
PUBLIC += " dp.secure_rng=false"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`fl-dp` on a tiny table. Gives the exit status, stdout and stderr."""
    table = tmp_path / "<script>.csv"
    table.write_text("x,y\n" + "".join(f"{row / 7},{row % 2}\n" for row in range(100)))
    data = ["data=file", f"data.path='{table}'", "data.label=y", f"hydra.run.dir='{tmp_path}/out'"]
    data.append("data.prepare=exact")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def call(arguments):
        monkeypatch.setattr(sys, "argv", ["fl-dp", *arguments.split(), *data])
        try:
            status = cli.main()
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return call


@pytest.mark.slow
def test_json_is_alone_on_stdout_and_claims_what_epsilon_does(command, tmp_path):
    status, out, _ = command(f"audit {PUBLIC} --json --canaries 600 --confidence 0.9")
    record, stated = json.loads(out), json.loads(command(f"epsilon {PUBLIC} --json")[1])
    assert (status, record["refuted"], record["confidence"]) == (0, False, 0.9)
    assert record["privacy"] == stated["privacy"]
    assert record["claimed_epsilon"] == stated["privacy"]["public"]["epsilon"]
    assert 0.5 < record["epsilon_lower_bound"] < record["claimed_epsilon"]
    assert record["format"] == 1
    stored = json.loads((Path(__file__).parents[2] / "fixtures/audit_v1.json").read_text())
    assert stored["format"] == 1 and stored.keys() <= record.keys()
    assert json.loads((tmp_path / "out/audit.json").read_text()) == record

    page = (tmp_path / "out/audit.html").read_text()
    assert "Not refuted" in page
    assert "&lt;script&gt;.csv" in page
    assert not re.search("<script|https?:", page)
    plot = base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).decode()
    assert "The attack on steady canaries" in plot
    assert "allows" in plot
    assert "mathdefault" not in plot

    status, out, error = command(f"audit {PUBLIC} --canaries 100")
    assert (status, out) == (2, "")
    assert "already holds an audit" in error
    assert json.loads((tmp_path / "out/audit.json").read_text()) == record


def test_a_refuted_claim_exits_1(command, monkeypatch):
    monkeypatch.setattr(mechanism, "draw_noise", lambda noise, stream, scale, like: 0 * like)
    status, out, _ = command(f"audit {PUBLIC} --canaries 200 report=false")
    assert status == 1
    assert "Refuted. Against the public" in out
    assert "Against the server" in out


@pytest.mark.slow
def test_a_claim_that_no_outcome_could_refute_is_flagged(command):
    status, _, error = command(f"audit {PUBLIC} --adversary server --canaries 100 report=false")
    assert status == 0
    assert re.search("No outcome can refute.*--adversary public", error)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("dp=none clients.count=20", "no guarantee"),
        ("--canaries 3", "--canaries=3"),
        ("--confidence 95", "--confidence=95"),
        ("--confidence nan", "--confidence=nan"),
        ("dp.noise_multiplyer=2", "Did you mean dp.noise_multiplier"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(command, tmp_path, arguments, words):
    status, out, error = command(f"audit --json {arguments}")
    assert (status, out) == (2, "")
    assert words in error
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_documented_audit_finds_at_least_2_5_of_4_38_within_2_gb(tmp_path):
    # Seeded, since the bound is an estimate that scatters by some tenths.
    arguments = ["audit", "dp.noise_multiplier=2", "rounds=1", "dp.secure_rng=false", "--json"]
    process = psutil.Popen(
        [sys.executable, "-m", "fl_dp", *arguments], cwd=tmp_path, stdout=subprocess.PIPE
    )
    peak, out = 0, None
    while out is None:
        peak = max(peak, process.memory_info().rss)
        try:
            out, _ = process.communicate(timeout=0.2)
        except subprocess.TimeoutExpired:
            continue
    record = json.loads(out)
    assert process.returncode == 0
    assert record["claimed_epsilon"] == pytest.approx(4.38, abs=0.005)
    assert 2.5 <= record["epsilon_lower_bound"] <= record["claimed_epsilon"]
    assert record["trials"][0]["canaries"] == 10_000
    assert peak < 2e9


def test_epsilon_says_that_an_own_noise_makes_its_own_claim(command):
    own = "epsilon clients.count=10 noise=custom noise._target_=privacy.noises.Unflagged"
    status, out, err = command(own)
    assert status == 0
    assert "as your own Unflagged claims" in out
    assert "your own claim" in err
    assert json.loads(command(f"{own} --json")[1])["privacy"]["public"]["claimed_by"] == "Unflagged"
