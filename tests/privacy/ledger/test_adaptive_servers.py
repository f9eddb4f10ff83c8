"""A server that picks each release's parameters after seeing the earlier ones."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from fl_dp import BudgetExhausted
from fl_dp.privacy import accounting
from fl_dp.privacy.accounting import PrivacyLoss, least_noise
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger, spending

CAP, DELTA = 3.0, 1e-5
gaussian = PrivacyLoss.gaussian


def accepted(losses, unit):
    """How many of `losses` a new ledger pays for."""
    with ReleaseLedger.in_memory(Budget(CAP, delta=DELTA)) as ledger:
        for number, loss in enumerate(losses):
            try:
                ledger.charge(Charge(str(number), loss, unit), replayable=False)
            except BudgetExhausted:
                return number
    return len(losses)


def greediest(first, kind, unit):
    """The second release of that kind with the least noise that the ledger accepts, if any."""
    low, high = 0.2, 200.0
    for _ in range(13):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if accepted([first, kind(middle)], unit) == 2 else (middle, high)
    return kind(high) if accepted([first, kind(high)], unit) == 2 else None


def deltas_of(loss, epsilons):
    """Each at any real ε. A pure loss is that of randomised response."""
    if loss.pure_epsilon:
        outcomes = np.array([1, -1]) * loss.pure_epsilon
        return -np.expm1(np.minimum(epsilons[:, None] - outcomes, 0)) @ expit(outcomes)
    return np.array([*map(accounting._distribution(loss).get_delta_for_epsilon, epsilons.tolist())])


def true_delta(noise, rate, seconds):
    """At the cap, when the server sees one Gaussian step and then picks the worst of `seconds`."""
    seen = np.linspace(-7 * noise, 1 + 8 * noise, 1500)
    absent = norm.pdf(seen, 0, noise)
    present = (1 - rate) * absent + rate * norm.pdf(seen, 1, noise)
    left = CAP - np.log(present / absent)
    return np.max([deltas_of(loss, left) for loss in seconds], axis=0) @ present / present.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "rate", "unit", "kinds"),
    [
        (0.9, 0.1, "example", [gaussian, lambda z: gaussian(z, 0.01), lambda z: gaussian(z, 0.1)]),
        (2.5, 1.0, "example", [gaussian, lambda z: gaussian(z, 0.003)]),
        (2.0, 1.0, "client", [gaussian, lambda b: PrivacyLoss(pure_epsilon=2 / b)]),
    ],
)
def test_the_cap_holds_against_the_best_second_choice(noise, rate, unit, kinds):
    first = gaussian(noise, rate)
    by_fixed_account = [
        kind(least_noise(lambda z, kind=kind: (first + kind(z)).epsilon(DELTA), CAP))
        for kind in kinds
    ]
    assert true_delta(noise, rate, by_fixed_account) > 1.05 * DELTA
    seconds = [second for kind in kinds if (second := greediest(first, kind, unit))]
    repeats = accepted([first] * 200, unit) - 1
    seconds += [first.times(repeats)] if repeats else []
    assert true_delta(noise, rate, seconds) <= DELTA


@pytest.mark.parametrize(
    ("loss", "unit"),
    [
        (gaussian(2.0, 0.1, 10), "example"),
        (gaussian(9.0, 1.0, 3), "example"),
        (gaussian(7.0), "client"),
        (PrivacyLoss(pure_epsilon=0.25), "client"),
    ],
)
def test_a_server_that_keeps_its_parameters_gets_the_exact_account(loss, unit):
    count = accepted([loss] * 100, unit)
    assert loss.times(count).epsilon(DELTA) <= CAP < loss.times(count + 1).epsilon(DELTA)


@pytest.mark.slow
def test_a_later_run_with_other_parameters_gets_most_of_the_cap():
    first, later = gaussian(2.0, 0.1, 10), gaussian(1.7, 0.05, 20)
    count = accepted([first] + [later] * 100, "example") - 1
    assert 0.75 * CAP < (first + later.times(count)).epsilon(DELTA) < CAP


def test_pure_releases_before_any_gaussian_only_lower_the_cap():
    pure, loss = PrivacyLoss(pure_epsilon=1.0), gaussian(7.0)
    count = accepted([pure] + [loss] * 100, "client") - 1
    assert loss.times(count).epsilon(DELTA) <= CAP - 1 < loss.times(count + 1).epsilon(DELTA)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("name", "unit", "stated", "another"),
    [
        ("repeated", "example", 2.01008537, gaussian(1.5, 0.1, 10)),
        ("adapted", "example", 1.84246541, gaussian(8.0)),
        ("mixed", "client", 1.69936957, gaussian(8.0)),
    ],
)
def test_ledgers_of_0_1_open_with_all_that_they_spent(tmp_path, name, unit, stated, another):
    fixture = Path(__file__).parents[2] / f"fixtures/ledger_{name}_v0.1.sqlite"
    with ReleaseLedger.open(shutil.copy(fixture, tmp_path), Budget(CAP), b"fixture") as ledger:
        before, (epsilon, _) = ledger.lifetime(), spending(ledger._store.state())
        # Changed parameters go through the Rényi filter, which counts more.
        assert stated <= epsilon < (CAP if name == "adapted" else 1.000001 * stated)
        ledger.charge(Charge("new", another, unit), replayable=False)
        assert ledger.lifetime() == before + another
        assert spending(ledger._store.state())[0] > epsilon
