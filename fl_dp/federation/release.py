"""The one way in which anything leaves a client: pay, train, clip, noise.

`PrivateClient`, a real node, `PrivacyMod` and the service all call `release`. The fast engine alone
takes a cohort's `clipped` updates and noises their sum, which has the same distribution.
"""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from fl_dp.base.signals import dying_of_sigterm, raise_if_stopped, stoppable
from fl_dp.federation.protocol import (
    SPENT_FOR_GOOD,
    SPENT_FOR_NOW,
    WITHIN_BOUND,
    Reply,
    Request,
    Scalar,
)
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.ledger.history import Sender
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger
from fl_dp.privacy.ledger.values import BudgetExhausted
from fl_dp.privacy.mechanism import ClippedSum, clip_one, clipped_change, privatise, share_of
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Stream
from fl_dp.privacy.secure_sum.primitives import Words
from fl_dp.training.buffers import weights_first
from fl_dp.training.layout import Arrays, Layout

_log = logging.getLogger(__name__)

Packed = TypeVar("Packed")


@dataclass(frozen=True)
class ReleaseSpec:
    """What one request asks of a client. All of it is public."""

    plan: PrivacyPlan
    request: Request
    # The global model, as the server sent it.
    model: Arrays
    # The form of a reply, and the reply that adds nothing.
    layout: Layout
    unchanged: Arrays

    @property
    def bound(self) -> float | None:
        """The server's clipping bound, which a client follows only under adaptive clipping."""
        return self.request.clipping_norm if self.plan.dp.adaptive.enabled else None

    def flat_start(self) -> Tensor:
        return self.layout.flatten(self.unchanged)

    @classmethod
    def of_vector(cls, plan: PrivacyPlan, request: Request, model: Arrays) -> "ReleaseSpec":
        """For a query or a shared step, whose reply is one vector and no model."""
        zeros = [np.zeros(sum(plan.clipper.sizes))]
        return cls(plan, request, model, Layout.of_arrays(["sum"], zeros), zeros)


class Update(NamedTuple):
    """What training gives. It is private, unless DP-SGD has noised each of its steps."""

    # Flat, in the order of the spec's layout.
    values: Tensor
    # The reply's weight under `dp=none`. A private reply's is always 1.
    weight: int = 1


class Declined(BudgetExhausted):
    """Nothing was released or charged. `reason` follows from public facts, and may be sent."""

    reason = SPENT_FOR_GOOD


class Payer(Protocol):
    def pay_for(self, produce: Callable[[], Packed], spec: ReleaseSpec, examples: int) -> Packed:
        """Charge for `produce()` before it is returned, or raise `Declined`."""


def release(
    spec: ReleaseSpec,
    train: Callable[[], Update],
    stream: Callable[[], Stream],
    *,
    pack: Callable[[Reply], Packed],
    account: Payer | None = None,
    examples: int = 0,
    standby: Callable[[], Update] | None = None,
    start: Tensor | None = None,
    diagnostics: Diagnostics | None = None,
) -> Packed:
    """Charge for one release, train, clip the update and add the plan's noise.

    Args:
        spec: The plan, the request and the form of the reply.
        train: The only step that sees data. Under `dp_sgd` it clips and noises each of its own
            steps, by `noisy_gradient_sum`, and nothing is added to what it returns.
        stream: Gives the randomness for the noise.
        pack: Turns the reply into what the caller sends.
        account: The client's budget, if it has one.
        examples: How many the client holds, where the plan treats that as public.
        standby: Gives the update of a client whose data adds nothing, without seeing any data. Its
            reply is noised and packed first, and is sent if anything later fails, so nothing has
            to be computed in a process that the failure may have damaged. Without it a failure is
            raised, which only a simulation may allow.
        start: `spec.flat_start()`, if the caller has it already, on the device that trains.
        diagnostics: Gets the norm and the update before noise. They are outside the guarantee.

    Raises:
        Declined: The budget, or the target, does not allow this release.
    """
    if not spec.plan.covers_round(spec.request.round):
        raise Declined("dp.target_epsilon allows no further round.", lifetime=True)
    flat_start = spec.flat_start() if start is None else start

    def noised(source: Callable[[], Update], diagnostics: Diagnostics | None) -> Packed:
        return pack(_noised(spec, flat_start, source(), stream, diagnostics))

    def or_standby(standby: Callable[[], Update]) -> Packed:
        ready = noised(standby, None)
        with contained("Training failed, so this round's update is zero, with the usual noise."):
            return noised(train, diagnostics)
        return ready

    produce = partial(or_standby, standby) if standby else partial(noised, train, diagnostics)
    return produce() if account is None else account.pay_for(produce, spec, examples)


def _noised(
    spec: ReleaseSpec,
    start: Tensor,
    update: Update,
    stream: Callable[[], Stream],
    diagnostics: Diagnostics | None,
) -> Reply:
    plan = spec.plan
    metrics: dict[str, Scalar] = {}
    values: Tensor | Words
    if plan.mechanism.clips_examples:
        encoding = plan.encoding
        values = encoding.words(update.values.cpu().numpy()) if encoding else update.values
    else:
        trained = _before_clip(spec, start, update.values)
        result = (
            share_of(plan, start, trained, stream())
            if plan.encoding
            else privatise(plan, start, trained, stream(), spec.bound)
        )
        values = result.weights
        if plan.dp.adaptive.enabled:
            metrics[WITHIN_BOUND] = bool(result.clipped.within_bound[0])
        if diagnostics is not None:
            diagnostics.observe(result.clipped)
            diagnostics.add_signal(result.signal)
    if not isinstance(values, Tensor):
        return Reply([values], 1, metrics)
    weight = 1 if plan.private else update.weight
    return Reply(spec.layout.with_values(spec.unchanged, values), weight, metrics)


