import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from privacy.plans import gaussian_epsilon, plan_for, spent_by

from fl_dp.base.errors import InputError
from fl_dp.results.advice import planning_notes

CYCLIC = {"sampling": "cyclic"}
CLOSED_FORM = {
    "local, server": ("server", {}),
    "local, public": ("public", {"target_adversary": "public", "clip_scope": "per_layer"}),
    "post-training": ("server", {"mechanism": "post_training_gaussian"}),
    "laplace": ("server", {"mechanism": "update_laplace"}),
    "post-training laplace": ("server", {"mechanism": "post_training_laplace"}),
    "distributed": ("server", {"trust": "distributed"}),
    "central, cyclic": ("public", {"trust": "central", "clients": CYCLIC}),
    "banded": ("public", {"trust": "central", "bands": 2}),
    "blt": ("public", {"trust": "central", "correlation": "blt"}),
}
SAMPLED = {
    "central, poisson": ("public", {"trust": "central"}),
    "dp_sgd": ("server", {"mechanism": "dp_sgd", "train": {"batch_size": 5}}),
}
CASES = {
    "target": st.floats(-1, 3).map(lambda exponent: 10**exponent),
    "rounds": st.integers(1, 60),
    "per_round": st.integers(1, 10),
}


def check_calibration(adversary, kind, target, rounds, per_round):
    def epsilon(rounds, **noise):
        plan = plan_for([20] * 20, (6, 3), rounds, per_round, **kind, **noise)
        return plan.noise, getattr(spent_by(plan), adversary).epsilon

    noise, reached = epsilon(rounds, target_epsilon=target)
    assert 0.99 * target <= reached <= target
    key = "laplace_scale" if "laplace" in kind.get("mechanism", "") else "noise_multiplier"
    assert epsilon(rounds, **{key: 1.2 * noise})[1] < reached
    assert epsilon(rounds + 20, **{key: noise})[1] > reached


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("name", CLOSED_FORM)
@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(**CASES)
@example(target=0.1, rounds=60, per_round=10)
@example(target=1000.0, rounds=1, per_round=1)
def test_a_target_is_met_closely_and_epsilon_is_monotonic(name, target, rounds, per_round):
    check_calibration(*CLOSED_FORM[name], target, rounds, per_round)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
@settings(derandomize=True, deadline=None, max_examples=4, database=None)
@given(**CASES)
@example(target=0.1, rounds=60, per_round=10)
@example(target=1000.0, rounds=60, per_round=5)
def test_so_it_is_with_sampling(name, target, rounds, per_round):
    check_calibration(*SAMPLED[name], target, rounds, per_round)


def test_the_noise_for_a_target_is_the_textbook_one():
    plan = plan_for(rounds=9, target_epsilon=3.0)
    assert 2.997 < gaussian_epsilon(2 * 3 / plan.noise) <= 3


def test_a_target_wins_over_a_stated_noise_and_says_so():
    plan = plan_for(target_epsilon=9.9972561464343, noise_multiplier=7.0)
    assert plan.noise == pytest.approx(1.0, rel=2e-4)
    assert f"takes dp.noise_multiplier={plan.noise:g}" in planning_notes(plan)[0]


@pytest.mark.parametrize("kind", [{"target_adversary": "public"}, {"trust": "distributed"}])
def test_with_dropout_a_target_holds_at_the_fewest_replies_allowed(kind):
    plan = plan_for([1] * 40, rounds=5, target_epsilon=2.0, clients={"dropout": 0.3}, **kind)
    # A binomial(40, 0.7) count falls below 21 with chance 0.006, and below 22 with 0.015.
    assert plan.min_replies == 21
    assert 1.98 <= spent_by(plan, 21).public.epsilon <= 2
    assert spent_by(plan).public.epsilon < 1.5


def test_a_cap_does_not_lower_the_noise_of_a_target():
    capped = plan_for(rounds=10, target_epsilon=8.0, budget={"max_epsilon": 4.0})
    assert capped.noise == plan_for(rounds=10, target_epsilon=8.0).noise
    assert capped.planned().server.epsilon <= 4


@pytest.mark.parametrize("kind", [{"delta": 1e-30}, {"mechanism": "update_laplace"}])
def test_a_target_that_cannot_be_met_says_so(kind):
    with pytest.raises(InputError, match=r"dp\.target_epsilon=1e-12 cannot be met"):
        plan_for(rounds=100, target_epsilon=1e-12, **kind)
