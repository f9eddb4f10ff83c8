"""A query is clipped, noised, charged and summed alike on every engine and on real nodes."""

import json
import math
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from federation.parts import play
from federation.ray.memory_grid import MemoryGrid
from flower.nodes.conftest import network  # noqa: F401
from flower.nodes.test_own_work import changed

from fl_dp import PrivacyLoss, PrivateFedAvg
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError, RunError
from fl_dp.data.examples import Examples, Partition
from fl_dp.federation.engines.base import ClientStates, SimulatedClients
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.engines.ray.engine import GridEngine
from fl_dp.federation.loop import ask_query
from fl_dp.federation.updates import query_update
from fl_dp.flower.nodes.engine import DeployedEngine
from fl_dp.flower.nodes.examples import DeployedRecipe, Form, network_for_node
from fl_dp.flower.nodes.roster import Roster
from fl_dp.privacy.planning import make_plan
from fl_dp.privacy.query import Query
from fl_dp.privacy.randomness import SecureStream

CLIENTS, ROWS, WIDTH = 4, 40, 20
FORM = Form((WIDTH,), "classification", ("0", "1"))
ENGINES = ["inprocess", "batched", "parallel", "flower", "nodes"]
WAYS = ["dp.trust=local", "dp.trust=distributed", "dp.trust=central", "dp=dp_sgd"]
POLICY = {
    "trust": ["local", "distributed", "central"],
    "statistics": ["class_counts", "input_sums"],
    "min_noise": 1e-4,
    "max_epsilon": 1e12,
}
COUNTS = Query("class_counts", 2, 1.0, 2.0)


