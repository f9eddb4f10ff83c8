"""What an algorithm, a loss and a Dataset share must carry nothing from one client to the rest."""

import importlib
import queue
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from training.own_work.test_algorithm_reach import ONE_ROUND, given

import fl_dp
from fl_dp.privacy.copying import carrying, pickling


def stopped(name):
    return pytest.raises(RuntimeError, match=f"writes to {name}, which all clients share")


def writing(write):
    class Writing(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            write(update.norm().item())
            return update

    return Writing()


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return torch.ones(5).double() * row * self.scale(), row % 2


class Holding(Rows):
    def __init__(self, settings):
        self.settings = settings

    def scale(self):
        return self.settings["scale"]


SETTINGS = {"scale": 1}


class Reading(Rows):
    def scale(self):
        return SETTINGS["scale"]


@pytest.fixture(autouse=True)
def settings():
    SETTINGS.update(scale=1)


def on(make):
    return given() | {"train_data": {0: make(), 1: make()}}


@pytest.mark.parametrize("make", [Reading, lambda: Holding(SETTINGS)])
def test_a_dataset_gets_nothing_that_train_wrote(run, make):
    with stopped("SETTINGS"):
        run(ONE_ROUND, algorithm=writing(_set), **on(make))


def _set(scale):
    SETTINGS["scale"] = scale


@pytest.mark.parametrize("dp", ["", "dp=dp_sgd"])
@pytest.mark.parametrize("make", [Reading, lambda: Holding(SETTINGS)])
def test_nor_what_the_loss_wrote(run, make, dp):
    def loss(outputs, labels):
        _set(outputs.norm().item())
        return cross_entropy(outputs, labels)

    with stopped("SETTINGS"):
        run(f"{ONE_ROUND} {dp}", loss=loss, **on(make))


def test_a_loss_holds_nothing_that_train_writes(run):
    class Scaled:
        def __init__(self, settings):
            self.settings = settings

        def __call__(self, outputs, labels):
            return cross_entropy(outputs, labels) * self.settings["scale"]

    with stopped("SETTINGS"):
        run(ONE_ROUND, algorithm=writing(_set), loss=Scaled(SETTINGS), **given())


def test_all_may_read_one_constant_and_write_one_log(run):
    log = []

    class Logging(Rows):
        def scale(self):
            log.append("row")
            return SETTINGS["scale"]

    def loss(outputs, labels):
        log.append("loss")
        return cross_entropy(outputs, labels) * SETTINGS["scale"]

    def note(_):
        log.append("train")

    run(f"{ONE_ROUND} engine=inprocess", algorithm=writing(note), loss=loss, **on(Logging))
    assert log.count("train") == 2 and "row" in log


LOSSES = []


def logging_loss(outputs, labels):
    LOSSES.append((loss := cross_entropy(outputs, labels)).detach())
    return loss


def test_a_stack_of_clients_is_watched_too(run):
    class Following(fl_dp.Algorithm):
        def step(self, server):
            return server.weights + server.update * float(sum(LOSSES[-3:]))

    with stopped("LOSSES"):
        run(f"{ONE_ROUND} engine=batched", algorithm=Following(), loss=logging_loss, **given())


PLUGIN = """
import fl_dp

class Extrapolating(fl_dp.Algorithm):
    def train(self, client):
        from .state import NORMS
        update = client.train()
        NORMS.append(update.norm().item())
        return update

    def step(self, server):
        from .state import NORMS
        return server.weights + server.update * sum(NORMS)
"""


@pytest.mark.parametrize("name", ["installed_plugin", "local_plugin"])
def test_a_package_is_watched_wherever_it_is_and_whenever_it_imports(
    run, tmp_path, monkeypatch, name
):
    (folder := tmp_path / "site" / name).mkdir(parents=True)
    (folder / "__init__.py").write_text(PLUGIN)
    (folder / "state.py").write_text("NORMS = []")
    monkeypatch.syspath_prepend(folder.parent)
    if name == "installed_plugin":
        monkeypatch.setattr(pickling, "_INSTALLED", (*pickling._INSTALLED, str(folder.parent)))
    try:
        with stopped(f"{name}.state.NORMS"):
            run(ONE_ROUND, algorithm=importlib.import_module(name).Extrapolating(), **given())
    finally:
        for module in (name, f"{name}.state"):
            sys.modules.pop(module, None)


def stores():
    """Each is a writer, a reader, and the name of their store."""
    norms, gain, waiting = [], nn.Parameter(torch.zeros(())), queue.Queue()

    class Noted:
        def __init__(self, norm):
            norms.append(norm)

    class Rule:
        def __init__(self):
            self.scale = sum(norms)

    def running(*norm, seen=[]):  # noqa: B006
        seen.extend(norm)
        return sum(seen)

    def to_new_global(norm):
        global first_norm
        first_norm = norm

    def to_gradient(norm):
        (gain * norm).backward()

    def to_queue(norm):
        waiting.put(norm)

    yield Noted, lambda: Rule().scale, "norms"
    yield running, running, "a default of running"
    yield to_new_global, lambda: first_norm, "first_norm"
    yield to_gradient, lambda: gain.grad, "gain"
    yield to_queue, lambda: waiting.get_nowait(), "waiting"


@pytest.mark.parametrize("way", range(5))
def test_the_server_reads_nothing_that_one_client_kept(run, way):
    write, read, name = [*stores()][way]

    class Extrapolating(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            if client.id == 1:
                write(update.norm().item())
            return update

        def step(self, server):
            return server.weights + server.update * read()

    with stopped(name):
        run(ONE_ROUND, algorithm=Extrapolating(), **given())


def test_train_may_put_a_teacher_in_eval_mode(run):
    class Teacher(nn.Sequential):
        pass

    teacher = Teacher(nn.Linear(1, 1), nn.Dropout())

    class Distilling(fl_dp.Algorithm):
        def train(self, client):
            return client.train() * teacher.eval()(torch.ones(1)).item()

    assert run(ONE_ROUND, algorithm=Distilling(), **given()).rounds_completed == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((4, 6))[:, ::2],
        lambda: np.zeros(3, "datetime64[s]"),
        lambda: np.array([[0], None], object),
        lambda: [(n, 0.5) for n in range(2000)],
        lambda: pd.Series(["a", "b"], dtype=object),
        lambda: pd.Series([0.0, 2.0]),
    ],
)
def test_one_changed_value_shows_in_any_container(make):
    carriers = carrying.Carriers(value := make())
    before = carriers.snapshot()
    assert not carriers.written_since(before)
    value[1] = 1
    assert carriers.written_since(before)


def test_a_constant_is_digested_once_however_many_functions_read_it(monkeypatch):
    table, digested = torch.zeros(3), []

    class Reader(fl_dp.Algorithm):
        def train(self, client):
            return table

        def step(self, server):
            return table

    (carriers := carrying.Carriers()).watch(Reader(), None, [], {"train", "step"})
    monkeypatch.setattr(carrying, "digest_of_part", digested.append)
    carriers.snapshot()
    assert len(digested) == 1
