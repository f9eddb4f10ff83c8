import functools
import random

import numpy as np
import pytest
import torch
from federation.parts import (
    PLAIN_FEDAVG,
    Federation,
    Steered,
    aggregate,
    classifier,
    client_for,
    connected,
    fit,
    flat,
    idle,
    labelled,
    pull,
    serve,
    towards,
)
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from privacy.plans import gaussian_epsilon

from fl_dp import PrivateFedAvg
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError, RunError
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.protocol import ClientResult, Reply


def builders(overrides, datasets, *, rebuilt=False):
    made = [
        functools.partial(client_for, overrides, data=data, client_id=number)
        for number, data in enumerate(datasets)
    ]
    return made if rebuilt else [functools.cache(build) for build in made]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "overrides",
    [
        "clients.per_round=3",
        "clients.per_round=1 dp.trust=central dp.adaptive.enabled=true",
        pytest.param(
            "clients.per_round=2 dp=dp_sgd dp.noise_multiplier=1 train.batch_size=2",
            marks=pytest.mark.slow,
        ),
        "clients.per_round=3 dp=dp_sgd dp.target_epsilon=2 dp.client_epsilon={1:0.5}",
        pytest.param(
            "clients.per_round=2 budget.max_releases=1 budget.period_rounds=4",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_flowers_own_server_matches_the_inprocess_engine(overrides, run):
    overrides += " clients.count=4 rounds=6 dp.secure_rng=false"
    given = {"model": classifier(), "train_data": labelled(18), "test_data": labelled(3)}
    result = run(overrides, **given)
    shares = prepare(load_config(overrides), Given(**given)).partition
    datasets = [[given["train_data"][row] for row in shares[number]] for number in range(4)]
    sizes = [len(data) for data in datasets]
    strategy = PrivateFedAvg.from_overrides(overrides, model=classifier(), client_sizes=sizes)
    served = serve(strategy, builders(overrides, datasets), rounds=6)
    assert served == pytest.approx(flat(t.numpy() for t in result.state_dict.values()), abs=1e-5)
    assert strategy.privacy == result.privacy
    if "central" in overrides:
        assert 0 in [row["replies"] for row in result.metrics]


def test_a_client_keeps_to_the_turns_that_its_own_noise_is_for():
    overrides = "dp=dp_sgd dp.calibrate=per_client dp.target_epsilon=1 rounds=2 clients.count=3"
    clients = [client_for(f"{overrides} clients.per_round=2", client_id=n) for n in range(3)]
    releases = [sum(fit(client, number)[1] for number in (1, 2)) for client in clients]
    assert sorted(releases) == [1, 1, 2]
    with pytest.raises(InputError, match="client_id=3"):
        client_for(overrides, client_id=3)


def test_the_order_of_replies_changes_nothing():
    def aggregated(shuffle):
        federation = Federation(
            "precision=float64", classifier(), [labelled(3, s) for s in range(7)]
        )
        strategy = federation.strategy
        manager = connected([functools.partial(federation.client, n) for n in range(7)])
        asked = strategy.configure_fit(1, ndarrays_to_parameters(strategy.arrays), manager)
        results = [(proxy, proxy.fit(instructions, None, 0)) for proxy, instructions in asked]
        random.Random(shuffle).shuffle(results)
        return flat(parameters_to_ndarrays(strategy.aggregate_fit(1, results, [])[0]))

    assert all(np.array_equal(aggregated(0), aggregated(shuffle)) for shuffle in (1, 2))


def test_a_target_holds_when_flower_runs_more_rounds_than_planned():
    overrides = "clients.count=1 rounds=2 dp.target_epsilon=3"
    strategy = PrivateFedAvg.from_overrides(overrides, model=classifier())
    serve(strategy, builders(overrides, [labelled(3)]), rounds=5)
    assert 2.97 < strategy.privacy["server"]["epsilon"] <= 3


def test_a_cap_holds_when_flower_rebuilds_its_clients():
    overrides = "clients.count=1 dp.noise_multiplier=2 budget.max_epsilon=7"
    strategy = PrivateFedAvg.from_overrides(overrides, model=classifier())
    serve(strategy, builders(overrides, [labelled(3)], rebuilt=True), rounds=4)
    assert strategy.privacy["server"]["epsilon"] == pytest.approx(gaussian_epsilon(2**0.5))


def test_a_trusted_server_that_has_stopped_stays_stopped():
    overrides = "dp.trust=central clients.sampling=cyclic clients.per_round=1 dp.noise_multiplier=1"
    federation = idle(f"{overrides} budget.max_epsilon=5", clients=2, size=2)
    federation.step()
    federation.step(answering=0)
    assert federation.strategy.begin_round(3) is None
    assert federation.strategy.begin_round(4) is None


def test_two_clients_may_not_share_an_id():
    strategy = PrivateFedAvg.from_overrides("clients.count=2", model=classifier())
    with pytest.raises(RunError, match="share their noise"):
        serve(strategy, builders("", [labelled(3)]) * 2, rounds=1)


def test_a_client_with_less_noise_than_planned_releases_nothing():
    strategy = PrivateFedAvg.from_overrides("clients.count=1", model=classifier())
    before = flat(strategy.arrays)
    after = serve(strategy, builders("dp.noise_multiplier=0.01", [labelled(3)]), rounds=1)
    assert np.array_equal(after, before)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "clients.count"),
        ("clients.count=4 dp.trust=distributed", "secure aggregation"),
        ("clients.count=4 dp=dp_sgd", "client_sizes"),
    ],
)
def test_a_strategy_that_could_not_account_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        PrivateFedAvg.from_overrides(overrides, model=classifier())


