"""The bound, the thresholds and the intervals of membership inference, against other arithmetic."""

import math

import numpy as np
import pytest
from scipy.stats import binomtest, norm

from fl_dp.experiments.audit.membership.references import inclusions
from fl_dp.experiments.audit.membership.scoring import (
    RATES,
    evidence,
    fewest_pairs,
    guesses_at,
    interval,
)
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.guarantee import Guarantee
from fl_dp.privacy.membership import most_found
from fl_dp.privacy.spending import UnlikeClients

HALF = PrivacyLoss(mu_squared=0.25)


@pytest.mark.parametrize(("relation", "mu"), [("replace_one", 0.5), ("zero_out", 1)])
def test_a_zero_is_halfway_between_a_member_and_another(relation, mu):
    found = most_found(Guarantee(HALF, 1e-5, "client", relation), "client", RATES)
    assert found == pytest.approx(norm.cdf(norm.ppf(RATES) + mu))


def test_a_pure_epsilon_multiplies_the_rate():
    pure = Guarantee(PrivacyLoss(pure_epsilon=1), 0, "client", "replace_one")
    assert most_found(pure, "example", [0.01]) == pytest.approx([0.01 * math.e])


def test_the_bound_is_that_of_the_client_who_is_worst_off():
    clients = UnlikeClients((PrivacyLoss(0.01), PrivacyLoss(1.0), HALF))
    guarantee = Guarantee(HALF, 1e-5, "example", "zero_out", clients=clients)
    assert most_found(guarantee, "example", 0.01) == pytest.approx(norm.cdf(norm.ppf(0.01) + 2))


def test_nothing_bounds_a_group_of_units_or_a_run_without_noise():
    by_person = Guarantee(HALF, 1e-5, "person", "zero_out")
    assert most_found(by_person, "person", RATES) is not None
    assert most_found(by_person, "client", RATES) is None
    assert most_found(Guarantee(None, 1e-5, "client", "replace_one"), "client", RATES) is None


def test_each_candidate_is_in_half_of_the_models_and_never_beside_its_partner():
    included = inclusions(200, 6, np.random.default_rng(0))
    assert (included.sum(axis=0) == 3).all() and (included[:, :200] != included[:, 200:]).all()
    assert 0.35 < included[:, :200].mean(axis=1).min() < 0.65


def test_evidence_is_the_ratio_of_chances_and_nothing_where_a_loss_is_not_finite():
    target, references = -np.log([0.9, 0.5, 0.5]), -np.log([[0.1, 0.5, 0.5], [0.5, 0.5, 0.5]])
    target[1], references[0, 2] = np.nan, np.inf
    assert evidence(target, references) == pytest.approx([math.log(3), 0, 0])
    assert evidence(np.array([1e6]), np.array([[1e6 + 1], [1e6 + 1]])) == pytest.approx([1])


def test_no_score_has_a_say_in_its_own_threshold():
    halves, scores = np.arange(400) % 2 == 0, np.random.default_rng(0).normal(size=800)
    before = guesses_at(0.1, scores, halves)
    scores[400:][halves] += 100
    after = guesses_at(0.1, scores, halves)
    assert after.others[halves].all() and (after.members == before.members)[halves].all()


@pytest.mark.parametrize("rate", RATES)
def test_the_fewest_pairs_keep_the_false_positive_rate(rate):
    generator, pairs = np.random.default_rng(0), fewest_pairs(rate)
    halves = np.arange(pairs) % 2 == 0
    found = [guesses_at(rate, generator.normal(size=2 * pairs), halves) for _ in range(400)]
    assert np.mean([each.members for each in found]) == pytest.approx(rate, rel=0.15)
    assert not guesses_at(rate, np.zeros(2 * pairs), halves).members.any()


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_independent_candidates_get_the_exact_interval(hits):
    exact = binomtest(hits, 50).proportion_ci(0.9)
    assert interval(np.arange(50) < hits, np.arange(50), 0.9) == pytest.approx(tuple(exact))


def test_the_interval_holds_where_a_clients_rows_are_found_together():
    generator, clients, covered = np.random.default_rng(0), np.arange(30).repeat(50), []
    for _ in range(200):
        hits = generator.random(1500) < generator.beta(1, 4, 30)[clients]
        limits = [interval(hits, groups, 0.95) for groups in (clients, np.arange(1500))]
        covered.append([low <= 0.2 <= high for low, high in limits])
    grouped, alone = np.mean(covered, axis=0)
    assert grouped > 0.9 and alone < 0.6
    assert interval(hits, 0 * clients, 0.95) == (0, 1)
