"""A client's budget for model updates, on the same storage as `ClientLedger`."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from fl_dp.base.errors import InputError
from fl_dp.privacy.accounting import PrivacyLoss, SampledSteps
from fl_dp.privacy.filters import Spending
from fl_dp.privacy.guarantee import SAMPLED_UNITS, Unit
from fl_dp.privacy.ledger.store import State, Store, StoreOwner, checked_count, checked_number
from fl_dp.privacy.ledger.values import BudgetExhausted

KIND = "releases"
# A simulation has no secret to keep, so a snapshot's HMACs detect damage only.
_SIMULATION_KEY = b"simulation"


@dataclass(frozen=True)
class Budget:
    """A lifetime cap on ε at `delta`, and a cap on new releases in one epoch. None is no cap."""

    max_epsilon: float | None = None
    max_releases: int | None = None
    delta: float = 1e-5
    # A lifetime cap on releases, which keeps a target. It is not stored.
    targeted_releases: int | None = None

    def __post_init__(self) -> None:
        if self.max_epsilon is not None:
            epsilon = checked_number(self.max_epsilon, "budget.max_epsilon")
            object.__setattr__(self, "max_epsilon", epsilon)
        if self.max_releases is not None:
            releases = checked_count(self.max_releases, "budget.max_releases")
            object.__setattr__(self, "max_releases", releases)
        object.__setattr__(self, "delta", checked_number(self.delta, "delta", below=1))


@dataclass(frozen=True)
class Charge:
    """The price of one release. `request` is a digest of public facts only."""

    request: str
    loss: PrivacyLoss
    unit: str
    epoch: str = "0"

    def __post_init__(self) -> None:
        if not (isinstance(self.request, str) and self.request and isinstance(self.epoch, str)):
            raise ValueError("A charge needs a request and an epoch, both as strings.")
        if self.unit not in get_args(Unit):
            raise ValueError(f"A charge's unit is 'client' or 'example', not {self.unit!r}.")


class ReleaseLedger(StoreOwner):
    """Checks and charges before a release leaves the client. A refusal changes nothing."""

    def __init__(self, store: Store, budget: Budget) -> None:
        self._store, self._budget = store, budget

    @classmethod
    def open(cls, path: Path, budget: Budget, key: bytes | None = None) -> Self:
        """A durable ledger, created if absent. With no key, a random one is kept in PATH.key."""
        return cls(Store.on_disk(Path(path), key, _first_state(budget)), budget)

    @classmethod
    def in_memory(cls, budget: Budget, snapshot: bytes | None = None) -> Self:
        """A ledger for simulation: a new one, or the one that gave `snapshot`."""
        try:
            image = None if snapshot is None else zlib.decompress(snapshot)
        except zlib.error:
            raise InputError(
                "A client's saved ledger is damaged. Resume from an intact checkpoint."
            ) from None
        return cls(Store.in_memory(_SIMULATION_KEY, _first_state(budget), image), budget)

    def snapshot(self) -> bytes:
        """The whole ledger, for `in_memory`. That of a durable ledger does not load there."""
        return zlib.compress(self._store.image(), level=1)

    def __reduce__(self) -> tuple[Any, ...]:
        """A simulated client can be copied, with what it has spent."""
        return ReleaseLedger.in_memory, (self._budget, self.snapshot())

    def release(self, charge: Charge, produce: Callable[[], bytes]) -> bytes:
        """The bytes remembered for the request, or else `produce()`, charged and stored.

        If `produce` raises, nothing was released and nothing is charged, so the caller must not
        let a failure that depends on private data show. Of several callers that race on one
        request, all get the bytes of the first to finish.
        """
        name = f"stored/{charge.request}"
        with self._store.transaction() as state:
            if (remembered := self._recall(state, charge, name)) is not None:
                return remembered
            self._check_budget(state, charge)
        released = produce()
        if not isinstance(released, bytes):
            raise TypeError(f"A release must be bytes, not {type(released).__name__}.")
        with self._store.transaction() as state:
            if (remembered := self._recall(state, charge, name)) is not None:
                return remembered
            self._spend(state, charge)
            self._store.remember(state, name, released)
        return released

    def charge(self, charge: Charge, *, replayable: bool) -> None:
        """Check and charge, and store no release.

        `replayable` promises that a repeat recomputes identical bytes, which makes it free. Only
        the latest request is ever replayed, so only that is kept.
        """
        # At another loss the bytes cannot be the same, whatever the request says.
        name = f"recomputed/{charge.request}/{json.dumps(_plain(charge.loss))}"
        with self._store.transaction() as state:
            # Older ledgers kept an entry for every request.
            has_entry = self._recall(state, charge, name) is not None
            is_latest = charge.epoch == state.epoch and state.account.get("replayable") == name
            if replayable and (has_entry or is_latest):
                return
            self._spend(state, charge)
            state.account["replayable"] = name if replayable else None

    def lifetime(self) -> PrivacyLoss:
        return _spent(self._store.state()).total

    def _recall(self, state: State, charge: Charge, name: str) -> bytes | None:
        """What this epoch remembers under `name`, once the charge is known to fit the ledger."""
        if (unit := state.account["unit"]) not in (None, charge.unit):
            raise ValueError(
                f"This ledger counts ε for one {unit}, which cannot be added to ε for one "
                f"{charge.unit}. Keep the mechanism's unit, or give it a ledger of its own."
            )
        self._store.check_epoch(state, charge.epoch)
        return self._store.recall(name) if charge.epoch == state.epoch else None

    def _check_budget(self, state: State, charge: Charge) -> None:
        budget = self._budget
        if budget.max_epsilon is not None:
            epsilon = _epsilon(_spent(state).after(charge.loss), budget, charge.unit)
            if not epsilon <= budget.max_epsilon:
                raise BudgetExhausted(
                    f"This release would bring the lifetime ε to {epsilon:.6g} at "
                    f"δ={budget.delta:g}, above budget.max_epsilon={budget.max_epsilon:g}.",
                    lifetime=True,
                )
        if budget.targeted_releases is not None and state.charges >= budget.targeted_releases:
            raise BudgetExhausted(
                f"dp.target_epsilon allows {budget.targeted_releases} releases.", lifetime=True
            )
        used = state.epoch_charges if charge.epoch == state.epoch else 0
        if budget.max_releases is not None and used >= budget.max_releases:
            raise BudgetExhausted(
                f"Epoch {charge.epoch!r} has reached budget.max_releases={budget.max_releases}.",
                lifetime=budget.max_releases == 0,
            )

    def _spend(self, state: State, charge: Charge) -> None:
        self._check_budget(state, charge)
        self._store.rotate(state, charge.epoch)
        state.count_charge()
        state.account = _account(self._budget, _spent(state).after(charge.loss), charge.unit)


def spending(state: State) -> tuple[float, Budget]:
    """A `ReleaseLedger`'s lifetime ε, as its last budget counts it, and that budget."""
    budget = Budget(**state.account["budget"])
    return _epsilon(_spent(state), budget, state.account["unit"]), budget


