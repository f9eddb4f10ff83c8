"""Real worker processes. Each takes seconds to start, so these tests are few."""

import io
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from contract.neighbours.worlds import Dropping, unequal_images
from federation.parts import built
from torch import nn
from torch.utils.data import TensorDataset

from fl_dp.base.config.compose import load_config
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.engines import fast as engine
from fl_dp.federation.engines import workers as pool
from fl_dp.federation.engines import workers as worker
from fl_dp.federation.engines.fast import ClientWork
from fl_dp.federation.engines.workers import UserCode

CLIENTS = {c: TensorDataset(*unequal_images(c)) for c in range(8)}
GIVEN = {"train_data": CLIENTS, "test_data": CLIENTS[3]}
SETTINGS = "engine=parallel rounds=3 clients.per_round=6 train.batch_size=4"
SETTINGS += " dp.noise_multiplier=0.125"
SCALE = 1.0


@pytest.fixture
def hire(monkeypatch):
    """After a call, runs wait for their workers. It gives the jobs that workers have done."""

    def with_workers(count=1, *, parent_helps=False):
        done, ready_crew, finished = [], pool.Pool._ready_workers, pool.Workers.finished

        def once_ready(self):
            while not (workers := ready_crew(self)) and self._workers:
                time.sleep(0.02)
            return workers

        def counted(self, **options):
            done.extend(numbers := finished(self, **options))
            return numbers

        monkeypatch.setattr(engine, "cores", lambda: count + 1)
        monkeypatch.setattr(engine, "_MOST_THREADS", 0)
        monkeypatch.setattr(pool, "_SECONDS_ALONE", 0)
        monkeypatch.setattr(pool.Pool, "_ready_workers", once_ready)
        monkeypatch.setattr(pool.Workers, "finished", counted)
        if not parent_helps:
            monkeypatch.setattr(worker.SharedBuffers, "take", lambda _: None)
        return done

    before = set(psutil.Process().children())
    yield with_workers
    assert set(psutil.Process().children()) <= before


def assert_same(one, other):
    assert one.privacy == other.privacy
    assert all(map(torch.equal, one.state_dict.values(), other.state_dict.values()))


def stacking():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ("", Dropping),
        ("dp=dp_sgd dp.noise_multiplier=2 budget.max_releases=2", Dropping),
        pytest.param("algorithm=scaffold", Dropping, marks=pytest.mark.slow),
        pytest.param("", stacking, marks=pytest.mark.slow),
    ],
)
def test_workers_give_the_bits_of_one_core_across_a_resume(run, hire, settings, model, monkeypatch):
    monkeypatch.setattr(engine, "_CHUNK_VALUES_FOR_A_CORE", 1)
    given = {"model": built(model), **GIVEN}
    whole, begun = (run(f"{SETTINGS} {settings} rounds={rounds}", **given) for rounds in (3, 1))
    done = hire()
    assert_same(run(f"resume={begun.folder} rounds=3", **given), whole)
    assert len(done) > 5


@pytest.mark.slow
def test_so_do_several_beside_their_parent(run, hire):
    given = {"model": built(Dropping), **GIVEN}
    alone, done = run(f"{SETTINGS} rounds=30", **given), hire(2, parent_helps=True)
    assert_same(run(f"{SETTINGS} rounds=30", **given), alone)
    assert done


class Dying(Dropping):
    def forward(self, images):
        # The trial has four examples, and so passes.
        if worker.IN_WORKER in os.environ and len(images) < 4:
            os._exit(9)
        return super().forward(images)


class Scaled(Dropping):
    def forward(self, images):
        return super().forward(images) * SCALE


class Holding(Dropping):
    def __reduce_ex__(self, protocol):
        raise TypeError("it holds a connection")

    def __deepcopy__(self, memo):
        twin = built(Holding)
        twin.load_state_dict(self.state_dict())
        return twin


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Dying, "a worker died"),
        (Holding, "it holds a connection"),
    ],
)
def test_a_run_that_loses_its_workers_says_why_and_has_the_same_result(
    run, hire, model, cause, capsys
):
    alone, _ = run(SETTINGS, model=built(model), **GIVEN), hire()
    assert_same(run(SETTINGS, model=built(model), **GIVEN), alone)
    said = capsys.readouterr().err
    assert cause in said and said.count("goes on with one core") == 1


