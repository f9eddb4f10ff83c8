import json
import math
from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
import yaml
from command_line import TINY, result_in
from dp_accounting.dp_event import RepeatAndSelectDpEvent
from privacy.plans import plan_for

from fl_dp.base.config.compose import load_config
from fl_dp.experiments import tuning
from fl_dp.privacy.accounting import SHAPE, PrivacyLoss, Search
from fl_dp.privacy.randomness import SeededStream

CENTRAL = f"{TINY} dp.trust=central dp.noise_multiplier=0.7"


def test_the_figures_of_papernot_and_steinke():
    run = PrivacyLoss.gaussian(2.46, 0.25, 40)
    assert run.rdp_epsilon(1e-5) == pytest.approx(3.309, abs=1e-3)
    assert run.best_of_epsilon(1e-5, mean=10, shape=0) == pytest.approx(5.341, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [2, 30])
def test_the_number_of_trials_has_the_distribution_that_is_accounted_for(mean):
    from dp_accounting.rdp.rdp_privacy_accountant import _gamma_truncated_negative_binomial

    gamma, stream = (
        _gamma_truncated_negative_binomial(SHAPE, mean),
        SeededStream(np.random.default_rng(0)),
    )
    counts = np.array([Search(mean).trials(stream) for _ in range(1500)])
    assert counts.mean() == pytest.approx(mean, rel=0.06)
    for most in (1, mean, 3 * mean):
        chance = sum((k + 1) * (1 - gamma) ** k for k in range(1, most + 1)) / (gamma**-2 - 1)
        assert (counts <= most).mean() == pytest.approx(chance, abs=0.035)


def test_the_server_sees_every_trial_and_a_pure_epsilon_stays_pure():
    laplace = plan_for(mechanism="update_laplace", laplace_scale=4.0).planned()
    stated = Search(30).privacy(laplace)
    assert (stated["public"]["epsilon"], stated["public"]["delta"]) == ((2 + SHAPE) * 0.5, 0)
    assert stated["server"]["epsilon"] is None
    assert Search(30).privacy(plan_for(mechanism="none").planned())["public"]["epsilon"] is None


@pytest.mark.slow
def test_under_dp_sgd_the_search_is_charged_to_the_worst_client():
    def searched(sizes):
        plan = plan_for(sizes, mechanism="dp_sgd", noise_multiplier=1.0, train={"batch_size": 10})
        return Search(30).privacy(plan.planned())["public"]["epsilon"]

    assert searched([20, 5000]) == max(searched([20]), searched([5000]))


@pytest.mark.slow
def test_a_search_shows_its_best_trial_alone(fl_dp, tmp_path, monkeypatch):
    trials, score = [], tuning._score

    def noted(setup, recipe, objective):
        trials.append((setup, recipe, score(setup, recipe, objective)))
        return trials[-1][2]

    monkeypatch.setattr(tuning, "_score", noted)
    ended = fl_dp(f"tune --json --trials 6 {CENTRAL} train.lr=999")
    found, (_, best, accuracy) = json.loads(ended.out), max(trials, key=lambda trial: trial[2])
    assert (found["objective"], found["score"]) == ("accuracy", accuracy)
    chosen = load_config(found["overrides"])
    assert (chosen.train.lr, chosen.server.lr) == (best.config.train.lr, best.config.server.lr)
    assert chosen.dp.clipping_norm == best.plan.clipper.bound
    (warning,) = ended.err.splitlines()
    assert "train.lr=999 has no effect" in warning and not list(tmp_path.iterdir())

    assert len(trials) > 1
    assert {setup.data.held_out_name for setup, _, _ in trials} == {"validation"}
    assert len({id(setup.partition) for setup, _, _ in trials}) == 1
    draws = {recipe.plan.stream("server noise", 0, 1).normal(1)[0] for _, recipe, _ in trials}
    assert len(draws) == len(trials)
    assert all(recipe.plan.planned().as_json() == found["privacy"] for _, recipe, _ in trials)

    step = dp_accounting.PoissonSampledDpEvent(0.25, dp_accounting.GaussianDpEvent(0.7))
    search = RepeatAndSelectDpEvent(dp_accounting.SelfComposedDpEvent(step, 2), **found["trials"])
    wanted = dp_accounting.rdp.RdpAccountant().compose(search).get_epsilon(1e-5)
    assert found["search_privacy"]["public"]["epsilon"] == pytest.approx(wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    ["dp=dp_sgd train.optimizer=adam", "dp=none objective=loss", "projection.population=80"],
)
def test_the_words_give_a_command_that_runs(fl_dp, settings):
    ended = fl_dp(f"tune --trials 2 {TINY} {settings}")
    assert "The whole search:" in ended.out, ended.err
    assert fl_dp(ended.out.splitlines()[1].removeprefix("  fl-dp")).code == 0


