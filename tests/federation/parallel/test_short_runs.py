"""A short run waits for no worker, and its threads change no bit and end with it."""

import threading
import time

import psutil
import pytest
from federation.parts import built
from torch import nn
from training.stacked.test_batched import UNEQUAL, change

from fl_dp.base.errors import RunError
from fl_dp.base.machine import threads
from fl_dp.federation.engines import fast, workers
from fl_dp.federation.engines.fast import Chunks
from fl_dp.federation.round import Round
from fl_dp.privacy.randomness import SecureStreamAhead

STACKS = f"{UNEQUAL} engine=parallel rounds=2 train.batch_size=4"
SECRET = f"{UNEQUAL} dp.secure_rng=true dp.noise_multiplier=1 rounds=2 train.batch_size=8"


@pytest.fixture(autouse=True)
def _leaves_no_thread_or_process():
    before = set(threading.enumerate()), set(psutil.Process().children())
    yield
    assert set(threading.enumerate()) <= before[0]
    assert set(psutil.Process().children()) <= before[1]


def spy_on(monkeypatch, owner, name, note):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: note(result := real(*given)) or result)


@pytest.mark.parametrize("model", ["mlp", pytest.param("cnn", marks=pytest.mark.slow)])
def test_stacks_give_the_same_bits_on_any_number_of_threads(monkeypatch, model):
    alone, trainers = change(f"{STACKS} model={model}"), set()
    monkeypatch.setattr(fast, "cores", lambda: 3)
    shared = threading.Event()

    def meet(_):
        """On a busy machine one thread could take every chunk, unless it waits for another."""
        trainers.add(threading.current_thread())
        if len(trainers) == 1:
            shared.wait(60)
        shared.set()

    spy_on(monkeypatch, Chunks, "clipped", meet)
    with threads(3):
        assert change(f"{STACKS} model={model}").equal(alone)
    assert len(trainers) > 1 and threading.main_thread() not in trainers


@pytest.mark.parametrize("fault", [RunError, KeyboardInterrupt])
def test_a_fault_on_a_thread_ends_the_run(monkeypatch, fault):
    def fail(_):
        raise fault("on a thread")

    monkeypatch.setattr(fast, "cores", lambda: 2)
    spy_on(monkeypatch, Chunks, "clipped", fail)
    with pytest.raises(fault, match="on a thread"):
        change(STACKS)


@pytest.mark.parametrize("settings", ["", "dp=dp_sgd partition=iid"])
def test_secret_noise_is_drawn_ahead_for_each_release_and_step(monkeypatch, settings):
    drawn = []
    spy_on(monkeypatch, SecureStreamAhead, "normal", lambda draws: drawn.append(draws[:9].copy()))
    with threads(2):
        change(f"{SECRET} {settings}")
    values = [value for draws in drawn for value in draws]
    assert len(drawn) >= 2 * 9 and len(set(values)) == len(values)


def test_a_round_that_is_interrupted_stops_drawing(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    spy_on(monkeypatch, Round, "receive", interrupt)
    with threads(2), pytest.raises(KeyboardInterrupt):
        change(SECRET)


class Waiting:
    """Work of which each job takes a second, by its own clock."""

    is_built_in, now = True, 0.0

    def __call__(self, asked, job):
        self.now += 1
        return job

    def sample(self):
        return ""


@pytest.mark.parametrize(("rounds", "played", "starts"), [(3, 3, 0), (30, 3, 1), (3, 30, 1)])
def test_workers_start_only_for_a_run_that_will_outlast_their_start(
    monkeypatch, rounds, played, starts
):
    work, asked = Waiting(), []
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 2)
    monkeypatch.setattr(time, "perf_counter", lambda: work.now)
    pool = workers.Pool(work, lambda: asked.append(True) or 0, rounds)
    for _ in range(played):
        assert list(pool.results(None, "ab")) == ["a", "b"]
    assert len(asked) == starts


@pytest.mark.slow
def test_a_run_ends_without_a_worker_that_is_not_ready(monkeypatch):
    settings, started = STACKS, []
    given = {"model": built(lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(784, 10)))}
    alone = change(settings, **given)
    monkeypatch.setattr(fast, "cores", lambda: 2)
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(workers, "_PROGRAM", "import signal; signal.pause()")
    spy_on(monkeypatch, workers.Workers, "_start", started.append)
    assert change(settings, **given).equal(alone)
    assert started
