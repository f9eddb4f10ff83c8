"""Real signals, sent to this process while `fl_dp.run` or a run's own machinery handles them."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from experiments.runs.run_cases import (
    SMALL,
    assert_same_run,
    examples,
    record_in,
    resume,
    start,
    tiny_model,
)

from fl_dp.base.signals import Terminated, stoppable
from fl_dp.experiments import ending

SCRIPT = """
import signal, sys
import fl_dp
from experiments.runs.run_cases import SMALL, examples, tiny_model

try:
    fl_dp.run(
        f"{SMALL} hydra.run.dir={sys.argv[1]}",
        model=tiny_model(), train_data=examples(54, 0), test_data=examples(30, 1),
        on_round=lambda row: row["round"] == 2 and signal.raise_signal(signal.SIGTERM),
    )
except BaseException:
    print("The caller went on.")
"""


def terminate_after_round_2(row):
    if row["round"] == 2:
        signal.raise_signal(signal.SIGTERM)


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return start(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def tiny_run(run):
    given = {"model": tiny_model(), "train_data": examples(54, 0), "test_data": examples(30, 1)}
    return lambda **more: run(SMALL, **given, **more)


@pytest.mark.slow
def test_sigterm_ends_the_callers_process_once_the_result_is_written(tmp_path):
    command, tests = [sys.executable, "-c", SCRIPT, tmp_path], Path(__file__).parents[2]
    ran = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=600)
    assert (ran.returncode, ran.stderr.count("Traceback")) == (-signal.SIGTERM, 0)
    assert "Interrupted after 2 rounds" in ran.stdout and "went on" not in ran.stdout
    assert record_in(tmp_path)["status"] == "interrupted"


def test_handlers_are_left_as_they_were_found_and_the_callers_own_is_used(tiny_run):
    before, calls = handlers(), []
    assert tiny_run().status == "finished" and handlers() == before
    with ThreadPoolExecutor() as threads:
        assert threads.submit(tiny_run).result().status == "finished"
    signal.signal(signal.SIGTERM, own := lambda *_: calls.append(None))
    try:
        assert tiny_run(on_round=terminate_after_round_2).status == "finished"
        assert len(calls) == 1 and handlers() == [before[0], own]
    finally:
        signal.signal(signal.SIGTERM, before[1])


@pytest.mark.parametrize("repeat_seconds", [0, 600])
def test_more_signals_do_not_spoil_the_results(repeat_seconds, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_dp.base.signals._REPEAT_SECONDS", repeat_seconds)

    def signalled(function):
        def wrapped(*arguments, **keywords):
            signal.raise_signal(signal.SIGTERM)
            return function(*arguments, **keywords)

        return wrapped

    def from_now_on(row):
        if row["round"] == 2:
            patch.setattr(torch, "save", signalled(torch.save))
            patch.setattr(ending, "write_result", signalled(ending.write_result))
            patch.setattr(ending.RunState, "evaluate", signalled(ending.RunState.evaluate))
        terminate_after_round_2(row)

    with monkeypatch.context() as patch, pytest.raises(Terminated), stoppable():
        start(tmp_path, on_round=from_now_on)
    record = record_in(tmp_path)
    assert (record["status"], record["rounds_completed"]) == ("interrupted", 2)
    # A later signal gives up on the scores, and on nothing else.
    assert (record["loss"] is None) == (repeat_seconds == 0)
    assert_same_run(resume(tmp_path), unbroken)


def test_a_signal_that_the_users_code_swallows_still_stops_the_run(tmp_path):
    def swallow(row):
        with suppress(BaseException):
            terminate_after_round_2(row)

    with pytest.raises(Terminated), stoppable():
        start(tmp_path, on_round=swallow)
    assert record_in(tmp_path)["rounds_completed"] == 2


def test_a_signal_in_the_last_evaluation_leaves_a_result(tmp_path, monkeypatch):
    # The last round has given the overall scores, so those for each client are what is left.
    monkeypatch.setattr(
        "fl_dp.experiments.state.client_scores", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(Terminated), stoppable():
        start(tmp_path, "rounds=1")
    assert record_in(tmp_path)["status"] == "interrupted"
