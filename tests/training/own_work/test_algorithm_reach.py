"""What an algorithm may do beyond its steps: know its client, use the model, and encode replies."""

import collections
import dataclasses
import functools
import runpy
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from training.own_work.algorithms import Meddling, Signs
from training.own_work.test_algorithms import EXAMPLES, PLAIN, change, linear, two_classes_each

import fl_dp

ONE_ROUND = f"{PLAIN} rounds=1 clients.per_round=all train.batch_size=4 train.lr=0.1"


def given(sizes=(8, 8, 8), model=None):
    held = two_classes_each([4])[0]
    return {"model": model or linear(), "train_data": two_classes_each(sizes), "test_data": held}


def test_a_client_knows_its_number_and_its_tensors_by_name(run):
    class BiasByNumber(fl_dp.Algorithm):
        def train(self, client):
            update = torch.zeros_like(client.start)
            assert client.named(client.start)["weight"].equal(client.model.weight)
            client.named(update)["bias"][client.id] = 3 * (client.id + 1)
            return update

    moved = change(run(f"{ONE_ROUND} dp=none", algorithm=BiasByNumber(), **given()))
    assert moved.tolist() == pytest.approx([0] * 50 + [1, 2, 3] + [0] * 7)


def test_further_gradients_go_on_through_whole_epochs(run):
    class Thrice(fl_dp.Algorithm):
        def train(self, client):
            client.train()
            further = [client.gradient(client.start) for _ in range(3 * client.steps)]
            assert not client.train().any()
            return sum(further) / len(further)

    objects = given([8])
    moved = change(run(f"{ONE_ROUND} dp=none", algorithm=Thrice(), **objects))
    model, (inputs, labels) = linear(), objects["train_data"][0].tensors
    whole = torch.autograd.grad(cross_entropy(model(inputs), labels), [*model.parameters()])
    torch.testing.assert_close(moved, parameters_to_vector(whole))


def test_a_client_without_examples_has_gradients_of_zero(run):
    class Five(fl_dp.Algorithm):
        def train(self, client):
            return -sum(client.gradient(client.start) for _ in range(5))

    settings = f"{ONE_ROUND} dp.noise_multiplier=0"
    both, one = (run(settings, algorithm=Five(), **given(sizes)) for sizes in ([4, 0], [4]))
    torch.testing.assert_close(2 * change(both), change(one))


@pytest.mark.parametrize("engine", ["inprocess", "parallel"])
def test_what_a_client_does_to_its_model_reaches_no_other(run, engine):
    settings = f"{ONE_ROUND} rounds=2 engine={engine}"
    meddled, plain = (run(settings, algorithm=a, **given()) for a in (Meddling(), None))
    if engine == "inprocess":
        torch.testing.assert_close(meddled.state_dict, plain.state_dict)
    quiet = f"{settings} dp.noise_multiplier=0"
    meddled, plain = (run(quiet, algorithm=a, **given()) for a in (Meddling(), None))
    torch.testing.assert_close(meddled.state_dict, plain.state_dict)
    assert meddled.scores == pytest.approx(plain.scores)


def test_a_hook_on_the_model_acts_on_its_gradients(run):
    class Silencing(fl_dp.Algorithm):
        def train(self, client):
            client.model[1].register_forward_hook(lambda layer, inputs, outputs: 0 * outputs)
            return client.train()

    model = nn.Sequential(nn.Linear(5, 5), nn.ReLU(), linear()).double()
    trained = run(f"{ONE_ROUND} dp=none", algorithm=Silencing(), **given(model=model)).state_dict
    assert trained["0.weight"].equal(model[0].weight) and not trained["2.bias"].equal(model[2].bias)