def inputs():
    return torch.randn(CLIENTS * ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def federation(network):  # noqa: F811
    @contextmanager
    def opened(engine, settings, *queries, rows=None, **policy):
        """Yields the strategy, and a function that asks one of `queries` by its index."""
        rows = Examples(inputs() if rows is None else rows, torch.arange(CLIENTS * ROWS) % 4 // 3)
        config = load_config(
            f"model=linear rounds=2 clients.count={CLIENTS} clients.per_round={CLIENTS} "
            f"clients.sampling=cyclic dp.noise_multiplier=1 train.batch_size=10 {settings}"
        )
        config = replace(config, engine=engine if engine in ENGINES[:3] else "inprocess")
        model, _ = network_for_node(config, FORM, "classification")
        plan = make_plan(config, model.layout.sizes, [ROWS] * CLIENTS).with_queries(queries)
        recipe = DeployedRecipe(config, plan, model, form=FORM)
        strategy = PrivateFedAvg(plan, config.server, model.layout, model.initial)
        places = np.arange(len(rows) + 1)
        clients = SimulatedClients(recipe, rows, Partition(places[:-1], places[::ROWS]))
        strategy.states = ClientStates()
        with open_engine(clients) as strategy.engine:
            if engine == "flower":
                strategy.engine = GridEngine(grid := MemoryGrid(CLIENTS))
                grid.clients = clients
            if engine == "nodes":
                strategy.nodes = (
                    net := network(CLIENTS, mechanisms=[config.dp.mechanism], **POLICY | policy)
                ).nodes
                for node, x, y in zip(
                    net.nodes, *(p.split(ROWS) for p in vars(rows).values()), strict=True
                ):
                    np.savez(node.folder / "data.npz", x=x.numpy(), y=y.numpy())
                strategy.engine = DeployedEngine(Roster(net, 0.01, net.get_node_ids()), recipe)
            yield strategy, lambda *a: ask_query(strategy, strategy.engine, strategy.states, *a)

    return opened


def mu_squared(strategy):
    spent = strategy.plan.spent(strategy.log)
    return [each.loss and each.loss.mu_squared for each in (spent.server, spent.public)]


@pytest.mark.slow_except("inprocess-*", "*-dp.trust=local")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_sum_is_of_clipped_units_and_has_the_stated_noise_and_cost(federation, engine, way):
    sums, wide = Query("input_sums", WIDTH, 3.0, 1e-3), Query("class_counts", 4000, 0.5, 2.0)
    rows = inputs()
    rows[0] *= 1e6
    with federation(engine, way, wide, sums, rows=rows) as (strategy, ask):
        noisy, costs = ask(0), mu_squared(strategy)
        exact = ask(1)
    units = rows if "dp_sgd" in way else rows.view(CLIENTS, ROWS, WIDTH).sum(1)
    clipped = units * (3 / units.norm(dim=1, keepdim=True)).clamp(max=1)
    torch.testing.assert_close(exact.total.float(), clipped.sum(0), rtol=0, atol=0.05)
    noises, server, public = {
        "dp.trust=local": (CLIENTS, 1, 0.25 / CLIENTS),
        "dp.trust=distributed": (1, 0.25, 0.25),
        "dp.trust=central": (1, None, 0.25),
        "dp=dp_sgd": (CLIENTS, 0.25, 0.25),
    }[way]
    assert noisy.noise_std == pytest.approx(math.sqrt(noises))
    assert noisy.total[2:].std() == pytest.approx(noisy.noise_std, rel=0.06)
    assert costs == [server and pytest.approx(server), pytest.approx(public)]
    if engine == "nodes":
        assert [node.spent()[0] for node in strategy.nodes] == [2] * CLIENTS


@pytest.mark.parametrize(
    "way", [*WAYS, "dp.trust=central clients.sampling=poisson clients.per_round=2"]
)
def test_the_cost_adds_to_that_of_training_as_planned_and_outlasts_a_checkpoint(federation, way):
    with federation("inprocess", f"dp.secure_rng=false {way}", COUNTS) as (strategy, ask):
        play(strategy, strategy.engine, 1)
        ask(0)
        play(strategy, strategy.engine, 2)
    plan, state = strategy.plan, strategy.state()
    training = plan.spent(replace(strategy.log, queries={})).public
    query = plan.for_query(0).spent(strategy.log.queries[0]).public
    together = (training.loss + query.loss).epsilon(plan.delta)
    assert training.epsilon < together == pytest.approx(strategy.privacy["public"]["epsilon"])
    assert plan.planned().as_json() == strategy.privacy
    assert plan.spent(strategy.log).public.risk()["advantage"] > training.risk()["advantage"]
    with federation("inprocess", f"dp.secure_rng=false {way}", COUNTS) as (resumed, ask):
        resumed.restore(state)
        assert resumed.privacy == strategy.privacy
        with pytest.raises(RunError, match="released only once"):
            ask(0)


def test_a_query_leaves_the_model_and_a_seeded_runs_noise_as_they_are(federation):
    def trained(*queries):
        with federation("inprocess", "dp.secure_rng=false", *queries) as (strategy, ask):
            answers = [ask(index).total for index in range(len(queries))]
            play(strategy, strategy.engine)
        return strategy.weights, answers

    weights, (first, second) = trained(COUNTS, COUNTS)
    assert torch.equal(weights, trained()[0]) and (first != second).all()


@pytest.mark.parametrize("engine", ["inprocess", "nodes"])
def test_a_client_declines_a_query_that_its_budget_cannot_pay(federation, engine):
    cap = PrivacyLoss(1.5).epsilon(1e-5)
    settings = f"budget.max_epsilon={cap}" * (engine != "nodes")
    with federation(engine, settings, COUNTS, COUNTS, max_epsilon=cap) as (strategy, ask):
        assert ask(0) is not None and ask(1) is None
    assert mu_squared(strategy)[0] == pytest.approx(1)


def test_a_trusted_server_keeps_queries_and_rounds_together_within_its_cap(federation):
    settings = f"dp.trust=central budget.max_epsilon={PrivacyLoss(1.1).epsilon(1e-5)}"
    with federation("inprocess", settings, COUNTS, Query("class_counts", 2, 1.0, 1.0)) as (s, ask):
        assert ask(0) is not None and ask(1) is None and s.begin_round(1) is None


def test_too_few_shares_give_no_answer(federation):
    with federation("flower", "dp.trust=distributed", COUNTS) as (strategy, ask):
        assert ask(0, lambda current: current.cohort[1:]) is None
    assert mu_squared(strategy) == [0, 0]


@pytest.mark.slow
def test_a_node_holds_a_query_to_its_policy(federation):
    with federation("nodes", "", COUNTS, min_noise=0.5) as (strategy, ask):
        ask(0)
    node = strategy.nodes[0]
    (query,) = json.loads(node.asked[-1].content["fitins.config"]["terms"])["queries"]
    for change, cause in [
        ({"noise": 0.1}, "min_noise=0.5"),
        ({"noise": 0}, "query.noise"),
        ({"size": 2**30}, "query.size"),
        ({"statistic": "os.system"}, "no statistic"),
        ({"noise": 3.0}, "another release"),
    ]:
        reply = node.answer(changed(node.asked[-1], {"queries": [query | change]}))
        assert cause in reply.error.reason
    assert "no query 1" in node.answer(changed(node.asked[-1], query=1)).error.reason
    assert node.spent()[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", [WAYS[0], WAYS[-1]])
def test_a_statistic_that_fails_on_a_node_gives_noise_alone_and_is_charged(federation, way):
    with federation("nodes", way, Query("input_sums", 3000, 1.0, 1.0)) as (strategy, ask):
        assert ask(0).total.std() == pytest.approx(2, rel=0.08)
    assert [node.spent()[0] for node in strategy.nodes] == [1] * CLIENTS


def test_an_example_with_several_labels_does_not_count_as_several(federation):
    with federation("inprocess", "dp=dp_sgd", COUNTS) as (strategy, _):
        spec = strategy.begin_query(0).spec
    with pytest.raises(RunError, match="one row of 2 values for each example"):
        query_update(spec, Examples(torch.ones(3, WIDTH), torch.zeros(3, 5)), SecureStream)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("dp.target_epsilon=3", "all spent on training"),
        ("dp=update_laplace dp.laplace_scale=1", "Gaussian"),
    ],
)
def test_a_plan_that_cannot_account_for_a_query_refuses_it(settings, cause):
    with pytest.raises(InputError, match=cause):
        make_plan(load_config(settings), [3], [5] * 4).with_queries([COUNTS])


def test_a_node_answers_no_query_unless_its_policy_lists_the_statistic(federation):
    with federation("nodes", "", COUNTS, statistics=None) as (strategy, ask):
        assert ask(0) is None
    assert "class_counts is against the policy" in strategy.nodes[0].sent[-1].error.reason
    assert strategy.nodes[0].spent()[0] == 0


@pytest.mark.parametrize("engine", ["inprocess", "nodes"])
def test_a_query_that_is_too_dear_leaves_the_clients_to_train(federation, engine):
    settings, dear = "budget.max_epsilon=20" * (engine != "nodes"), replace(COUNTS, noise=0.1)
    with federation(engine, settings, dear, max_epsilon=20) as (strategy, ask):
        assert ask(0) is None
        assert len(play(strategy, strategy.engine, 1, strategy.states)[0].replied) == CLIENTS
    assert engine != "nodes" or not strategy.engine._roster.spent


def test_a_query_that_is_cut_short_is_charged(federation):
    def interrupt(message):
        raise KeyboardInterrupt

    with federation("nodes", "", COUNTS, COUNTS) as (strategy, ask):
        strategy.nodes[-1].behave = interrupt
        with pytest.raises(KeyboardInterrupt):
            ask(0)
    assert strategy.privacy["server"]["epsilon"] == pytest.approx(strategy.nodes[0].spent()[1])
    strategy.begin_query(1)
    with pytest.raises(RunError, match="A query is open"):
        strategy.begin_round(1)