def test_the_ranges_do_not_follow_the_rates_that_were_given():
    draws = np.array([0.2, 0.5, 0.9])
    wild = load_config("train.lr=15 server.lr=9 dp.clipping_norm=30")
    assert tuning.candidate(wild, draws) == tuning.candidate(load_config(), draws)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--trials 1", "--trials=1"),
        ("--trials nan", "--trials=nan"),
        ("budget.max_epsilon=9", "would start afresh in each trial"),
        ("rounds=0", "nothing to tune"),
        ("objective=rmse", "is not among this task's scores"),
        ("resume=run", "starts its own runs"),
        ("personal.epochs=1", "models of their own"),
        (
            "algorithm=custom algorithm._target_=experiments.runs.test_personal.Local",
            "models of their own",
        ),
    ],
)
def test_a_search_refuses_before_it_starts(fl_dp, arguments, named):
    ended = fl_dp(f"tune {TINY} {arguments}")
    assert ended.code == 2
    assert named in ended.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "score", "best"),
    [
        ("", "loss", min),
        ("hydra.sweeper.direction=maximize", "accuracy", max),
        ("hydra.sweeper.direction=maximize objective=balanced_accuracy", "balanced_accuracy", max),
    ],
)
@pytest.mark.usefixtures("blank_figures")
def test_optuna_gets_the_objective_and_the_sweep_ends_with_a_report(
    fl_dp, tmp_path, settings, score, best
):
    sweeper = "hydra/sweeper=optuna hydra.sweeper.n_trials=3 hydra.sweep.dir=sweep"
    ended = fl_dp(f"-m {TINY} {sweeper} {settings} data.validation=0.1 'train.lr=interval(0.01,1)'")
    assert ended.code == 0, ended.err
    found = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    scores = [result_in(tmp_path / f"sweep/{job}")["scores"][score] for job in range(3)]
    assert found["best_value"] == best(scores)
    assert ended.out.endswith(f": train.lr={found['best_params']['train.lr']}\n")
    assert "Best trial" in ended.out and "Scores are on the validation set." in ended.out
    assert (tmp_path / "sweep/report.html").exists()
    assert "Warning: hydra" not in ended.err and "test set" not in ended.err


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_optuna_outlives_a_failed_job_and_is_told_what_is_amiss(fl_dp, tmp_path):
    sweeper = "hydra/sweeper=optuna hydra/sweeper/sampler=grid hydra.sweep.dir=sweep"
    ended = fl_dp(f"-m {TINY} {sweeper} objective=accuracy train.lr=-1,0.1")
    found = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert (ended.code, found["best_params"]) == (1, {"train.lr": 0.1})
    assert math.isfinite(found["best_value"])
    assert "looks for the worst accuracy" in ended.err
    assert "chooses by the test set" in ended.err


def test_a_clients_failure_ends_the_search_and_an_overflow_only_its_trial(fl_dp, monkeypatch):
    candidates = iter([1e30] + [0.3] * 1000)
    monkeypatch.setattr(
        tuning, "candidate", lambda *_: {"train.lr": 0.1, "server.lr": next(candidates) * 1e9}
    )
    monkeypatch.setattr(Search, "trials", lambda *_: 2)
    assert (
        json.loads(fl_dp(f"tune --json {CENTRAL} dp.clipping_norm=1e9").out)["overrides"][1]
        == "server.lr=3e+08"
    )
    monkeypatch.setattr("fl_dp.training.local.LocalOptimizer", None)
    ended = fl_dp(f"tune {CENTRAL} engine=inprocess")
    assert (ended.code, ended.out) == (1, "")
    assert "failed in round 1" in ended.err


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "settings",
    [
        "dp.trust=central clients.sampling=cyclic",
        "data.split=clients",
        "dp=dp_sgd",
        "dp.trust=central projection.population=200",
    ],
)
def test_no_epsilon_stands_beside_a_score_of_private_rows(fl_dp, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(Search, "trials", lambda *_: 1)
    schema = "format: 1\ncolumns:\n  x: {range: [0, 1]}\n  y: {range: [0, 1]}\n"
    (tmp_path / "schema.yaml").write_text(schema)
    rows = "".join(f"{n // 10},{n % 7 / 7},{1e6 if n // 10 == 3 else 0.5}\n" for n in range(200))
    (tmp_path / "t.csv").write_text(f"user,x,y\n{rows}")
    line = "tune data=file data.path=t.csv data.schema=schema.yaml data.label=y data.client=user "
    line += "partition=natural task=regression model=linear rounds=1 engine=inprocess "
    line += f"dp.noise_multiplier=20 {settings}"
    found, words = json.loads(fl_dp(f"{line} --json").out), fl_dp(line).out
    stated = [value for key in found if key.endswith("privacy") for value in found[key].values()]
    assert [each["epsilon"] for each in stated] == [None] * 4
    assert found["score"] > 0 and "ε =" not in words and "scored on private data" in words


def test_a_public_set_has_no_epsilon_if_its_clients_own_the_validation_rows():
    setup = tuning.prepare_search(load_config(CENTRAL))
    assert tuning.validates_on_public_data(setup)
    owned = replace(setup.data, owners=np.zeros(len(setup.data.train), int))
    assert not tuning.validates_on_public_data(replace(setup, data=owned))
