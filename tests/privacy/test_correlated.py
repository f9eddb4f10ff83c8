"""Optimised bands and BLT, against their matrices written out."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from privacy.plans import gaussian_epsilon, plan_for, spent_by
from scipy.linalg import toeplitz

from fl_dp.base.config.schema import rate_left
from fl_dp.base.errors import InputError
from fl_dp.flower.app.terms import app_config, disagreement, lone_plan, terms_of
from fl_dp.flower.nodes.terms import check_plan
from fl_dp.privacy.correlated import (
    Banded,
    Buffered,
    Workload,
    fitted_buffers,
    inverse_of,
    optimised_bands,
)
from fl_dp.privacy.noise import Participation, Sensitivity
from fl_dp.privacy.spending import SpendingLog

# McMahan, Xu and Zhang 2024: the decays, and then the scales.
PUBLISHED = (
    *(0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    *(0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)
BLT = {"trust": "central", "correlation": "blt", "noise_multiplier": 2.0}


def matrix(column, rounds):
    return np.tril(toeplitz(np.pad(column, (0, rounds))[:rounds]))


def squared(noise, releases, rounds, gap):
    return noise.total_loss(1, Sensitivity(1, 1), Participation(releases, rounds, gap)).mu_squared


def rms_error(noise, workload, releases, gap):
    """At equal privacy, of the models that the server's optimiser gives."""
    rounds = workload.rounds
    rates = np.diag([rate_left(workload.schedule, done, rounds) for done in range(rounds)])
    optimiser = np.tri(rounds) @ rates @ matrix(workload.momentum ** np.arange(rounds), rounds)
    errors = optimiser @ np.linalg.inv(matrix(noise.strategy_column, rounds))
    return np.sqrt(np.square(errors).sum() / rounds * squared(noise, releases, rounds, gap))


@pytest.mark.parametrize(
    ("rounds", "gap", "releases", "wanted"), [(100, 50, 2, 6.34453172), (1280, 300, 4, 16.7189010)]
)
def test_blts_sensitivity_is_the_published_one(rounds, gap, releases, wanted):
    found = squared(Buffered(PUBLISHED, rounds), releases, rounds, gap)
    assert found == pytest.approx(wanted, rel=1e-8)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(("rounds", "gap"), [(1, 1), (5, 1), (8, 2), (9, 4), (10, 3), (4, 9)])