def averaged(overrides, *replies):
    """The model after one round from zero, with replies of (values, claimed weight)."""
    strategy = idle(f"dp.noise_multiplier=0 {overrides}", len(replies), size=2).strategy
    strategy.begin_round(1)
    aggregate(strategy, {c: Reply([np.float32(v)], w, {}) for c, (v, w) in enumerate(replies)})
    return strategy.arrays[0].tolist()


@pytest.mark.parametrize(("overrides", "mean"), [("", [0.5, 0.5]), ("dp=none", [0.75, 0.25])])
def test_private_replies_weigh_the_same_whatever_they_claim(overrides, mean):
    assert averaged(overrides, ([1, 0], 3), ([0, 1], 1)) == mean


def test_a_trusted_server_clips_again_and_counts_a_bad_reply_as_zero():
    replies = ([30, 40], 1), ([np.nan, 1], 1), ([1, 1, 1], 1), ([0, 0], 1)
    assert averaged("dp.trust=central", *replies) == pytest.approx([0.15, 0.2])


def test_a_round_is_aggregated_once_and_a_client_heard_once():
    federation = idle("", clients=2, size=2)
    federation.step()
    with pytest.raises(RunError, match="released only once"):
        federation.strategy.begin_round(1)
    federation.strategy.begin_round(2)
    federation.strategy.open_round.receive(ClientResult(0, federation.replies[0]))
    with pytest.raises(RunError, match="answered already"):
        federation.strategy.open_round.receive(ClientResult(0, federation.replies[0]))


SCHEDULES = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("overrides", "make", "schedule"),
    [
        ("server.momentum=0", lambda w: torch.optim.SGD(w, 0.3), None),
        ("", lambda w: torch.optim.SGD(w, 0.3, 0.7), None),
        ("server.optimizer=adam", lambda w: torch.optim.Adam(w, 0.3, (0.7, 0.99)), None),
        (
            "server.schedule=linear",
            lambda w: torch.optim.SGD(w, 0.3, 0.7),
            lambda optimizer: SCHEDULES.LinearLR(optimizer, 1, 0, 6),
        ),
        (
            "server.schedule=cosine server.optimizer=adam",
            lambda w: torch.optim.Adam(w, 0.3, (0.7, 0.99)),
            lambda optimizer: SCHEDULES.CosineAnnealingLR(optimizer, 6),
        ),
    ],
    ids=["sgd", "momentum", "adam", "linear", "cosine"],
)
def test_the_server_steps_as_torch_would_on_the_mean_update(overrides, make, schedule):
    settings = f"rounds=6 server.lr=0.3 server.momentum=0.7 {overrides}"
    federation = Federation(settings, classifier(), [labelled(3), labelled(4, seed=1)])
    weights = torch.tensor(flat(federation.strategy.arrays), requires_grad=True)
    optimizer = make([weights])
    scheduler = schedule and schedule(optimizer)
    for _ in range(6):
        before = flat(federation.strategy.arrays)
        federation.step()
        sent = [flat(reply.arrays) for reply in federation.replies.values()]
        weights.grad = torch.tensor(before - np.mean(sent, axis=0))
        optimizer.step()
        if scheduler:
            scheduler.step()
        assert flat(federation.strategy.arrays) == pytest.approx(weights.tolist(), abs=1e-5)


def test_averaging_gives_a_weighted_mean_of_the_models_and_leaves_training_alone():
    overrides = f"dp=none train.lr=1 {PLAIN_FEDAVG} server.averaging=0.5"
    federation = Federation(overrides, Steered(1), [towards([1])], pull)
    assert [federation.step()[0] for _ in range(3)] == [1, 1, 1]
    expected = np.average([1, 2, 3], weights=[1, 2, 4])
    assert flat(federation.strategy.final_model()) == pytest.approx([expected])


def test_flowers_server_hears_why_its_clients_failed(capsys):
    strategy = PrivateFedAvg.from_overrides(
        "clients.count=1 dp.noise_multiplier=1", model=classifier()
    )
    serve(strategy, [lambda: client_for("clients.count=1 dp.noise_multiplier=0.1")], 1)
    assert "Build both from the same overrides" in capsys.readouterr().err


def test_rounds_past_those_that_the_default_noise_was_chosen_for_are_warned_of(capsys):
    strategy = PrivateFedAvg.from_overrides("clients.count=1 rounds=1", model=classifier())
    serve(strategy, [lambda: client_for("clients.count=1 rounds=1")], 3)
    assert capsys.readouterr().err.count("chosen for rounds=1") == 1
    assert strategy.privacy["public"]["epsilon"] > 8
