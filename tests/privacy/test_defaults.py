"""What someone gets who sets nothing: secret noise, enough of it for ε=8, and a δ to suit."""

import numpy as np
import pytest
import torch
from experiments.runs.run_cases import interrupt_after, resume, start
from federation.parts import classifier, labelled
from flower.app.flower_app import Nodes, adding, app_with, context_of, record, request
from privacy.plans import gaussian_epsilon, plan_for
from torch import nn
from torch.utils.data import TensorDataset

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.privacy.planning import make_plan

FEW = "clients.count=6 clients.per_round=2 rounds=6"
DEFAULT = "dp.noise_multiplier=null dp.secure_rng=true"


def just_below_8(epsilon):
    return 7.95 < epsilon <= 8


@pytest.mark.slow
def test_a_run_on_zeros_does_not_give_the_noise_of_the_real_one(default_run):
    """Nobody has the last feature, so its weights hold nothing but noise."""
    model, labels = nn.Linear(12, 2), torch.arange(5) % 2
    real = torch.randn(8, 5, 12) * (torch.arange(12) < 11)
    test = TensorDataset(real[0], labels)
    first, second = (
        default_run(
            "dp.target_epsilon=1 rounds=4",
            model=model,
            train_data={f"c{n}": TensorDataset(x, labels) for n, x in enumerate(inputs)},
            test_data=test,
        )
        for inputs in (real, torch.zeros_like(real))
    )
    stored = [torch.load(each.folder / "model.pt")["weight"][:, -1] for each in (first, second)]
    assert (stored[0] != stored[1]).all()
    assert not first.seeded_noise


@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_second_client_has_the_noise_of_the_first_only_if_it_is_seeded(mechanism, seeded):
    def release():
        overrides = f"dp={mechanism}" + " dp.secure_rng=false" * seeded
        client = fl_dp.PrivateClient.from_overrides(overrides, model=classifier(), data=labelled(8))
        return client.fit(client.get_parameters({}), {"round": 1})[0][0]

    same = release() == release()
    assert same.all() if seeded else same.mean() < 0.1


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "dp.clip_scope=per_layer",
        "dp=post_training_gaussian",
        "dp=dp_sgd train.batch_size=10",
        "dp=dp_sgd train.batch_size=10 dp.calibrate=per_client",
        "dp.trust=distributed",
        "dp.trust=central",
        "dp.trust=central dp.adaptive.enabled=true",
        "dp.trust=central dp.bands=3",
        "dp.trust=central dp.correlation=blt",
    ],
)
def test_unset_noise_is_that_for_8_against_the_public(settings):
    plan = make_plan(load_config(f"{FEW} {settings}"), (10, 4), [20, 20, 20, 40, 40, 40])
    assert just_below_8(plan.planned().public.epsilon)
    assert plan.dp.secure_rng


def test_with_dropout_it_allows_for_the_fewest_replies_that_are_likely():
    plan = make_plan(load_config("clients.count=400 clients.dropout=0.3"), (10,), [1] * 400)
    assert plan.noise > make_plan(load_config("clients.count=400"), (10,), [1] * 400).noise
    assert plan.planned().public.epsilon <= 8


def test_the_adversary_can_be_chosen_without_a_target():
    plan = make_plan(load_config(f"{FEW} dp.target_adversary=server"), (10,), [1] * 6)
    assert just_below_8(gaussian_epsilon(2 * 2**0.5 / plan.noise))


def test_a_lone_client_and_its_strategy_agree_on_it():
    strategy = fl_dp.PrivateFedAvg.from_overrides(FEW, model=nn.Linear(2000, 3))
    client = fl_dp.PrivateClient.from_overrides(
        f"{FEW} train.lr=0", model=nn.Linear(2000, 3), data=labelled(4, shape=(2000,))
    )
    start = client.get_parameters({})
    noise = np.std(client.fit(start, {"round": 1})[0][0] - start[0])
    assert noise == pytest.approx(strategy.plan.noise, rel=0.06)
    assert just_below_8(strategy.plan.planned().public.epsilon)


@pytest.mark.parametrize("counted", ["", "clients.count=2 clients.per_round=2"])
def test_a_mod_takes_it_against_the_server(counted):
    overrides = f"rounds=3 clients.per_round=2 report=false {counted}"
    app, zeros = app_with(overrides, adding(0)), np.zeros(6000, np.float32)
    first, second = (
        app(request({"w": zeros}), context_of(1)).content["arrays"]["w"].numpy() for _ in range(2)
    )
    assert (first == second).mean() < 0.01
    assert gaussian_epsilon(2 * 3**0.5 / first.std()) == pytest.approx(8, rel=0.08)

    strategy = fl_dp.PrivateStrategy(overrides)
    strategy.start(Nodes([app, app]), record(w=zeros), num_rounds=3)
    assert just_below_8(strategy.privacy["server"]["epsilon"])


def test_laplace_noise_has_no_default():
    with pytest.raises(InputError, match=r"Set dp\.laplace_scale, or dp\.target_epsilon"):
        make_plan(load_config("dp=update_laplace"), (10,), [1] * 6)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("settings", ["", "dp=dp_sgd", "dp=dp_sgd dp.calibrate=per_client"])
def test_it_limits_nothing_so_a_run_goes_on_with_the_same_noise(settings, tmp_path):
    first = start(tmp_path, f"{DEFAULT} rounds=3 {settings}")
    assert just_below_8(first.privacy["public"]["epsilon"])
    longer = resume(tmp_path, "rounds=9")
    assert (longer.status, longer.rounds_completed) == ("finished", 9)
    assert longer.noise_multiplier == first.noise_multiplier
    assert longer.privacy["public"]["epsilon"] > 10


def test_a_broken_run_with_defaults_ends_on_its_planned_epsilon(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        start(tmp_path, f"{DEFAULT} rounds=6", on_round=interrupt_after(2))
    result = resume(tmp_path)
    assert [row["round"] for row in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert just_below_8(result.privacy["public"]["epsilon"])


@pytest.mark.parametrize(
    ("units", "delta"), [(10, 1e-5), (99_999, 1e-5), (100_000, 1e-6), (200_000, 1e-6)]
)
def test_delta_stays_below_one_over_the_units(units, delta):
    clients = plan_for([1] * units, per_round=2)
    examples = plan_for([units - 4, 4], mechanism="dp_sgd", noise_multiplier=4)
    assert clients.planned().public.delta == examples.planned().public.delta == delta


def test_delta_follows_a_population_that_is_only_planned_for():
    planned = make_plan(load_config("clients.count=100000000"), (10,), None)
    projection = load_config("projection.population=3000000 dp.trust=central")
    simulated = make_plan(projection, (10,), [1] * 8, may_project=True)
    assert (planned.delta, simulated.projected.delta) == (1e-9, 1e-7)


def test_a_delta_that_is_given_is_kept():
    assert plan_for([1] * 200_000, per_round=2, delta=1e-5).planned().public.delta == 1e-5


@pytest.mark.parametrize("settings", ["dp.trust=central", "dp=dp_sgd"])
def test_the_relation_does_not_claim_to_hide_the_number_of_units(settings):
    """The divisor and the rate follow that number, and so does the noise on the model."""
    planned = make_plan(load_config(settings), (10,), [50] * 8).planned()
    assert planned.public.relation == "zero_out"
