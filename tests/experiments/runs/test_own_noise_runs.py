import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments.runs.run_cases import assert_same_run, interrupt_after, record_in, resume, start
from federation.parts import aggregate, classifier, labelled
from privacy.noises import Echo, Flagged, Unflagged
from scipy import stats
from scipy.special import expit, ndtri

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError, RunError
from fl_dp.privacy.planning import make_plan
from fl_dp.privacy.randomness import SeededStream, seeded_generator
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.resume import check_same_noise

CENTRAL = "dp.trust=central clients.sampling=cyclic dp.noise_multiplier=1"
EXAMPLE = str(Path(__file__).parents[3] / "examples" / "own_noise.py")


@pytest.mark.slow
def test_it_draws_from_the_plans_streams_and_the_result_says_whose_claim_it_is(tmp_path):
    own = start(tmp_path / "a", "dp.noise_multiplier=1 report=true", noise=Unflagged())
    built_in = start(tmp_path / "b", "dp.noise_multiplier=1")
    torch.testing.assert_close(own.state_dict, built_in.state_dict, rtol=0, atol=0)
    assert own.privacy["public"]["epsilon"] == pytest.approx(built_in.privacy["server"]["epsilon"])
    assert "your own claim" in own.caveats[0]
    for text in (repr(own), (tmp_path / "a" / "report.html").read_text()):
        assert "as your own Unflagged claims" in text


def test_the_batched_engine_draws_for_each_client(tmp_path):
    one, other = (
        start(tmp_path / engine, f"engine={engine}", model=classifier(), noise=Unflagged())
        for engine in ("inprocess", "batched")
    )
    torch.testing.assert_close(one.state_dict, other.state_dict, rtol=0, atol=1e-4)


def test_secure_noise_does_not_repeat(tmp_path):
    one, other = (start(tmp_path / n, "dp.secure_rng=true", noise=Unflagged()) for n in "ab")
    assert not one.state_dict["0.weight"].equal(other.state_dict["0.weight"])


@pytest.mark.slow
def test_state_survives_a_resume_and_another_noise_is_refused(tmp_path):
    whole, cut = start(tmp_path / "whole", CENTRAL, noise=Echo()), tmp_path / "cut"
    with pytest.raises(KeyboardInterrupt):
        start(cut, CENTRAL, noise=Echo(), on_round=interrupt_after(2))
    for other in (None, Unflagged(), Echo(0.9)):
        with pytest.raises(InputError, match=r"resume: .*noise"):
            resume(cut, CENTRAL, noise=other)
    # As for `fl-dp epsilon resume=FOLDER`, which compares no fingerprint.
    config = load_config([f"resume='{cut}'"])
    with pytest.raises(InputError, match="a noise of your own"):
        check_same_noise(config, Checkpoint.load(cut), make_plan(config, [1], [1]))
    assert_same_run(resume(cut, CENTRAL, noise=Echo()), whole)


@pytest.mark.parametrize(
    ("kind", "overrides"), [(Unflagged, "dp.noise_multiplier=2"), (Echo, CENTRAL)]
)
def test_a_cap_holds(tmp_path, kind, overrides):
    result = start(tmp_path, f"{overrides} rounds=9 budget.max_epsilon=5", noise=kind())
    assert (result.status, result.privacy["public"]["epsilon"]) == (
        "budget_exhausted",
        pytest.approx(4.377, abs=1e-3),
    )


class Decaying(Echo):
    def correlate(self, fresh, state):
        return fresh / (len(state) < 2), [*state, fresh]


def test_a_later_draw_that_is_not_finite_fails_the_run(tmp_path):
    with pytest.raises(RunError, match=r"Decaying .* not finite"):
        start(tmp_path, CENTRAL, noise=Decaying())
    assert (record_in(tmp_path)["status"], record_in(tmp_path)["rounds_completed"]) == ("failed", 2)


@pytest.mark.slow
def test_dp_sgd_uses_it(tmp_path):
    one, other = (start(tmp_path / str(f), "dp=dp_sgd", noise=Flagged(f)) for f in (1, 2))
    assert not one.state_dict["0.weight"].equal(other.state_dict["0.weight"])


def test_a_client_and_a_strategy_must_name_the_same_noise():
    plain = "clients.count=1"
    own = f"{plain} noise=custom noise._target_=privacy.noises.Unflagged"
    strategy = fl_dp.PrivateFedAvg.from_overrides(own, model=classifier())
    request = strategy.begin_round(1).request.as_config()
    same, other = (
        fl_dp.PrivateClient.from_overrides(overrides, model=classifier(), data=labelled(4))
        for overrides in (own, plain)
    )
    aggregate(strategy, {0: same.fit(strategy.arrays, request)})
    assert strategy.privacy["server"]["claimed_by"] == "Unflagged"
    with pytest.raises(ValueError, match="another mechanism, noise"):
        other.fit(strategy.arrays, request)


def test_the_examples_noise_is_logistic_and_its_mu_bounds_the_true_curve():
    noise = runpy.run_path(EXAMPLE)["Logistic"]()
    draws = noise.draw(SeededStream(seeded_generator(0, "test")), 50_000)
    assert stats.kstest(draws, "logistic").pvalue > 1e-3
    x = np.linspace(-12, 12, 2401)
    for shift in (0.05, 1.0, 4.0):
        mu = noise.privacy_loss(1 / shift, type("Unit", (), {"l2": 1})).mu_squared ** 0.5
        assert 0.9 * mu < (ndtri(expit(x + shift)) - ndtri(expit(x))).max() <= mu


@pytest.mark.slow
def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, f"hydra.run.dir='{tmp_path}'", "report=false"])
    result = runpy.run_path(EXAMPLE, run_name="__main__")["result"]
    assert 7.9 < result.privacy["public"]["epsilon"] <= 8
    assert result.accuracy > 0.6
