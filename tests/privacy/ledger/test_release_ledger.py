import math
import os
import zlib

import pytest

from fl_dp import BudgetExhausted
from fl_dp.base.errors import InputError
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger

ONE = PrivacyLoss(mu_squared=1.0)


def charge(request, loss=ONE, unit="client", epoch="0"):
    return Charge(request, loss, unit, epoch)


def noise():
    return os.urandom(64)


def never():
    pytest.fail("A release was produced without a charge.")


@pytest.fixture(params=["memory", "disk"])
def reopen(request, tmp_path):
    """Each call closes the ledger, and opens it again under the caps given."""
    opened = []

    def reopen(**caps):
        snapshot = None
        if opened:
            snapshot = opened[0].snapshot()
            opened.pop().close()
        if request.param == "disk":
            opened.append(ReleaseLedger.open(tmp_path / "ledger", Budget(**caps)))
        else:
            opened.append(ReleaseLedger.in_memory(Budget(**caps), snapshot))
        return opened[0]

    yield reopen
    opened.pop().close()


def test_a_repeated_request_is_free_even_at_the_cap_and_after_a_restart(reopen):
    first = reopen(max_releases=1).release(charge("a"), noise)
    ledger = reopen(max_releases=1)
    with pytest.raises(BudgetExhausted, match="max_releases=1") as refusal:
        ledger.release(charge("b"), never)
    assert not refusal.value.lifetime
    assert (ledger.release(charge("a"), never), ledger.lifetime()) == (first, ONE)


def test_gaussian_charges_compose_in_mu_squared_up_to_the_exact_cap(reopen):
    cap = PrivacyLoss(mu_squared=4.0).epsilon(1e-5)
    assert cap == pytest.approx(9.997, abs=1e-3)
    ledger = reopen(max_epsilon=math.nextafter(cap, 0))
    for request in "abc":
        ledger.release(charge(request), noise)
    with pytest.raises(BudgetExhausted, match="max_epsilon") as refusal:
        ledger.release(charge("d", epoch="1"), never)
    assert refusal.value.lifetime
    reopen(max_epsilon=cap).release(charge("d"), noise)
    assert reopen().lifetime() == PrivacyLoss(mu_squared=4.0)


def test_the_lifetime_cap_is_named_when_both_are_reached(reopen):
    ledger = reopen(max_epsilon=5, max_releases=1)
    ledger.charge(charge("a"), replayable=False)
    with pytest.raises(BudgetExhausted) as refusal:
        ledger.charge(charge("b"), replayable=False)
    assert refusal.value.lifetime


def test_every_kind_of_loss_is_kept_exactly(reopen):
    losses = [PrivacyLoss(0.1, 0.7), PrivacyLoss.gaussian(1.1, 0.01, 30), PrivacyLoss()] * 2
    for loss in losses:
        reopen().charge(charge("a", loss), replayable=False)
    assert reopen().lifetime() == sum(losses, PrivacyLoss())


def test_a_release_with_no_guarantee_is_refused_under_a_cap_and_never_forgotten(reopen):
    unbounded = charge("a", PrivacyLoss(mu_squared=math.inf))
    with pytest.raises(BudgetExhausted):
        reopen(max_epsilon=1e300).release(unbounded, never)
    reopen().release(unbounded, noise)
    with pytest.raises(BudgetExhausted):
        reopen(max_epsilon=1e300).release(charge("b", PrivacyLoss()), never)


def test_a_release_with_no_loss_still_counts(reopen):
    ledger = reopen(max_releases=1)
    ledger.release(charge("a", PrivacyLoss()), bytes)
    assert ledger.release(charge("a", PrivacyLoss()), never) == b""
    with pytest.raises(BudgetExhausted):
        ledger.release(charge("b", PrivacyLoss()), never)


def test_a_new_epoch_drops_releases_and_an_old_one_is_refused(reopen):
    first = reopen(max_releases=1).release(charge("a", epoch="1"), noise)
    ledger = reopen(max_releases=1)
    assert ledger.release(charge("a", epoch="0"), noise) != first
    assert first not in zlib.decompress(ledger.snapshot())
    with pytest.raises(ValueError, match="already used epoch '1'"):
        reopen().release(charge("a", epoch="1"), never)
    assert reopen().lifetime() == ONE + ONE