def test_what_a_hook_or_an_id_keeps_for_other_clients_is_refused(run):
    seen, by_id = [torch.zeros(())], {}

    class Peeking(fl_dp.Algorithm):
        def train(self, client):
            earlier = seen[-1]
            client.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].sum()))
            return client.train() + earlier

    class Gossiping(fl_dp.Algorithm):
        def train(self, client):
            by_id[client.id] = client.train()
            return sum(by_id.values())

    class Leading(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            if client.id == 2:
                by_id["lead"] = update
            return by_id.get("lead", update)

    for algorithm in (Peeking(), Gossiping(), Leading()):
        with pytest.raises(RuntimeError, match="which all clients share"):
            run(ONE_ROUND, algorithm=algorithm, **given())


def keepers():
    """Ways to keep a value, each of which gives back what was kept before."""
    last, slots, box = None, [None] * 1000, SimpleNamespace(kept=None)
    large, average = torch.zeros(2**22 + 1), nn.Sequential(nn.Sequential(nn.Sequential(linear())))

    def rebound(value):
        nonlocal last
        before, last = last, value
        return before

    def in_a_long_list(value):
        before, slots[500] = slots[500], value
        return before

    def in_a_large_tensor(value):
        before = large[: len(value)].clone()
        large[: len(value)] = value
        return before

    def in_a_deep_model(value):
        *_, bias = average.parameters()
        before = bias.data.sum()
        bias.data.add_(value.sum())
        return before

    def in_an_object(value):
        before = box.kept
        box.kept = value
        return before

    def in_a_new_attribute(value):
        before = getattr(in_a_new_attribute, "kept", None)
        in_a_new_attribute.kept = value if before is None else before
        return before

    def in_a_default(value, kept={}):  # noqa: B006
        return kept.setdefault(0, value)

    def cached(cache, make):
        store = cache(make)

        def keep(value):
            before = store()[0]
            store()[0] = value[0]
            return before

        return keep

    yield from (rebound, in_a_long_list, in_a_large_tensor, in_an_object, in_a_new_attribute)
    yield from (in_a_default, in_a_deep_model)
    for cache in (functools.cache, functools.lru_cache):
        yield from (cached(cache, make) for make in (lambda: {0: 0}, lambda: torch.zeros(1)))


@pytest.mark.parametrize("way", range(len([*keepers()])))
def test_what_is_kept_only_in_a_later_round_is_stopped(run, way):
    keep = [*keepers()][way]

    class Late(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            before = keep(update) if client.round > 1 else None
            return update if before is None else update + before

    with pytest.raises(RuntimeError, match="which all clients share"):
        run(f"{ONE_ROUND} rounds=2", algorithm=Late(), **given())


LOSSES = []


def logging_loss(outputs, labels):
    LOSSES.append(cross_entropy(outputs, labels).item())
    return cross_entropy(outputs, labels)


def logging_by_another_name(outputs, labels):
    log = LOSSES
    log.append(cross_entropy(outputs, labels).item())
    return cross_entropy(outputs, labels)


@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
@pytest.mark.parametrize("loss", [logging_loss, logging_by_another_name])
def test_the_server_reads_nothing_that_the_loss_has_logged(run, dp, loss):
    class Following(fl_dp.Algorithm):
        def step(self, server):
            return server.weights + server.update * (1 + sum(LOSSES[-3:]))

    with pytest.raises(RuntimeError, match="writes to LOSSES"):
        run(f"{ONE_ROUND} dp={dp}", algorithm=Following(), loss=loss, **given())


class Holding(fl_dp.Algorithm):
    def __init__(self, losses):
        self.losses = losses

    def step(self, server):
        return server.weights + server.update * (1 + sum(self.losses[-3:]))


@pytest.mark.parametrize("dp", ["", "dp=dp_sgd", "dp=dp_sgd dp.trust=central"])
def test_nor_a_log_that_the_algorithm_was_given(run, dp):
    with pytest.raises(RuntimeError, match="writes to what the algorithm holds"):
        run(f"{ONE_ROUND} {dp}", algorithm=Holding(LOSSES), loss=logging_loss, **given())


def test_nor_what_a_dataset_has_logged(run):
    class Logged(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, row):
            LOSSES.append(row)
            return torch.ones(5).double() * row, row % 2

    objects = given() | {"train_data": {0: Logged(), 1: Logged()}}
    with pytest.raises(RuntimeError, match="which all clients share"):
        run(ONE_ROUND, algorithm=Holding(LOSSES), **objects)


def test_code_that_no_client_runs_may_write_and_read(run, monkeypatch):
    """`client.train()` has the name of a module, and the settings have a setter."""
    module, settings, noised = ModuleType("train"), {"scale": 1}, []
    exec("results = []\ndef note(): results.append(len(results))", vars(module))
    monkeypatch.setitem(sys.modules, "train", module)

    class Scaled(fl_dp.Algorithm):
        def configure(self, scale):
            settings.update(scale=scale)

        def train(self, client):
            return client.train() * settings["scale"]

        def step(self, server):
            self.note(server.update)
            return server.optimize(sum(noised) / len(noised))

        def note(self, update):
            noised.append(update)

    run(f"{ONE_ROUND} rounds=2", algorithm=Scaled(), **given())
    assert len(noised) == 2


def stores():
    """Pairs of a writer and a reader, whose store is large, opaque or out of the way."""
    histories, table = {n: [] for n in range(5000)}, np.zeros((5000, 1000))
    frame, norms = pd.DataFrame(columns=["norm"]), []

    @dataclasses.dataclass(slots=True)
    class Slotted:
        norm: float = 0

    class Tracker:
        norms = []  # noqa: RUF012
        __total = 0

        def record(self, norm):
            self.norms.append(norm)

        @staticmethod
        def count(norm):
            Tracker.__total += norm

        @staticmethod
        def total():
            return Tracker.__total

    slotted, tracker = Slotted(), Tracker()
    rules, bound = {"sum": lambda: sum(norms)}, functools.partial(lambda n: sum(norms, n), 0)

    def to_history(norm):
        own = histories[4999]
        own.append(norm)

    def to_table(norm):
        table[0] = norm

    def to_frame(norm):
        frame.loc[0] = norm

    def to_slot(norm):
        slotted.norm = norm

    def to_class(norm):
        tracker.record(norm)

    def to_list(norm):
        norms.append(norm)

    yield to_history, lambda: sum(histories[4999])
    yield to_table, lambda: table.max()
    yield to_frame, lambda: frame.norm.sum()
    yield to_slot, lambda: slotted.norm
    yield to_class, lambda: sum(tracker.norms)
    yield Tracker.count, Tracker.total
    yield to_list, rules
    yield to_list, bound


@pytest.mark.parametrize("way", range(8))
def test_the_server_reads_nothing_that_train_has_kept(run, way):
    write, read = [*stores()][way]

    class Extrapolating(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            write(update.norm().item())
            return update

        def step(self, server):
            return server.weights + server.update * (read() if callable(read) else read["sum"]())

    with pytest.raises(RuntimeError, match="which all clients share"):
        run(ONE_ROUND, algorithm=Extrapolating(), **given())


def test_what_the_algorithm_keeps_for_the_loss_is_stopped(run):
    earlier = [0.0]

    def loss(outputs, labels):
        return cross_entropy(outputs, labels) * (1 + earlier[-1])

    class Telling(fl_dp.Algorithm):
        def train(self, client):
            update = client.train()
            earlier.extend([update.norm().item()] * (client.round > 1))
            return update

    with pytest.raises(RuntimeError, match="writes to earlier"):
        run(f"{ONE_ROUND} rounds=2", algorithm=Telling(), loss=loss, **given())


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_logs_and_cached_constants_are_allowed(run, cache):
    ids, norms, turns, steps, rates = [], {}, collections.Counter(), [], [1]
    halves = cache(lambda size, number: torch.full((size,), 0.5**number))

    class Logging(fl_dp.Algorithm):
        calls = 0

        def train(self, client):
            update = client.train()
            ids.append(client.id)
            norms.setdefault(client.id, []).append(update.norm())
            turns[client.id] += 1
            update = steps.append(client.steps) or update
            self.calls += 1
            return update * halves(len(update), client.round) * rates[-1] * self.calls

        def step(self, server):
            rates.append(rates[-1] / 2)
            return server.optimize(server.update)

    run(f"{ONE_ROUND} rounds=2", algorithm=Logging(), **given())
    assert ids == [0, 1, 2] * 2 and turns == {0: 2, 1: 2, 2: 2} and len(norms[2]) == 2


def test_without_its_source_every_variable_counts_as_read(run):
    scope = {"fl_dp": fl_dp, "ids": [], "__name__": "typed"}
    exec("class A(fl_dp.Algorithm):\n def train(s, c): ids.append(c.id); return c.train()", scope)
    with pytest.raises(RuntimeError, match="writes to ids"):
        run(ONE_ROUND, algorithm=scope["A"](), **given())


def test_a_layer_that_the_algorithm_freezes_stays(run):
    class Freezing(fl_dp.Algorithm):
        def train(self, client):
            client.model.weight.requires_grad_(False)
            return client.train()

    moved = change(run(f"{ONE_ROUND} dp=none", algorithm=Freezing(), **given()))
    assert not moved[:50].any() and moved[50:].all()


def test_under_dp_sgd_the_model_is_refused(run):
    with pytest.raises(RuntimeError, match="would show examples without noise"):
        run(f"{ONE_ROUND} dp=dp_sgd", algorithm=Meddling(), **given())


@pytest.mark.parametrize("way", ["", "engine=parallel", "dp=dp_sgd"])
def test_an_encoding_takes_the_noised_update_and_its_bytes_count(run, way):
    settings = f"{ONE_ROUND} {way}"
    # Its own combine keeps the fast engine from drawing the noise of the sum at once.
    whole = run(f"{settings} algorithm=median", **given([8]))
    encoded = run(settings, algorithm=Signs(), **given([8]))
    noised = change(whole)
    torch.testing.assert_close(change(encoded), noised.sign() * noised.abs().mean().float())
    assert (whole.metrics[0]["bytes_up"], encoded.metrics[0]["bytes_up"]) == (480, 64)


def test_with_an_encoding_the_public_gets_the_servers_epsilon(run):
    whole, encoded = (run(ONE_ROUND, algorithm=a, **given()).privacy for a in (None, Signs()))
    assert encoded["public"] == encoded["server"] == whole["server"] != whole["public"]


@pytest.mark.parametrize("trust", ["central", "distributed"])
def test_an_encoding_needs_local_trust(run, trust):
    with pytest.raises(ValueError, match="or encodes them"):
        run(f"{ONE_ROUND} dp.trust={trust}", algorithm=Signs(), **given())


def test_real_clients_refuse_an_encoding():
    settings = "algorithm=custom algorithm._target_=training.own_work.algorithms.Signs"
    with pytest.raises(ValueError, match="cannot send replies as Signs encodes them"):
        fl_dp.PrivateFedAvg.from_overrides(f"{settings} clients.count=2", model=linear())


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda self, update: (update, 1.0), "a dense tensor or a tuple"),
        (lambda self, update: update.to_sparse(), "a dense tensor or a tuple"),
        (lambda self, update: update[:3], r"decode_release gave \(3,\)"),
        (lambda self, update: update / 0, "NaN or infinity"),
    ],
)
def test_a_broken_encoding_is_named(run, encode, cause):
    algorithm = type("Broken", (fl_dp.Algorithm,), {"encode_release": encode})()
    with pytest.raises(RuntimeError, match=cause):
        run(ONE_ROUND, algorithm=algorithm, **given())


