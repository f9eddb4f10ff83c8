"""Two ways to type `fl-dp`: in this process, which is quick, and in a new one."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest

from fl_dp.cli import main

TINY = "model=linear clients.count=8 train.batch_size=500 rounds=2 report=false"
TINY += " dp.secure_rng=false"
PATIENCE = 600


@dataclass
class Ended:
    code: int
    out: str
    err: str


@pytest.fixture
def fl_dp(tmp_path, monkeypatch, capsys):
    """Runs a command line in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def typed(line):
        monkeypatch.setattr(sys, "argv", ["fl-dp", *shlex.split(line)])
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        return Ended(code, *capsys.readouterr())

    return typed


@contextmanager
def started(line, folder, **options):
    """In a process group of its own, as a shell would start it."""
    process = subprocess.Popen(
        [sys.executable, "-m", "fl_dp", *shlex.split(line)],
        cwd=folder,
        text=True,
        start_new_session=True,
        # A test runner in the background may have SIGINT ignored, which a child would inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ended(process):
    out, err = process.communicate(timeout=PATIENCE)
    return Ended(process.returncode, out, err)


def result_in(folder):
    return json.loads((folder / "result.json").read_text())
