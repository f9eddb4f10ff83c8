"""State in the model, the task, the loss or the data carries nothing from one unit to another."""

import functools
import queue
import random

import numpy as np
import pytest
import torch
from contract.neighbours.stateful import (
    CLIENTS,
    GENERATORS,
    KINDS,
    ROWS,
    Calibrating,
    Changed,
    Head,
    Masking,
    masked,
    rows,
    world,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset

import fl_dp
from fl_dp.data.datasets import Reading, client_examples
from fl_dp.data.examples import Records

BOUND = 0.01
# The model moves by the mean of the clipped updates or gradients, and by the same noise each time.
ONE_ROUND = (
    f"rounds=1 dp.secure_rng=false dp.noise_multiplier=1 dp.clipping_norm={BOUND} train.lr=1 "
    "server.lr=1 server.momentum=0 clients.sampling=cyclic clients.per_round=all"
)
BY_CLIENT = f"{ONE_ROUND} dp.trust=central"
BY_EXAMPLE = f"{ONE_ROUND} dp=dp_sgd train.batch_size={CLIENTS * ROWS}"


def flat(arrays):
    return torch.cat([torch.as_tensor(array).flatten().double() for array in arrays])


def moved(run, settings, kind, clients=CLIENTS):
    """How far the model moves when the first row is replaced, in units of the bound."""
    first, second = (
        flat(run(settings, **world(KINDS[kind](), outlier, clients)).state_dict.values())
        for outlier in (False, True)
    )
    return float((first - second).norm()) / BOUND


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("engine", ["inprocess", "parallel"])
@pytest.mark.parametrize("kind", KINDS)
def test_one_client_moves_only_its_own_update(run, kind, engine):
    assert 0 < CLIENTS * moved(run, f"{BY_CLIENT} engine={engine}", kind) <= 2.002


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "kind", ["a model's generator", "a loss's buffer", "a Dataset's generator"]
)
def test_a_client_that_has_no_rows_moves_only_its_own_update(run, kind):
    given = world(KINDS[kind]())
    with_rows = flat(run(BY_CLIENT, **given).state_dict.values())
    first = given["train_data"]["c00"]
    is_subset = isinstance(first, Subset)
    given["train_data"]["c00"] = Subset(first, []) if is_subset else TensorDataset(*first[:0])
    without = flat(run(BY_CLIENT, **given).state_dict.values())
    assert 0 < (with_rows - without).norm() * CLIENTS <= 1.001 * BOUND


@pytest.mark.parametrize("kind", ["a model's attribute", "a task's list", "a loss's closure"])
def test_the_batched_engine_refuses_state_that_a_stack_would_lose(run, kind):
    with pytest.raises(ValueError, match="keeps state from one step to the next"):
        run(f"{BY_CLIENT} engine=batched", **world(KINDS[kind]()))


def test_the_batched_engine_refuses_a_generator_that_a_stack_would_share(run):
    class Jittering(Head):
        def forward(self, inputs):
            return super().forward(inputs + self.generator.normal())

    model = Jittering()
    model.generator = GENERATORS["numpy"]()
    with pytest.raises(ValueError, match="draws random numbers"):
        run(f"{BY_CLIENT} engine=batched", **world({"model": model}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a loss's buffer", "a Dataset's generator"])
def test_nor_does_it_move_more_on_flower(run, kind):
    assert 0 < CLIENTS * moved(run, f"{BY_CLIENT} engine=flower", kind) <= 2.002


@pytest.mark.slow_except("a model's generator", "a loss's buffer", "a Dataset's cache")
@pytest.mark.parametrize("kind", KINDS)
def test_one_example_moves_only_its_own_gradient(run, kind):
    assert 0 < CLIENTS * ROWS * moved(run, BY_EXAMPLE, kind, clients=1) <= 2.002


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "Dataset" in kind])
def test_nor_does_it_move_more_in_a_dataset_that_is_read_once(run, kind):
    def trained(outlier):
        given = world(KINDS[kind](), outlier, clients=1)
        given["train_data"] = given["train_data"]["c00"].dataset
        return flat(run(f"{BY_EXAMPLE} clients.count=1", **given).state_dict.values())

    assert 0 < (trained(False) - trained(True)).norm() * CLIENTS * ROWS <= 2.002 * BOUND


class Jittered(TensorDataset):
    """An outlier takes more random numbers than other rows."""

    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        self.draw(1 + int(inputs.abs().max() > 50))
        return inputs + float(self.draw(1)[0]), label


def jittered(draw, first=0.0):
    data = Jittered(torch.zeros(6, 1).index_fill(0, torch.tensor(0), first), torch.arange(6) % 2)
    data.draw = draw
    return data