def clipped(spec: ReleaseSpec, start: Tensor, update: Update) -> ClippedSum:
    """Clip as `release` does, for an engine that noises a whole cohort's sum. It is private."""
    values = _before_clip(spec, start, update.values)
    return clip_one(spec.plan, start, values, update.weight, spec.bound)


def change_before_noise(spec: ReleaseSpec, start: Tensor, values: Tensor) -> Tensor:
    """What `release` would add to `start`, but for the noise. It is private."""
    return clipped_change(spec.plan, start, _before_clip(spec, start, values), spec.bound)


def _before_clip(spec: ReleaseSpec, start: Tensor, values: Tensor) -> Tensor:
    return weights_first(spec.plan, spec.layout, start, values, spec.bound)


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


# Paying


def client_budget(plan: PrivacyPlan) -> Budget | None:
    """The budget that each client enforces, if any. Under central trust the server caps ε."""
    max_epsilon = None if plan.server_adds_noise else plan.budget.max_epsilon
    if max_epsilon is None and plan.budget.max_releases is None:
        return None
    return Budget(max_epsilon, plan.budget.max_releases, plan.delta)


def standalone_budget(plan: PrivacyPlan) -> Budget | None:
    """The same and the target, for a client whose server may not follow the plan."""
    budget = client_budget(plan)
    if plan.targeted_releases is None:
        return budget
    return replace(budget or Budget(), targeted_releases=plan.targeted_releases)


@dataclass(frozen=True)
class Account:
    """A client's ledger, and how a repeated request is answered."""

    ledger: ReleaseLedger
    # Whether releases are stored, to be sent again. A simulation recomputes them.
    remembers: bool = True
    # The ledger epoch, where the node sets it. Otherwise it follows `budget.period_rounds`.
    epoch: str | None = None
    # Whether the same request and seed always give the same update.
    recomputes: bool = True
    # Whether a release is packed as bytes, and not as a `Reply`.
    raw: bool = False
    # Who asks, if more is known of that than the request says.
    sender: Sender | None = None

    def pay_for(self, produce: Callable[[], Any], spec: ReleaseSpec, examples: int) -> Any:
        """`produce()` if the budget allows, or the earlier release for the same request."""
        # A share sent into a second sum would let the server take the difference of the two.
        if not self.remembers or spec.plan.trust.needs_secure_sum:
            self.charge(spec, examples)
            return produce()
        price = self._price(spec, examples)
        with self._declining(spec.plan):
            if self.raw:
                return self.ledger.release(price, produce)
            return _decoded(self.ledger.release(price, lambda: _encoded(produce(), spec)), spec)

    def charge(self, spec: ReleaseSpec, examples: int) -> None:
        """Pay for a release that is not stored, or raise `Declined`."""
        plan = spec.plan
        repeats = self.recomputes and not (plan.dp.secure_rng or plan.trust.needs_secure_sum)
        with self._declining(plan):
            self.ledger.charge(self._price(spec, examples), replayable=repeats)

    def _price(self, spec: ReleaseSpec, examples: int) -> Charge:
        plan, request = spec.plan, spec.request
        epoch = self.epoch or plan.ledger_epoch(request.round)
        name = request.digest(plan.digest, spec.model)
        kind = "update" if request.step is None else "step"
        kind = plan.query[1].purpose if plan.query else kind
        sender = self.sender or Sender(request.run)
        return Charge(name, plan.ledger_loss(examples), plan.unit, epoch, kind, sender)

    @contextmanager
    def _declining(self, plan: PrivacyPlan) -> Iterator[None]:
        try:
            yield
        except BudgetExhausted as refusal:
            declined = Declined(str(refusal), refusal.lifetime)
            if not refusal.lifetime and (plan.budget.period_rounds or self.epoch) is not None:
                declined.reason = SPENT_FOR_NOW
            raise declined from None


def _encoded(reply: Reply, spec: ReleaseSpec) -> bytes:
    """Serialise a reply for the ledger, without the frozen tensors, which the request holds."""
    stored = io.BytesIO()
    header = np.array([reply.weight, reply.metrics.get(WITHIN_BOUND, -1)], np.int64)
    np.savez(stored, header, *spec.layout.released_of(reply.arrays))
    return stored.getvalue()


def _decoded(stored: bytes, spec: ReleaseSpec) -> Reply:
    header, *arrays = np.load(io.BytesIO(stored)).values()
    # A stored release may also hold every tensor.
    if len(arrays) < len(spec.unchanged):
        arrays = spec.layout.with_values(spec.unchanged, spec.layout.released().flatten(arrays))
    weight, within_bound = header.tolist()
    return Reply(arrays, weight, {} if within_bound < 0 else {WITHIN_BOUND: bool(within_bound)})
