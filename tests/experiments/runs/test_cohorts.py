"""Uniform cohorts and a user's own sampler: the ε is that of the turns that were really taken."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from privacy.samplers import Favouring, Listed, Resting
from scipy.optimize import brentq
from scipy.stats import chisquare, norm
from torch import nn
from torch.utils.data import TensorDataset

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.planning import make_plan

SMALL = "rounds=12 clients.per_round=4 eval_every=100 server.recalibrate=false"


def given(clients=10):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(clients + 1, 8, 3, generator=generator)
    *own, held = (TensorDataset(x, (x[:, 0] > 0).long()) for x in inputs)
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return {"model": model, "train_data": own, "test_data": held}


@pytest.fixture
def replied(monkeypatch):
    """Who replied in each round, as the server saw it."""
    rounds, aggregate = [], PrivateFedAvg.aggregate_fit

    def watched(strategy, *arguments):
        current = strategy.open_round
        found = aggregate(strategy, *arguments)
        rounds.append(list(current.replied))
        return found

    monkeypatch.setattr(PrivateFedAvg, "aggregate_fit", watched)
    return rounds


def epsilon_of(mu):
    def delta(epsilon):
        middle = -epsilon / mu
        return norm.cdf(middle + mu / 2) - math.exp(epsilon) * norm.cdf(middle - mu / 2)

    return brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 500)


def turns_in(rounds):
    return Counter(client for cohort in rounds for client in cohort)


def plan_for(overrides, clients=10, **options):
    return make_plan(load_config(overrides), [1], [8] * clients, **options)


@pytest.mark.parametrize("engine", ["inprocess", "batched"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_the_stated_epsilon_is_that_of_the_most_frequent_client(run, replied, engine, dropout):
    settings = f"{SMALL} engine={engine} dp.noise_multiplier=2 clients.dropout={dropout}"
    result = run(settings, sampler=Favouring(), **given())
    most = max(turns_in(replied).values())
    assert most > 12 * 4 / 10 + 1
    assert result.privacy["server"]["epsilon"] == pytest.approx(epsilon_of(most**0.5), rel=1e-6)
    exposure = max(sum(1 / len(c) for c in replied if client in c) for client in range(10))
    public = epsilon_of(exposure**0.5 / 2)
    assert result.privacy["public"]["epsilon"] == pytest.approx(public, rel=1e-6)


@pytest.mark.parametrize("how", [{"sampler": Favouring()}, {}])
def test_a_trusted_server_meets_its_target_without_amplification(run, replied, how):
    sampling = "" if how else "clients.sampling=uniform"
    result = run(f"{SMALL} {sampling} dp.trust=central dp.target_epsilon=3", **how, **given())
    mu = max(turns_in(replied).values()) ** 0.5 / result.noise_multiplier
    assert result.privacy["public"]["epsilon"] == pytest.approx(epsilon_of(mu), rel=1e-6)
    assert 2.98 < epsilon_of(mu) <= 3


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_public_target_holds_in_small_and_empty_cohorts(run, replied, trust):
    sampler = Listed([0, 1, 2, 3], [], [0, 4, 5])
    settings = f"{SMALL} dp.trust={trust} dp.target_epsilon=3 dp.target_adversary=public"
    settings += " dp.min_replies=3" * (trust == "distributed")
    result = run(settings, sampler=sampler, **given())
    assert replied[:3] == [[0, 1, 2, 3], [], [0, 4, 5]]
    assert 2.5 < result.privacy["public"]["epsilon"] <= 3


def test_under_dp_sgd_each_client_gets_the_noise_for_its_own_turns():
    settings = f"{SMALL} dp=dp_sgd dp.target_epsilon=3 dp.calibrate=per_client"
    plan = plan_for(f"{settings} clients.sampling=custom", sampler=Listed([0, 1], [0], [0], [0]))
    assert plan.by_client.noises[0] == pytest.approx(2 * plan.by_client.noises[1], rel=0.01)


def test_a_favoured_client_stops_at_its_cap(run, replied):
    result = run(
        f"{SMALL} dp.noise_multiplier=2 budget.max_epsilon=9", sampler=Favouring(), **given()
    )
    assert max(turns_in(replied).values()) == 3 and epsilon_of(3**0.5) < 9 < epsilon_of(2)
    assert result.privacy["server"]["epsilon"] <= 9


def test_a_lone_client_declines_more_turns_than_its_target_was_planned_for():
    settings = f"{SMALL} clients.count=10 clients.sampling=uniform dp.target_epsilon=3"
    objects = given()
    client = fl_dp.PrivateClient.from_overrides(
        settings.replace("eval_every=100 server.recalibrate=false", ""),
        model=objects["model"],
        data=objects["test_data"],
        client_id=0,
    )
    replies = [client.fit(client.get_parameters({}), {"round": n}) for n in range(1, 13)]
    planned = plan_for(settings).sampler.most_turns(12)
    assert [bool(reply.arrays) for reply in replies] == [True] * planned + [False] * (12 - planned)


def test_uniform_cohorts_have_one_size_and_favour_nobody():
    cohorts = plan_for("rounds=500 clients.per_round=4 clients.sampling=uniform").sampler
    rounds = [cohorts.cohort(number, None) for number in range(1, 501)]
    assert {len(set(cohort)) for cohort in rounds} == {4} and len(set(map(tuple, rounds))) > 150
    assert cohorts.turns(500).tolist() == [turns_in(rounds)[client] for client in range(10)]
    assert chisquare(cohorts.turns(500)).pvalue > 0.01


@pytest.mark.parametrize("correlation", ["dp.bands=3", "dp.correlation=blt"])
def test_correlated_noise_is_accounted_for_by_the_least_gap(correlation):
    settings = f"rounds=30 clients.per_round=2 dp.trust=central dp.noise_multiplier=2 {correlation}"
    plan = plan_for(f"{settings} clients.sampling=custom", sampler=Resting(3))
    rounds = [plan.sampler.cohort(number, None) for number in range(1, 31)]
    places = [[n for n, cohort in enumerate(rounds) if client in cohort] for client in range(10)]
    assert plan.sampler.gap == min(b - a for own in places for a, b in pairwise(own)) == 3
    column = np.append(plan.distribution.strategy_column, np.zeros(30))
    moved = (sum(np.append(np.zeros(n), column)[:30] for n in own) for own in places)
    true, stated = max(map(np.linalg.norm, moved)) / 2, plan.planned().public.loss.mu_squared ** 0.5
    assert true * (1 - 1e-9) <= stated < 1.5 * true


@pytest.mark.parametrize(
    ("settings", "sampler", "cause"),
    [
        ("dp.trust=central dp.bands=2", Favouring(), "least gap .* which is 1"),
        ("dp.trust=central dp.bands=2 clients.sampling=uniform", None, "least gap .* which is 1"),
        ("dp.trust=distributed", Listed(range(4), [5, 6]), "Start a run with dp.min_replies=2"),
        ("dp.min_replies=3", Listed([0, 1]), "every round would abort"),
        ("", Listed([0, 0]), "a client twice"),
        ("", Listed([-1]), "client -1, and they are numbered from 0 to 9"),
        ("", Listed([10]), "client 10"),
        ("", Listed(range(5)), "5 clients, and clients.per_round=4"),
        ("", Listed([True, False]), "not numbers of clients"),
        ("", Listed(["north"]), "not numbers of clients"),
        ("", Listed([0], None), "failed in round 2"),
        ("", Listed([]), "no client in any round"),
        ("", Favouring, "an instance of a subclass"),
        ("dp.trust=central clients.sampling=poisson", Favouring(), "both choose the cohorts"),
        ("clients.sampling=custom", None, r"fl_dp.run\(sampler"),
        ("clients.sampling=uniform rounds=100001", None, "at most 100,000 rounds"),
        ("clients.sampling=uniform projection.population=1000", None, "A projection cannot"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused_before_training(run, settings, sampler, cause):
    with pytest.raises(ValueError, match=cause):
        run(f"{SMALL} {settings}", sampler=sampler, **given())


def test_a_mod_refuses_them():
    with pytest.raises(ValueError, match=r"clients\.sampling=cyclic"):
        fl_dp.PrivacyMod("clients.sampling=uniform")


class Careless(fl_dp.Sampler):
    """It keeps state, and draws from the global generators."""

    calls = 0

    def cohort(self, draw):
        self.calls += 1
        return {self.calls % 10, np.random.randint(10), int(torch.randint(10, ()))}


def test_a_run_resumes_exactly_and_only_with_the_same_cohorts(run):
    settings = f"{SMALL} dp.noise_multiplier=2 server.lr=1 server.momentum=0 server.averaging=0"
    whole = run(settings, sampler=Careless(), **given())
    begun = run(f"{settings} rounds=5", sampler=Careless(), **given())
    going_on = f"resume={begun.folder} rounds=12"
    for sampler, cause in ((Favouring(), "cohort of round 1 is not"), (None, "only fl_dp.run")):
        with pytest.raises(ValueError, match=cause):
            run(going_on, sampler=sampler, **given())
    ended = run(going_on, sampler=Careless(), **given())
    torch.testing.assert_close(ended.state_dict, whole.state_dict, rtol=0, atol=0)
    assert ended.privacy == whole.privacy


def test_a_run_without_a_sampler_cannot_go_on_with_one(run):
    begun = run(f"{SMALL} rounds=1", **given())
    with pytest.raises(ValueError, match="trained without a sampler"):
        run(f"resume={begun.folder} rounds=2", sampler=Favouring(), **given())


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_smaller_cohort_in_a_later_round_cannot_change_what_earlier_ones_cost(run, dropout):
    objects = {"sampler": Listed(*[range(4)] * 3, [8, 9]), **given()}
    settings = f"{SMALL} dp.trust=distributed rounds=3 clients.dropout={dropout}"
    with pytest.raises(ValueError, match="depends on the fewest replies"):
        run(f"resume={run(settings, **objects).folder} rounds=4", **objects)
    begun = run(f"{settings} dp.min_replies=2", **objects)
    ended = run(f"resume={begun.folder} rounds=4", **objects)
    assert ended.privacy["public"]["epsilon"] >= begun.privacy["public"]["epsilon"] > 0
    assert any("followed from no client's data" in caveat for caveat in ended.caveats)


def test_bands_go_by_the_real_gap_of_small_cohorts():
    settings = "rounds=9 clients.per_round=8 dp.trust=central dp.bands=3 clients.sampling=custom"
    assert plan_for(settings, sampler=Listed([0], [1], range(2, 10))).sampler.gap == 3