def read_once(data, name="train_data", client=0):
    return client_examples(data, name, Reading(client=client)).inputs.flatten()


GLOBAL_DRAWS = [
    lambda count: torch.rand(count),
    lambda count: np.random.rand(count),
    lambda count: [random.random() for _ in range(count)],
]


@pytest.mark.parametrize("draw", GLOBAL_DRAWS, ids=["torch", "numpy", "random"])
def test_a_row_that_is_read_once_shifts_no_others_global_draws(draw):
    before = torch.get_rng_state()
    plain, changed = (read_once(jittered(draw, first)) for first in (0.0, 99.0))
    assert torch.equal(plain[1:], changed[1:]) and torch.equal(torch.get_rng_state(), before)
    others = read_once(jittered(draw), "test_data"), read_once(jittered(draw), client=1)
    assert len(torch.cat([plain, *others]).unique()) == 18


def test_datasets_that_were_seeded_differently_are_read_differently():
    first, again, other = (read_once(jittered(np.random.default_rng(s).random)) for s in (0, 0, 1))
    assert torch.equal(first, again) and len(torch.cat([first, other]).unique()) == 12


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("kind", KINDS)
def test_private_clients_that_are_given_the_same_objects_share_nothing(kind):
    def second_reply(outlier):
        given = world(KINDS[kind](), outlier)
        first, second, *_ = given.pop("train_data").values()
        del given["test_data"]
        for data in (first, second):
            settings = f"{ONE_ROUND} data.lazy=true"
            client = fl_dp.PrivateClient.from_overrides(settings, data=data, **given)
            reply = client.fit(client.get_parameters({}), {"round": 1})
        return flat(reply.arrays)

    assert torch.equal(second_reply(False), second_reply(True))


def test_a_node_adds_noise_though_an_example_writes_to_a_frozen_weight():
    def reply(outlier):
        settings = f"{BY_EXAMPLE} clients.count=1"
        # The trial sees only the first few.
        data = TensorDataset(*(part.roll(8, dims=0) for part in rows(outlier).tensors))
        made = fl_dp.PrivateClient.from_overrides(settings, model=Calibrating(), data=data)
        node = fl_dp.PrivateClient(made._recipe, made._examples, 0, deployed=True)
        return flat(node.fit(made.get_parameters({}), {"round": 1}).arrays)

    assert 0 < (reply(False) - reply(True)).norm() * CLIENTS * ROWS <= 2.002 * BOUND


DRAWS = queue.SimpleQueue()


def taken():
    return [DRAWS.get() for _ in range(DRAWS.qsize())]


def noting(inputs, generator):
    DRAWS.put(tuple(masked(torch.ones(64), generator).tolist()))
    return inputs


class Noting(Masking):
    def forward(self, inputs):
        return Head.forward(self, noting(inputs, self.generator) if self.training else inputs)


@pytest.mark.slow_except("torch-model-*")
@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
@pytest.mark.parametrize(
    ("generator", "holder"), [*((kind, "model") for kind in GENERATORS), ("numpy", "data")]
)
def test_own_draws_differ_by_unit_and_round_and_repeat_only_if_seeded(
    generator, holder, dp, secret
):
    def draws(client_id, number):
        own = GENERATORS[generator]()
        model, data = Noting(own), TensorDataset(*rows()[:4])
        if holder == "data":
            model, data = Head(), Changed(data, noting, own)
        settings = f"dp={dp} dp.noise_multiplier=1 dp.secure_rng={secret} data.lazy=true"
        client = fl_dp.PrivateClient.from_overrides(
            settings, model=model, data=data, client_id=client_id
        )
        # A first round holds trials too.
        for asked in (3, number):
            taken()
            client.fit(client.get_parameters({}), {"round": asked})
        return taken()

    first, again, *others = draws(0, 1), draws(0, 1), draws(1, 1), draws(0, 2)
    assert first and (first == again) != secret
    together = [draw for each in (first, *others) for draw in each]
    assert len(set(together)) == len(together)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("engine", ["inprocess", "parallel", "batched"])
def test_dropout_is_secret_where_the_noise_is(run, engine):
    given = world({"model": nn.Sequential(nn.Dropout(), Head())})
    settings = f"{BY_CLIENT} engine={engine} dp.secure_rng=true dp.noise_multiplier=1e-3"
    first, second = (flat(run(settings, **given).state_dict.values()) for _ in range(2))
    assert (first - second).norm() * CLIENTS > 0.1 * BOUND


