"""No release is ever uncharged, whenever a process dies and whoever it races."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from privacy.ledger.ledger_kinds import KINDS, Values

from fl_dp import BudgetExhausted
from fl_dp.base.errors import RunError

# Forking spares each of several hundred processes its imports.
FORK = multiprocessing.get_context("fork")
DISK_CALLS = {"execute", "commit", "open", "write", "flush", "fsync", "link", "unlink"}
RACERS = 6

pytestmark = [
    pytest.mark.parametrize("kind", KINDS),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def noise():
    return os.urandom(8)


def send_releases(kind, folder, numbers):
    """Log each draw and each release, unbuffered, so that the log outlives a kill."""
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)

    def draw():
        os.write(log, b"drawn\n")
        return noise()

    ledger = kind(folder / "ledger", cap=10**6)
    for number in numbers:
        os.write(log, f"{number}={ledger.ask(number, draw).hex()}\n".encode())


def assert_all_was_charged(kind, folder, kills):
    lines = (folder / "log").read_text().split()
    sent = {tuple(line.split("=")) for line in lines if line != "drawn"}
    with closing(kind(folder / "ledger")) as ledger:
        assert len(sent) <= ledger.charged() <= len(sent) + kills
        if kind is Values:
            assert lines.count("drawn") <= ledger.charged()
        for number, output in sent:
            assert ledger.ask(int(number), pytest.fail).hex() == output
        return ledger.charged(), len(sent)


def die_after_disk_call(point, kind, folder):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in DISK_CALLS and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    send_releases(kind, folder, [1])


@pytest.mark.slow
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_sigkill_after_each_step_of_creating_and_releasing(kind, tmp_path, stride):
    outcomes = []
    for point in itertools.count(0, stride):
        folder = tmp_path / str(point)
        folder.mkdir()
        (folder / "log").touch()
        process = FORK.Process(target=die_after_disk_call, args=(point, kind, folder))
        process.start()
        process.join()
        outcomes.append(assert_all_was_charged(kind, folder, kills=1))
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert point > 40 and outcomes[-1] == (1, 1) and (0, 0) in outcomes
    # Some kill fell between the charge and the release.
    assert stride > 1 or (1, 0) in outcomes


@pytest.mark.slow
@pytest.mark.parametrize("kills", [15, pytest.param(150, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments(kind, tmp_path, kills):
    """Unlike the kills between calls, these also land inside SQLite's commit."""
    log, chance = tmp_path / "log", random.Random(0)
    log.touch()
    for _ in range(kills):
        size, done = log.stat().st_size, log.read_text().count("=")
        process = FORK.Process(target=send_releases, args=(kind, tmp_path, itertools.count(done)))
        process.start()
        while log.read_text().count("=") == done and process.is_alive():
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and log.stat().st_size > size
    assert assert_all_was_charged(kind, tmp_path, kills)[1] >= kills


def ask_or_none(ledger, number):
    def slow_noise():
        time.sleep(0.02)
        return noise()

    try:
        return ledger.ask(number, slow_noise)
    except BudgetExhausted:
        return None


def race_processes(kind, path, numbers):
    """The ledger does not exist yet, so they also race to create it."""
    start, answers = FORK.Barrier(len(numbers)), FORK.SimpleQueue()

    def racer(number):
        start.wait(60)
        ledger = kind(path, cap=1)
        start.wait(60)
        answers.put(ask_or_none(ledger, number))

    processes = [FORK.Process(target=racer, args=(number,)) for number in numbers]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(numbers)
    return [answers.get() for _ in numbers]


def race_threads(kind, path, numbers, shared=None):
    start = threading.Barrier(len(numbers))

    def racer(number):
        start.wait(60)
        return ask_or_none(shared or kind(path, cap=1), number)

    with ThreadPoolExecutor(len(numbers)) as pool:
        return list(pool.map(racer, numbers))


def race_threads_on_one_object(kind, path, numbers):
    with closing(kind(path, cap=1)) as shared:
        return race_threads(kind, path, numbers, shared)


RACES = [race_processes, race_threads, race_threads_on_one_object]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("race", RACES)
def test_racers_on_one_value_share_one_charge_and_one_answer(kind, tmp_path, race):
    answers = race(kind, tmp_path / "ledger", [7] * RACERS)
    with closing(kind(tmp_path / "ledger")) as ledger:
        assert answers == [ledger.ask(7, pytest.fail)] * RACERS
        assert ledger.charged() == 1


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("race", RACES)
def test_one_racer_gets_the_last_unit(kind, tmp_path, race):
    assert race(kind, tmp_path / "ledger", range(RACERS)).count(None) == RACERS - 1
    with closing(kind(tmp_path / "ledger")) as ledger:
        assert ledger.charged() == 1


def test_a_forked_copy_cannot_spend(kind, tmp_path):
    def child():
        with pytest.raises(RunError, match="another process"):
            ledger.ask(1, noise)

    with closing(kind(tmp_path / "ledger")) as ledger:
        process = FORK.Process(target=child)
        process.start()
        process.join()
        assert (process.exitcode, ledger.charged()) == (0, 0)