def test_a_random_encoding_resumes_exactly(run):
    class Dropping(fl_dp.Algorithm):
        def encode_release(self, update):
            return update * (torch.rand(len(update)) < 0.5)

    objects = {"algorithm": Dropping(), **given()}
    whole, begun = (run(f"{ONE_ROUND} rounds={n}", **objects) for n in (3, 1))
    assert change(run(f"resume={begun.folder} rounds=3", **objects)).equal(change(whole))
    assert change(begun).count_nonzero() > 40


@pytest.mark.slow
@pytest.mark.by_rules
@pytest.mark.parametrize(("name", "rounds"), [("daytime", 16), ("stale_updates", 8)])
def test_the_examples_learn(name, rounds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, f"rounds={rounds}", "dp.secure_rng=false"])
    results = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["results"]
    first, second = results.values()
    assert min(first.scores["accuracy"], second.scores["accuracy"]) > 0.5
    assert first.scores != second.scores


def test_an_algorithm_that_holds_a_file_is_told_where_to_keep_it(run, tmp_path):
    algorithm = Meddling()
    refusal = pytest.raises((ValueError, RuntimeError), match="in a global, and only write")
    with open(tmp_path / "log", "w") as algorithm.log, refusal:
        run(ONE_ROUND, algorithm=algorithm, **given())


def test_under_dp_sgd_an_algorithm_may_keep_and_read_noised_gradients(run):
    seen = []

    class Remembering(fl_dp.Algorithm):
        def train(self, client):
            seen.append(client.gradient(client.start))
            return -sum(seen) / len(seen)

    run(f"{ONE_ROUND} dp=dp_sgd", algorithm=Remembering(), **given())
    assert len(seen) == 3


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1, 4)[:, 0],
        lambda: torch.ones(0, 4)[:, 0],
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        lambda: torch.ones(3, device="meta"),
        lambda: np.array([None, "a"]),
    ],
)
def test_an_algorithm_may_hold_any_kind_of_tensor(run, make):
    class Holding(fl_dp.Algorithm):
        def __init__(self):
            self.held = make()

    settings = f"{ONE_ROUND} dp=none"
    holding, plain = (run(settings, algorithm=a, **given()) for a in (Holding(), None))
    torch.testing.assert_close(holding.state_dict, plain.state_dict)
