"""A client's budget: no release is made before the ledger has charged for it."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fl_dp.core.protocol import (
    SPENT_FOR_GOOD,
    SPENT_FOR_NOW,
    WITHIN_BOUND,
    Reply,
    Request,
    declined,
)
from fl_dp.learning.layout import Arrays
from fl_dp.ledger.releases import Budget, Charge, ReleaseLedger
from fl_dp.ledger.values import BudgetExhausted
from fl_dp.privacy.plan import PrivacyPlan


def client_budget(plan: PrivacyPlan) -> Budget | None:
    """What each client enforces, if anything. Under central trust the server caps ε."""
    max_epsilon = None if plan.server_adds_noise else plan.budget.max_epsilon
    if max_epsilon is None and plan.budget.max_releases is None:
        return None
    return Budget(max_epsilon, plan.budget.max_releases, plan.delta)


def standalone_budget(plan: PrivacyPlan) -> Budget | None:
    """For a client under a server that may not follow the plan, so that it keeps its target too."""
    budget = client_budget(plan)
    if plan.targeted_releases is None:
        return budget
    return replace(budget or Budget(), targeted_releases=plan.targeted_releases)


@dataclass(frozen=True)
class Account:
    ledger: ReleaseLedger
    # Whether releases are stored, to be sent again. A simulation recomputes them.
    remembers: bool = True
    # The ledger epoch, where the node sets it. Otherwise it follows `budget.period_rounds`.
    epoch: str | None = None
    # Whether the same request and seed always give the same update.
    recomputes: bool = True

    def pay_for(
        self,
        produce: Callable[[], Reply],
        plan: PrivacyPlan,
        request: Request,
        start: Arrays,
        examples: int,
    ) -> Reply:
        """`produce()` if the budget allows, the earlier reply to the same request, or a refusal."""
        period = plan.budget.period_rounds
        epoch = self.epoch or plan.ledger_epoch(request.round)
        charge = Charge(
            request.digest(plan.digest, start), plan.ledger_loss(examples), plan.unit, epoch
        )
        # A share sent into a second sum would let the server take the difference of the two.
        is_share = plan.trust.needs_secure_sum
        try:
            if self.remembers and not is_share:
                return _decoded(self.ledger.release(charge, lambda: _encoded(produce())))
            repeats = self.recomputes and not (plan.dp.secure_rng or is_share)
            self.ledger.charge(charge, replayable=repeats)
        except BudgetExhausted as refusal:
            renews = not refusal.lifetime and (period is not None or self.epoch is not None)
            return declined(SPENT_FOR_NOW if renews else SPENT_FOR_GOOD)
        return produce()


def _encoded(reply: Reply) -> bytes:
    stored = io.BytesIO()
    header = np.array([reply.weight, reply.metrics.get(WITHIN_BOUND, -1)], np.int64)
    np.savez(stored, header, *reply.arrays)
    return stored.getvalue()


def _decoded(stored: bytes) -> Reply:
    header, *arrays = np.load(io.BytesIO(stored)).values()
    weight, within_bound = header.tolist()
    return Reply(arrays, weight, {} if within_bound < 0 else {WITHIN_BOUND: bool(within_bound)})