@pytest.mark.slow
def test_workers_see_a_modules_globals_and_are_dropped_when_those_change(
    run, hire, monkeypatch, capsys
):
    def annealed():
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        anneal = lambda _: monkeypatch.setitem(globals(), "SCALE", SCALE / 2)  # noqa: E731
        return run(SETTINGS, model=built(Scaled), on_round=anneal, **GIVEN)

    alone, done = annealed(), hire()
    assert_same(annealed(), alone)
    assert len(done) > 5 and "has changed how it trains" in capsys.readouterr().err


class Weighted(nn.Module):
    weight = 1.0

    def forward(self, outputs, labels):
        return self.weight * nn.functional.cross_entropy(outputs, labels)


class Shifted(TensorDataset):
    shift = 0.0

    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return image + self.shift, label


@pytest.mark.parametrize(
    "change",
    [
        lambda loss, data: globals().update(SCALE=0.5),
        lambda loss, data: setattr(loss, "weight", 0.5),
        lambda loss, data: setattr(data[0], "shift", 0.5),
        lambda loss, data: data[0].tensors[0].data.mul_(2),
    ],
)
def test_a_change_to_own_code_shows_without_a_look_at_how_any_client_trains(change, monkeypatch):
    """A trial on a client's rows would let that client hide the change, with blank ones."""
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    loss, data = Weighted(), {c: Shifted(*unequal_images(c)) for c in range(3)}
    config = load_config("clients.per_round=2 data.lazy=true")
    given = Given(model=built(Scaled), loss=loss, train_data=data, test_data=CLIENTS[3])
    work = ClientWork(prepare(config, given).clients, print)
    code = UserCode(work, io.BytesIO(), work.given)
    before = code.digest()
    work.sample()
    assert code.digest() == before
    change(loss, data)
    assert code.digest() != before


@pytest.mark.slow
def test_a_clients_error_names_that_client(run, hire):
    def loss(outputs, labels):
        if len(labels) == 3 and torch.is_grad_enabled():
            raise ValueError("three is a crowd")
        return nn.functional.cross_entropy(outputs, labels)

    hire()
    clients = {"a": CLIENTS[3], "b": CLIENTS[1], "odd": TensorDataset(*CLIENTS[2][:7])}
    with pytest.raises(RuntimeError, match=r"Client 'odd' failed in round 1.*three is a crowd"):
        run(
            f"{SETTINGS} clients.per_round=3",
            model=built(Dropping),
            loss=loss,
            train_data=clients,
            test_data=CLIENTS[3],
        )


def test_a_job_with_one_thread_as_in_a_sweep_starts_no_worker(run, monkeypatch):
    monkeypatch.setattr(pool, "_SECONDS_ALONE", 0)
    children = []
    count = lambda _: children.append(len(psutil.Process().children()))  # noqa: E731
    count(None)
    run(SETTINGS, model=built(Dropping), on_round=count, **GIVEN)
    assert torch.get_num_threads() == 1 and len(set(children)) == 1


SCRIPT = """
import os, time, torch, fl_dp
from pathlib import Path
from fl_dp.federation.engines import fast as engine

engine.cores = lambda: 2
print("the script began")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.bend = torch.nn.Conv1d(2, 2, 3), lambda x: x.tanh()

    def forward(self, inputs):
        Path(f"{os.getpid()}-{len(inputs)}.seen").touch()
        return self.bend(self.layer(inputs))[..., 0]

def until_shared(row):
    if len(list(Path().glob("*-5.seen"))) == 2:
        raise SystemExit("shared")

pairs = [(torch.randn(2, 3), row % 2) for row in range(40)]
settings = "engine=auto clients.count=8 clients.per_round=8 rounds=20000 eval_every=20000"
fl_dp.run(settings, model=Net(), train_data=pairs, test_data=pairs, on_round=until_shared)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_for_its_own_classes_and_lambdas(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stderr.endswith("shared\n") and "one core" not in ran.stderr
    assert ran.stdout.count("the script began") == 1


@pytest.mark.parametrize("has_proc", [True, False], ids=["linux", "macos"])
def test_workers_load_their_brief_whatever_its_shared_position(tmp_path, monkeypatch, has_proc):
    """On macOS, opening /dev/fd/N only duplicates the descriptor."""
    if not has_proc:
        monkeypatch.setattr(worker, "_OWN_FILES", tmp_path / "absent")
    with open(tmp_path / "brief", "w+b") as brief:
        torch.save(torch.arange(5), brief)
        brief.flush()
        position = brief.tell()
        assert [worker._loaded(brief.fileno()).tolist() for _ in range(2)] == [[*range(5)]] * 2
        assert os.lseek(brief.fileno(), 0, os.SEEK_CUR) == position
