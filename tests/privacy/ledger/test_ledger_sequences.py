"""Any sequence of report, rotate and reopen agrees with a plain model of the rules."""

import math
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from fl_dp import BudgetExhausted, ClientLedger
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger

CAP = 2
MAX_EPSILON = 12
NUMBERS = st.integers(0, 3)
EPOCHS = st.sampled_from("abcdef")


class Model(RuleBasedStateMachine):
    def __init__(self, epoch):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "ledger")
        self.epoch, self.past, self.memo, self.count, self.charges = epoch, set(), {}, 0, []

    def move_to(self, epoch):
        if epoch != self.epoch:
            self.past.add(self.epoch)
            self.epoch, self.memo, self.count = epoch, {}, 0

    def teardown(self):
        self.ledger.close()
        self.folder.cleanup()


class ValueMachine(Model):
    def __init__(self):
        super().__init__("a")
        self.reopen(1.0)

    @rule(epsilon=st.sampled_from([0.0, 0.1, 3.0]))
    def reopen(self, epsilon):
        self.ledger = ClientLedger(epsilon, CAP, self.epoch, b"key", self.path)

    @rule(epoch=EPOCHS, by_reopening=st.booleans())
    def rotate(self, epoch, by_reopening):
        with pytest.raises(ValueError) if epoch in self.past else nullcontext():
            if by_reopening:
                ClientLedger(1, CAP, epoch, b"key", self.path).close()
            else:
                self.ledger.rotate(epoch)
            self.move_to(epoch)

    @rule(cell=NUMBERS, fails=st.booleans())
    def report(self, cell, fails):
        def randomise(cell):
            self.count += 1
            self.charges.append(self.ledger.epsilon_per_value)
            if fails:
                raise OSError
            return len(self.charges)

        if cell in self.memo:
            assert self.ledger.report(cell, pytest.fail) == self.memo[cell]
            return
        error = BudgetExhausted if self.count == CAP else OSError if fails else None
        with pytest.raises(error) if error else nullcontext():
            self.memo[cell] = self.ledger.report(cell, randomise)

    @invariant()
    def every_randomisation_is_paid_for(self):
        assert self.ledger.remaining() == CAP - self.count >= 0
        assert self.ledger.lifetime_spent() == math.fsum(self.charges)
        assert self.ledger.spent() == math.fsum(self.charges[len(self.charges) - self.count :])


class ReleaseMachine(Model):
    def __init__(self):
        super().__init__(None)
        self.reopen()

    @rule()
    def reopen(self):
        self.ledger = ReleaseLedger.open(self.path, Budget(MAX_EPSILON, CAP))

    @rule(number=NUMBERS, epoch=st.none() | EPOCHS, mu_squared=st.sampled_from([0, 0.5, 2]))
    def release(self, number, epoch, mu_squared):
        epoch = epoch or self.epoch or "a"
        charge = Charge(str(number), PrivacyLoss(mu_squared), "client", epoch)
        if epoch == self.epoch and number in self.memo:
            assert self.ledger.release(charge, pytest.fail) == self.memo[number]
            return
        too_dear = PrivacyLoss(sum(self.charges) + mu_squared).epsilon(1e-5) > MAX_EPSILON
        spent = too_dear or (epoch == self.epoch and self.count == CAP)
        error = ValueError if epoch in self.past else BudgetExhausted if spent else None
        if error:
            with pytest.raises(error):
                self.ledger.release(charge, pytest.fail)
            return
        self.move_to(epoch)
        self.count += 1
        self.charges.append(mu_squared)
        self.memo[number] = self.ledger.release(charge, lambda: b"%d" % len(self.charges))

    @invariant()
    def every_release_is_paid_for(self):
        assert self.ledger.lifetime() == PrivacyLoss(sum(self.charges))
        assert self.ledger.lifetime().epsilon(1e-5) <= MAX_EPSILON


TestValues, TestReleases = ValueMachine.TestCase, ReleaseMachine.TestCase
TestValues.settings = TestReleases.settings = settings(
    max_examples=30,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