def _epsilon(spent: Spending, budget: Budget, unit: str | None) -> float:
    # A client earns nothing from being sampled, as the server knows whom it asked.
    return spent.epsilon(budget.max_epsilon, budget.delta, may_sample=unit in SAMPLED_UNITS)


def _spent(state: State) -> Spending:
    total = _loss(*state.account["loss"])
    if "filter" not in state.account:
        return Spending.of_total(total, state.charges)
    first, later_mu_squared = state.account["filter"]
    return Spending(total, first and _loss(*first), later_mu_squared)


def _loss(mu_squared: float, pure_epsilon: float, sampled: list[Any]) -> PrivacyLoss:
    return PrivacyLoss(mu_squared, pure_epsilon, tuple(SampledSteps(*part) for part in sampled))


def _plain(loss: PrivacyLoss) -> list[Any]:
    sampled = [[float(noise), float(rate), int(steps)] for noise, rate, steps in loss.sampled]
    return [float(loss.mu_squared), float(loss.pure_epsilon), sampled]


def _account(budget: Budget, spent: Spending, unit: str | None) -> dict[str, Any]:
    return {
        "budget": {key: getattr(budget, key) for key in ("max_epsilon", "max_releases", "delta")},
        "loss": _plain(spent.total),
        "filter": [spent.first and _plain(spent.first), spent.later_mu_squared],
        "unit": unit,
    }


def _first_state(budget: Budget) -> State:
    return State(KIND, None, _account(budget, Spending(), None))
