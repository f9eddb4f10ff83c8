"""A client's release: charged before it is made, and noised whatever fails.

A node, the mod and the service each make a whole reply from public values and noise alone, before
they touch any data. If anything fails after that, this standby is sent, so nothing has to be
computed in a process that the failure may have damaged or left without memory.
"""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fl_dp.base.signals import dying_of_sigterm, raise_if_stopped, stoppable
from fl_dp.federation.protocol import (
    SPENT_FOR_GOOD,
    SPENT_FOR_NOW,
    WITHIN_BOUND,
    Reply,
    Request,
    declined,
)
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger
from fl_dp.privacy.ledger.values import BudgetExhausted
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.layout import Arrays

_log = logging.getLogger(__name__)

Release = TypeVar("Release")


def release_or(standby: Release, release: Callable[[], Release]) -> Release:
    """`release()`, which holds every step that sees data, or `standby` if it raises anything."""
    with contained("Training failed, so this round's update is zero, with the usual noise."):
        return release()
    return standby


@contextmanager
def contained(consequence: str) -> Iterator[None]:
    """Log any failure and go on. Only a real signal gets through, since no data can cause that."""
    with dying_of_sigterm(), stoppable():
        try:
            yield
        except BaseException:
            raise_if_stopped()
            # Even the error's text is the user's code.
            with suppress(BaseException):
                _log.exception(consequence)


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
