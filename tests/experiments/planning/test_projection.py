import json

import pytest
import torch
import yaml
from scipy.stats import binom
from torch import nn

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.privacy.planning import make_plan
from fl_dp.results.handover.export import export

SMALL = "model=linear clients.count=40 clients.per_round=8 rounds=3"
PROJECTION = "projection.population=100000 projection.per_round=800"
DEPLOYMENT = "clients.count=100000 clients.per_round=800"
PLAIN_SERVER = "train.lr=0 server.lr=1 server.momentum=0 dp.clipping_norm=0.5"


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    "settings",
    [
        "dp.trust=central dp.target_epsilon=3",
        "dp.trust=central dp.noise_multiplier=2 dp.adaptive.enabled=true dp.adaptive.count_std=1.5",
        "dp.trust=central dp.target_epsilon=3 dp.bands=100",
        "dp.trust=central dp.target_epsilon=3 dp.correlation=blt",
        "dp.trust=distributed dp.target_epsilon=3 dp.min_replies=400",
        "dp.target_epsilon=3 dp.target_adversary=public",
        "dp=update_laplace dp.target_epsilon=3 engine=batched",
    ],
)
def test_the_average_has_the_deployments_noise_and_each_its_own_epsilon(run, settings):
    settings = f"{SMALL} {PLAIN_SERVER} {settings} rounds=1"
    deployment = make_plan(load_config(f"{settings} {DEPLOYMENT}"), [7840, 10], None)
    before, after = (run(f"{settings} {PROJECTION} {more}") for more in ("rounds=0", ""))
    noise = after.state_dict["1.weight"] - before.state_dict["1.weight"]
    wanted = deployment.average_noise_std / deployment.distribution.strategy_column[0]
    assert noise.std().item() == pytest.approx(wanted, rel=0.04)
    assert after.projected_privacy == deployment.planned().as_json()
    assert after.privacy["public"]["epsilon"] > 5 * after.projected_privacy["public"]["epsilon"]


@pytest.mark.slow
def test_its_own_epsilon_is_that_of_a_plain_run_with_the_same_noise(run):
    projected = run(f"{SMALL} {PROJECTION} dp.trust=central dp.target_epsilon=3")
    assert projected.noise_multiplier == pytest.approx(
        projected.projection["noise_multiplier"] / 100
    )
    noise = f"dp.noise_multiplier={projected.noise_multiplier!r} dp.delta=1e-6"
    plain = run(f"{SMALL} dp.trust=central {noise}")
    assert (projected.privacy, projected.scores) == (plain.privacy, plain.scores)
    assert projected.metrics[-1]["epsilon_public"] == plain.metrics[-1]["epsilon_public"]
    assert "projected_privacy" not in plain.record


def test_by_default_the_deployment_samples_the_same_share(run):
    result = run(f"{SMALL} projection.population=1000 rounds=0")
    assert result.projection["per_round"] == 200


@pytest.mark.slow
def test_every_page_keeps_the_two_guarantees_apart(run, tmp_path):
    settings = "dp.trust=central dp.target_epsilon=3 dp.secure_rng=true report=true"
    result = run(f"{SMALL} {PROJECTION} {settings}")
    export(result.folder, out := tmp_path / "export")
    pages = [result.folder / "report.html", out / "statement.html"]
    for text in (repr(result), *(page.read_text() for page in pages)):
        own, projected = text.split("and not the guarantee of this model")
        assert "ε = 3 " in projected
        assert "ε = 3 " not in own
    statement = yaml.safe_load((out / "statement.yaml").read_text())
    assert statement["privacy"]["public"]["epsilon"] > 100
    assert statement["projected_privacy"]["public"]["epsilon"] == 3
    assert "Only its own ε applies" in statement["cautions"][0]
    assert not any("further limit" in limit for limit in statement["outside_the_guarantee"])


@pytest.mark.slow
def test_a_projection_resumes_and_an_unfinished_one_states_the_rounds_so_far(run):
    settings = f"{SMALL} {PROJECTION} dp.trust=central dp.target_epsilon=3"
    whole = run(settings)

    def stop(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(settings, on_round=stop)
    folder = whole.folder.with_name("run-1")
    assert (
        json.loads((folder / "result.json").read_text())["projected_privacy"]["public"]["epsilon"]
        < 2.9
    )
    with pytest.raises(InputError, match=r"cannot change projection\.population"):
        run(f"resume={folder} projection.population=999999")
    resumed = run(f"resume={folder}")
    assert (resumed.privacy, resumed.projected_privacy) == (whole.privacy, whole.projected_privacy)
    assert all(map(torch.equal, resumed.state_dict.values(), whole.state_dict.values()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("projection.per_round=100", "needs projection.population"),
        (f"{PROJECTION} dp=dp_sgd", "cannot stand in for dp=dp_sgd"),
        (f"{PROJECTION} budget.max_epsilon=3", "would cap the simulation's own ε"),
        (f"{PROJECTION} clients.per_round=41", "is more than clients.count=40"),
        (f"{PROJECTION} projection.population=700", "is more than projection.population=700"),
        (f"{PROJECTION} projection.per_round=7", "more than the projection has in a round"),
        ("projection.population=20", "more than the projection has in a round"),
        (f"{PROJECTION} dp.trust=central dp.bands=126", "more than the least gap"),
    ],
)
def test_what_cannot_be_projected_is_refused(run, settings, message):
    with pytest.raises(InputError, match=message):
        run(f"{SMALL} {settings}")


def test_no_real_client_or_server_takes_a_projection():
    overrides, model = f"{SMALL} {PROJECTION}", nn.Linear(1, 2)
    for build in (
        lambda: fl_dp.PrivateClient.from_overrides(overrides, model=model, data=[]),
        lambda: fl_dp.PrivateFedAvg.from_overrides(overrides, model=model),
        lambda: fl_dp.PrivacyMod(overrides),
        lambda: fl_dp.PrivateStrategy(overrides),
    ):
        with pytest.raises(InputError, match="less noise than its ε needs"):
            build()


def test_a_small_cohort_is_aborted_as_seldom_as_the_deployments():
    config = load_config(f"{SMALL} {PROJECTION} dp.trust=distributed clients.dropout=0.1")
    plan = make_plan(config, [1], [1] * 40, may_project=True)
    assert binom.cdf(plan.min_replies - 1, 8, 0.9) <= 0.01 < binom.cdf(plan.min_replies, 8, 0.9)
    assert plan.average_noise_std == pytest.approx(plan.projected.average_noise_std)


@pytest.mark.slow
def test_the_first_lines_say_whose_epsilon_the_rounds_show(run, capsys):
    run("model=linear rounds=1 dp.trust=central dp.target_epsilon=1 projection.population=5000")
    before_training = capsys.readouterr().out.partition("Round 1")[0]
    assert "the simulated model's own" in before_training
    assert "5,000 clients at ε server none, public 1\n" in before_training
