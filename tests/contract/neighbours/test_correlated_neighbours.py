"""The test of neighbours over a whole run, where correlated noise joins the rounds."""

import numpy as np
import pytest
import torch
from federation.parts import aggregate
from scipy.linalg import toeplitz

from fl_dp.base.config.compose import load_config
from fl_dp.federation.protocol import Reply
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.planning import make_plan
from fl_dp.training.layout import Layout

ROUNDS, CLIENTS, COHORT, SIZE = 11, 7, 2, 4000


@pytest.mark.parametrize("kind", ["sqrt", "optimised", "blt"])
def test_one_client_moves_the_whitened_run_by_at_most_the_accounted_sensitivity(kind):
    config = load_config(
        f"dp.trust=central dp.bands=3 dp.correlation={kind} dp.noise_multiplier=2 rounds={ROUNDS} "
        f"clients.per_round={COHORT} server.lr=1 server.momentum=0 dp.secure_rng=false"
    )
    plan, start = make_plan(config, [SIZE], [1] * CLIENTS), [np.zeros(SIZE)]
    column = np.pad(plan.distribution.strategy_column, (0, ROUNDS))[:ROUNDS]

    def whitened(unit):
        """Each round's noised sum, times the strategy. Only `unit` sends anything."""
        strategy, sums = (
            PrivateFedAvg(plan, config.server, Layout.of_arrays(["w"], start), start),
            [],
        )
        for number in range(1, ROUNDS + 1):
            (before,) = strategy.arrays
            cohort = strategy.begin_round(number).cohort
            aggregate(strategy, {c: Reply([before + 100.0 * (c == unit)], 1, {}) for c in cohort})
            sums.append((strategy.arrays[0] - before) * COHORT)
        return np.tril(toeplitz(column)) @ sums, plan.spent(strategy.log).public.loss.mu_squared

    noise, mu_squared = whitened(None)
    covariance = torch.from_numpy(noise).cov() / 2**2
    assert torch.allclose(covariance, torch.eye(ROUNDS).double(), atol=0.1)
    costs = [
        np.square((whitened(unit)[0] - noise) / 2).sum() / mu_squared for unit in range(CLIENTS)
    ]
    assert 0.75 < max(costs) <= 1