def test_reading_copies_a_datasets_state_and_shares_its_bulk():
    whole = Changed(TensorDataset(torch.zeros(2**17, 4), torch.zeros(2**17)), None, [])

    def address(inputs, seen):
        seen.append(None)
        return inputs.data_ptr(), len(seen)

    whole.change = address
    start, examples = whole.rows.tensors[0].data_ptr(), Records.of(whole)[np.zeros(2, np.int64)]
    assert [found for found, _ in examples.opened().read()] == [(start, 1), (start, 2)]
    assert [found for found, _ in examples.opened(apart=True).read()] == [(start, 1)] * 2
    assert whole.state == []


MEAN, BY_SHAPE, CALLS, SHARED_GENERATOR = 0.0, {}, [], np.random.default_rng(0)


def through_a_global(inputs, _=None):
    global MEAN
    centred, MEAN = inputs - MEAN, float(inputs.mean())
    return centred


def through_a_cache(inputs, _=None):
    return inputs - BY_SHAPE.setdefault(inputs.shape, inputs.detach().mean())


def through_a_generator(inputs, _=None):
    return masked(inputs, SHARED_GENERATOR)


class Peak:
    value = 0.0


def through_a_class(inputs, _=None):
    Peak.value = max(Peak.value, float(inputs.abs().max()))
    return inputs / Peak.value


@functools.cache
def totals(width):
    return torch.zeros(width)


def through_a_cached_function(inputs, _=None):
    return inputs - totals(inputs.shape[-1]).add_(inputs.detach().mean()).clone()


def counting_calls(inputs, _=None):
    CALLS.append(len(inputs))
    return inputs


def with_fresh_entropy(inputs, _=None):
    return inputs + np.random.default_rng().normal()


def using(change, holder):
    class Changing(Head):
        def forward(self, inputs):
            return super().forward(change(inputs))

    return {
        "model": {"model": Changing()},
        "loss": {
            "loss": lambda outputs, labels: cross_entropy(
                outputs * change(outputs.detach()[:, :1]), labels
            )
        },
        "data": {"data": (change, None)},
    }[holder]


@pytest.mark.slow_except("through_a_global-*", "through_a_cache-*-model")
@pytest.mark.parametrize("holder", ["model", "loss", "data"])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (through_a_global, "MEAN"),
        (through_a_cache, "BY_SHAPE"),
        (through_a_generator, "SHARED_GENERATOR"),
        (through_a_class, "Peak.value"),
        (through_a_cached_function, "a cache"),
    ],
)
def test_state_outside_any_copy_is_refused_by_name(run, change, named, holder):
    with pytest.raises(ValueError, match=f"keeps state outside itself, in .*{named}"):
        run(BY_CLIENT, **world(using(change, holder)))


def test_so_is_that_of_a_dataset_that_is_read_once(run):
    data, cause = Changed(rows(), through_a_global, None), "Dataset Changed keeps state outside"
    with pytest.raises(ValueError, match=cause):
        run(BY_CLIENT, model=Head(), train_data=data)
    with pytest.raises(ValueError, match=cause):
        fl_dp.PrivateClient.from_overrides("dp=dp_sgd", model=Head(), data=data)


@pytest.mark.slow_except(every=2)
@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
def test_a_private_client_refuses_it_too(dp):
    with pytest.raises(ValueError, match="keeps state outside itself, in 'MEAN'"):
        given = using(through_a_global, "model")
        fl_dp.PrivateClient.from_overrides(f"dp={dp} dp.noise_multiplier=1", data=rows(), **given)


def test_an_algorithm_that_keeps_an_update_in_a_global_is_refused(run):
    class Centring(fl_dp.Algorithm):
        def train(self, client):
            return through_a_global(client.train())

    with pytest.raises(ValueError, match="the algorithm keeps state outside itself, in 'MEAN'"):
        run(BY_CLIENT, algorithm=Centring(), **world({}))


@pytest.mark.slow_except("*-model")
@pytest.mark.parametrize("holder", ["model", "loss", "data"])
@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (counting_calls, BY_CLIENT),
        (with_fresh_entropy, BY_CLIENT),
        (through_a_global, "dp=none rounds=1"),
    ],
)
def test_what_cannot_break_a_guarantee_is_not_refused(run, change, settings, holder):
    assert run(settings, **world(using(change, holder))).rounds_completed == 1


def test_a_change_to_the_loss_between_rounds_holds_from_the_next(run):
    class Weighted(nn.Module):
        weight = 1.0

        def forward(self, outputs, labels):
            return self.weight * cross_entropy(outputs, labels)

    def trained(rounds):
        loss, settings = Weighted(), f"dp=none rounds={rounds} server.momentum=0"
        result = run(
            settings, on_round=lambda _: setattr(loss, "weight", 0.0), **world({"loss": loss})
        )
        return flat(result.state_dict.values())

    torch.testing.assert_close(trained(1), trained(2))