def test_a_refused_request_does_not_rotate(reopen):
    ledger = reopen(max_epsilon=5)
    first = ledger.release(charge("a"), noise)
    with pytest.raises(BudgetExhausted):
        ledger.charge(charge("b", epoch="1"), replayable=True)
    assert ledger.release(charge("a"), never) == first


def test_only_a_true_replay_is_free(reopen):
    for _ in range(2):
        reopen(max_releases=1).charge(charge("a"), replayable=True)
    ledger = reopen()
    assert ledger.lifetime().mu_squared == 1
    ledger.charge(charge("a"), replayable=False)
    ledger.release(charge("a"), noise)
    ledger.charge(charge("a", ONE + ONE), replayable=True)
    assert ledger.lifetime().mu_squared == 5
    ledger.charge(charge("b"), replayable=False)
    ledger.charge(charge("b"), replayable=True)
    assert ledger.lifetime().mu_squared == 7


def test_units_never_mix(reopen):
    reopen().release(charge("a"), noise)
    with pytest.raises(ValueError, match="one example"):
        reopen().release(charge("b", unit="example", epoch="1"), never)


def test_a_stricter_budget_refunds_nothing(reopen):
    first = reopen().release(charge("a"), noise)
    ledger = reopen(max_epsilon=0.1, delta=1e-3)
    assert (ledger.release(charge("a"), never), ledger.lifetime()) == (first, ONE)
    with pytest.raises(BudgetExhausted):
        ledger.release(charge("b", PrivacyLoss()), never)


def test_a_failure_to_produce_releases_nothing_and_is_free(reopen):
    ledger = reopen(max_releases=1)
    with pytest.raises(ZeroDivisionError):
        ledger.release(charge("a"), lambda: 1 / 0)
    with pytest.raises(TypeError, match="must be bytes"):
        ledger.release(charge("a"), str)
    assert ledger.lifetime() == PrivacyLoss()


def test_others_may_spend_while_one_trains_and_it_is_checked_again(tmp_path):
    def opened():
        return ReleaseLedger.open(tmp_path / "ledger", Budget(max_releases=2))

    with opened() as slow, opened() as quick:

        def overtaken_by(request):
            return lambda: quick.release(charge(request), lambda: b"quick") + b" then slow"

        assert slow.release(charge("a"), overtaken_by("a")) == b"quick"
        with pytest.raises(BudgetExhausted):
            slow.release(charge("b"), overtaken_by("c"))
        assert slow.lifetime() == ONE + ONE


@pytest.mark.parametrize("name", ["max_epsilon", "max_releases", "delta"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1, "1", True])
def test_a_bad_budget_is_refused(name, value):
    with pytest.raises(InputError, match=name):
        Budget(**{name: value})


def test_a_bad_delta_or_charge_is_refused():
    with pytest.raises(InputError, match="below 1"):
        Budget(delta=1)
    for fields in ({"request": ""}, {"unit": "user"}, {"epoch": 1}):
        with pytest.raises(ValueError, match="charge"):
            charge(**{"request": "a"} | fields)


def test_a_damaged_snapshot_is_refused():
    with ReleaseLedger.in_memory(Budget()) as ledger:
        ledger.charge(charge("a"), replayable=True)
        snapshot = ledger.snapshot()
    edited = zlib.decompress(snapshot).replace(b'"loss": [1.0', b'"loss": [0.0')
    for damaged in (b"", snapshot[:-9], *map(zlib.compress, (b"", b"text", edited))):
        with pytest.raises(InputError, match="ledger"):
            ReleaseLedger.in_memory(Budget(), damaged)


def test_a_simulated_ledger_does_not_grow_with_its_releases():
    with ReleaseLedger.in_memory(Budget(max_epsilon=1e6)) as ledger:
        sizes = []
        for request in range(200):
            ledger.charge(charge(str(request)), replayable=True)
            sizes.append(len(ledger.snapshot()))
    assert max(sizes) < 1.1 * sizes[0]
