import itertools
import math

import numpy as np
import pytest
from privacy.plans import plan_for
from scipy.stats import laplace, norm

from fl_dp.privacy.accounting import PrivacyLoss

ALPHAS = np.array([1e-4, 0.01, 0.1, 0.3, 0.5, 0.9])


def best_test(absent, present):
    """Neyman and Pearson's test on discrete outcomes: its ROC curve at ALPHAS, and advantage."""
    order = np.argsort(absent / present)
    false, true = (np.concatenate([[0], np.cumsum(p[order])]) for p in (absent, present))
    return np.interp(ALPHAS, false, true), np.abs(absent - present).sum() / 2


@pytest.mark.parametrize("mu", [0.01, 0.5, 1.0, 4.0, 50.0])
def test_gaussian_risk_is_the_closed_form(mu):
    loss = PrivacyLoss.gaussian(2 / mu, steps=4)
    assert loss.true_positive_rate(ALPHAS) == pytest.approx(norm.sf(norm.isf(ALPHAS) - mu))
    assert loss.advantage() == pytest.approx(2 * norm.cdf(mu / 2) - 1)


def test_each_adversary_has_their_own_risk():
    risk = plan_for([1] * 16, noise_multiplier=1.0).planned().risk()
    for adversary, mu in (("server", 2), ("public", 0.25)):
        assert risk[adversary] == pytest.approx(
            {
                "true_positive_rate": norm.sf(norm.isf(0.01) - mu),
                "false_positive_rate": 0.01,
                "advantage": 2 * norm.cdf(mu / 2) - 1,
            }
        )
    assert plan_for(trust="central").planned().risk()["server"] is None


@pytest.mark.parametrize(("noise", "rate", "steps"), [(1.0, 0.2, 1), (0.6, 0.05, 2), (2.0, 0.5, 2)])
def test_sampled_risk_is_that_of_the_best_test_in_either_direction(noise, rate, steps):
    points = np.linspace(-7 * noise, 1 + 7 * noise, 500)
    absent = norm.pdf(points, 0, noise)
    present = (1 - rate) * absent + rate * norm.pdf(points, 1, noise)
    if steps == 2:
        absent, present = (np.outer(p, p).ravel() for p in (absent, present))
    absent, present = absent / absent.sum(), present / present.sum()
    (added, advantage), (removed, _) = best_test(absent, present), best_test(present, absent)
    best, loss = np.maximum(added, removed), PrivacyLoss.gaussian(noise, rate, steps)
    bound = loss.true_positive_rate(ALPHAS)
    assert (bound >= best - 1e-4).all()
    # Where the two directions cross, the bound is the line that touches both.
    assert bound == pytest.approx(best, abs=0.015)
    assert bound[:2] == pytest.approx(best[:2], rel=0.02)
    assert advantage - 1e-4 <= loss.advantage() <= 1.01 * advantage


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 5.0])
def test_pure_risk_is_that_of_randomised_response_and_covers_laplace(epsilon):
    loss, truthful = PrivacyLoss(pure_epsilon=epsilon), 1 / (1 + math.exp(-epsilon))
    curve, advantage = best_test(*map(np.array, itertools.permutations([truthful, 1 - truthful])))
    assert loss.true_positive_rate(ALPHAS) == pytest.approx(curve)
    assert loss.advantage() == pytest.approx(advantage)
    assert (
        loss.true_positive_rate(ALPHAS) >= laplace.sf(laplace.isf(ALPHAS) - epsilon) - 1e-12
    ).all()


def test_no_loss_leaves_only_guessing():
    assert PrivacyLoss().true_positive_rate(ALPHAS) == pytest.approx(ALPHAS)
    assert PrivacyLoss().advantage() == 0


def test_nan_is_not_a_loss():
    with pytest.raises(ValueError, match="Not a privacy loss"):
        PrivacyLoss.gaussian(math.nan, 0.1)