def test_no_turns_and_no_signs_pass_the_sensitivity(rounds, gap):
    workload = Workload(rounds, 0.9)
    for releases in range(1, -(-rounds // gap) + 1):
        turns = [
            chosen
            for count in range(1, releases + 1)
            for chosen in itertools.combinations(range(rounds), count)
            if (np.diff(chosen) >= gap).all()
        ]
        for noise in (
            Buffered(PUBLISHED, rounds),
            Buffered(fitted_buffers(workload, releases, gap), rounds),
            Banded(gap, optimised_bands(workload, gap) if gap > 1 else ()),
            # More bands than the gap, as the simulation of a projection may have.
            Banded(2 * gap + 1, optimised_bands(workload, 2 * gap + 1)),
        ):
            strategy = matrix(noise.strategy_column, rounds)
            # No vectors do worse than if every pair of turns added up.
            products = np.abs(strategy.T @ strategy)
            worst = max(products[np.ix_(chosen, chosen)].sum() for chosen in turns)
            stated = squared(noise, releases, rounds, gap)
            assert worst <= stated * (1 + 1e-12)
            assert isinstance(noise, Banded) or stated == pytest.approx(worst)


def test_the_noise_is_the_inverse_of_the_strategy_and_blt_keeps_four_vectors():
    workload, fresh = Workload(30, 0.9), torch.randn(30, 3, dtype=torch.float64)
    for noise, kept in (
        (Buffered(fitted_buffers(workload, 3, 10), 30), 4),
        (Banded(10, optimised_bands(workload, 10)), 9),
    ):
        state, rows = [], []
        for draw in fresh:
            row, state = noise.correlate(draw.clone(), state)
            rows.append(row.numpy())
        assert np.allclose(matrix(noise.strategy_column, 30) @ rows, fresh)
        assert len(state) == kept == noise.vectors_kept(30)


def test_both_kinds_have_far_less_error_under_momentum():
    workload = Workload(200, 0.9)
    plain = rms_error(Banded(20), workload, 10, 20)
    assert rms_error(Banded(20, optimised_bands(workload, 20)), workload, 10, 20) < 0.85 * plain
    fitted = Buffered(fitted_buffers(workload, 10, 20), 200)
    assert rms_error(fitted, workload, 10, 20) < 0.9 * plain


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_fit_goes_by_the_servers_own_schedule(schedule):
    workload = Workload(40, 0.7, schedule)
    own, other = (Banded(8, optimised_bands(w, 8)) for w in (workload, Workload(40, 0.0)))
    error, _ = workload.error(inverse_of(own.strategy_column, 40))
    assert rms_error(own, workload, 1, 8) == pytest.approx(error**0.5)
    assert rms_error(own, workload, 1, 8) < rms_error(other, workload, 1, 8)


def test_a_column_that_rises_is_no_blt():
    for fitted in ((0.5, 0.5, 0.7, 0.7), (1.01, 0.1), (0.5, -0.1), (np.nan, 0.1)):
        with pytest.raises(ValueError, match="whose column falls"):
            Buffered(fitted, 10)


def test_blts_epsilon_is_that_of_its_overlapping_columns_after_each_round():
    plan = plan_for([1] * 12, rounds=10, per_round=4, **BLT)
    assert not plan.sampler.poisson
    strategy = matrix(plan.distribution.strategy_column, 10)
    for rounds in (1, 4, 10):
        mu = np.linalg.norm(strategy[:rounds, :rounds:3].sum(axis=1)) / 2
        shorter = replace(plan, rounds=rounds)
        assert spent_by(shorter).public.epsilon == pytest.approx(gaussian_epsilon(mu))
    assert plan.planned().public.epsilon > 1.2 * gaussian_epsilon(4**0.5 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dp.correlation=blt", "dp.correlation=optimised dp.bands=3"])
def test_a_resumed_run_keeps_its_fit(run, kind, monkeypatch):
    settings = f"model=linear clients.count=12 clients.per_round=4 dp.trust=central {kind}"
    whole = run(f"{settings} rounds=5")

    def stop(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(f"{settings} rounds=5", on_round=stop)
    for fit in ("fitted_buffers", "optimised_bands"):
        monkeypatch.setattr(f"fl_dp.privacy.correlated.{fit}", None)
    resumed = run(f"resume={whole.folder.with_name('run-1')}")
    assert resumed.privacy == whole.privacy
    assert all(map(torch.equal, resumed.state_dict.values(), whole.state_dict.values()))
    longer = run(f"resume={whole.folder} rounds=9")
    assert longer.privacy["public"]["epsilon"] > whole.privacy["public"]["epsilon"]
    with pytest.raises(InputError, match=r"cannot change dp\.correlation"):
        run(f"resume={whole.folder} dp.correlation=sqrt")


@pytest.mark.parametrize("cap", [2.5, 5.0, 8.0])
def test_a_cap_stops_blt_within_it_and_within_the_plan(cap):
    plan = plan_for([1] * 12, rounds=30, per_round=4, budget={"max_epsilon": cap}, **BLT)
    log = SpendingLog.empty(12)
    while plan.server_can_afford(log, cohort := plan.sampler.cohort(log.aggregates + 1, None)):
        log.record_releases(cohort)
        log.record_aggregate(cohort, 4)
    assert 0 < log.aggregates < 30
    assert 0.7 * cap < plan.spent(log).public.epsilon <= plan.planned().public.epsilon <= cap


def test_a_node_that_adds_up_its_releases_does_not_agree_with_a_blt_server():
    def side(more):
        config = app_config(f"dp.trust=central clients.sampling=cyclic clients.count=10 {more}")
        plan = lone_plan(config, [3])
        return terms_of(config, plan), plan

    (node, plain), (server, buffered) = side(""), side("dp.correlation=blt")
    assert "dp.correlation" in disagreement(node, server)
    assert plain.digest != buffered.digest
    policy = SimpleNamespace(trust=["central"], mechanisms=["update_gaussian"])
    with pytest.raises(InputError, match="ledger cannot add them up"):
        check_plan(buffered, policy)
