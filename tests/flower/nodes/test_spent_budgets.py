"""How a deployed run ends when its nodes cannot pay."""

import pytest

from fl_dp.base.errors import RunError
from fl_dp.privacy.accounting import PrivacyLoss

SPENT = {"max_epsilon": 0.01}


def affording(releases, trust="local"):
    """A policy for so many releases at dp.noise_multiplier=2."""
    price = 1 if trust == "local" else 1 / 4
    return {"trust": [trust], "max_epsilon": PrivacyLoss((releases + 0.5) * price).epsilon(1e-5)}


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
@pytest.mark.parametrize(("releases", "rounds"), [(0, 1), (0, 9), (1, 2), (1, 9)])
def test_a_run_ends_in_the_round_that_nobody_can_pay_for(network, trust, releases, rounds):
    net = network(2, **affording(releases, trust))
    result = net.run(f"rounds={rounds} dp.trust={trust} dp.noise_multiplier=2")
    assert (result["status"], result["error"]) == ("budget_exhausted", None)
    assert net.replies() == [2] * releases + [0]
    assert net.nodes[0].spent() == (releases, net.nodes[1].spent()[1])


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("policy", "overrides"),
    [
        (SPENT, "clients.per_round=1 rounds=2"),
        (SPENT | {"mechanisms": ["dp_sgd"]}, "dp=dp_sgd dp.noise_multiplier=1 train.batch_size=40"),
        ({"max_releases": 1}, "rounds=5"),
        ({"max_releases": 1, "epoch_hours": 10**6}, "rounds=3"),
    ],
)
def test_so_it_does_with_any_cohort_or_kind_of_cap(network, policy, overrides):
    assert network(4, **policy).run(overrides)["status"] == "budget_exhausted"


def test_one_spent_node_ends_a_secure_sum_that_needs_all(network):
    net = network(3, trust=["distributed"])
    net.nodes[0].set_policy(trust=["distributed"], **SPENT)
    assert net.run("rounds=9 dp.trust=distributed")["status"] == "budget_exhausted"
    assert [node.spent()[0] for node in net.nodes] == [0, 1, 1]


@pytest.mark.parametrize("other", ["objects", "leaves"])
def test_spent_nodes_end_a_run_whose_other_nodes_are_lost(network, other):
    net = network(2, **affording(1))
    first, second = net.nodes

    def leave(message):
        second.online = False
        return second.answer(message)

    if other == "objects":
        second.set_policy(min_noise=5)
    else:
        second.behave = leave
    assert net.run("rounds=9 dp.noise_multiplier=2")["status"] == "budget_exhausted"
    assert net.replies()[1:] == [0] and first.spent()[0] == 1


def test_a_run_that_enough_nodes_can_pay_for_finishes(network):
    net = network(2)
    net.nodes[0].set_policy(**SPENT)
    for rounds in (3, 4):
        assert net.run(f"rounds={rounds} clients.per_round=1")["status"] == "finished"


def test_a_run_that_fails_for_another_cause_is_not_called_spent(network):
    net = network(2)
    net.nodes[0].set_policy(**SPENT)
    net.nodes[1].behave = lambda message: None
    with pytest.raises(RunError, match=r"nothing was learnt.*did not reply"):
        net.run("rounds=2")


def test_a_spent_run_stays_spent_when_resumed(network):
    net = network(2, **affording(1))
    net.run("rounds=9 dp.noise_multiplier=2")
    assert net.run(f"resume='{net.output}' rounds=9")["status"] == "budget_exhausted"
    assert net.replies() == [2, 0]
