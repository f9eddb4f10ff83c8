"""A budget that a device enforces on itself. Imports only the standard library."""

import io
import json
import os
import sys
from collections.abc import Callable
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from fl_dp.base.errors import InputError
from fl_dp.privacy.ledger.randomised_response import RandomisedResponse
from fl_dp.privacy.ledger.store import (
    State,
    Store,
    StoreOwner,
    checked_cell,
    checked_count,
    checked_key,
    checked_number,
)

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Each type's way to JSON and back.
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    type(None): (lambda _: None, lambda _: None),
    bool: (bool, bool),
    int: (hex, lambda text: int(text, 16)),
    float: (float.hex, float.fromhex),
    str: (str, str),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
}
_READERS = {kind.__name__: read for kind, (_, read) in _SCALARS.items()}


def encode(output: Any) -> bytes:
    return json.dumps(_tagged(output), separators=(",", ":")).encode()


def decode(stored: bytes) -> Any:
    return _untagged(json.loads(stored))


def _tagged(value: Any) -> list[Any]:
    # By exact type: a subclass would come back as its base.
    kind = type(value)
    if kind in _SCALARS:
        return [kind.__name__, _SCALARS[kind][0](value)]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_tagged(item) for item in value]]
    if kind is dict:
        return ["dict", [_tagged(pair) for pair in value.items()]]
    # A NumPy value exists only if the caller has imported NumPy.
    np = sys.modules.get("numpy")
    if np and (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return ["ndarray" if kind is np.ndarray else "npscalar", file.getvalue().hex()]
    raise TypeError(
        f"The ledger cannot remember an output of type {kind.__name__}; the report was charged. "
        "Have the randomiser return None, bool, int, float, str, bytes, NumPy numbers or arrays, "
        "or lists, tuples, sets and dicts of these."
    )


def _untagged(tagged: list[Any]) -> Any:
    tag, content = tagged
    if tag in _READERS:
        return _READERS[tag](content)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_untagged, content))
    if tag == "dict":
        return dict(map(_untagged, content))
    import numpy as np

    array = np.load(io.BytesIO(bytes.fromhex(content)), allow_pickle=False)
    return array if tag == "ndarray" else array[()]


KIND = "values"
Output = TypeVar("Output")


class BudgetExhausted(RuntimeError):
    """A release would pass a cap. `lifetime` is True when no later epoch can help."""

    def __init__(self, message: str = "The budget is spent.", lifetime: bool = False) -> None:
        super().__init__(message)
        self.lifetime = lifetime


class ClientLedger(StoreOwner):
    """Randomises each distinct value once an epoch, and caps how many there are.

    With `path` it is durable, and threads and processes may share it. Opening it with a new
    `epoch_id` rotates. Another ε or cap applies from then on, and never lowers what was spent.
    """

    def __init__(
        self,
        epsilon_per_value: float,
        max_distinct_values: int,
        epoch_id: str | int,
        device_key: bytes,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self._epsilon = checked_number(epsilon_per_value, "epsilon_per_value")
        self._cap = checked_count(max_distinct_values, "max_distinct_values")
        key = checked_key(device_key, "device_key")
        account = {"lifetime": "0", "before_epoch": "0", **self._policy()}
        first = State(KIND, _epoch_name(epoch_id), account)
        if path is None:
            self._store = Store.in_memory(key, first)
            return
        self._store = Store.on_disk(Path(path), key, first)
        try:
            self.rotate(epoch_id)
        except BaseException:
            self.close()
            raise

    @property
    def epsilon_per_value(self) -> float:
        return self._epsilon

    @property
    def max_distinct_values(self) -> int:
        return self._cap

    @property
    def epoch_id(self) -> str:
        return str(self._store.state().epoch)

    def report(self, cell: int, randomise: Callable[[int], Output]) -> Output:
        """The output remembered for `cell`, or else `randomise(cell)`, charged and remembered.

        The charge is on disk before `randomise` runs, and pays for that one call. If the call
        raises or the process dies, the charge stays and a retry is charged again. Other users of
        the ledger wait meanwhile, so those who race on one value share one charge.
        """
        cell = checked_cell(cell)
        self._check_randomiser(randomise)
        store, name = self._store, hex(cell)
        with store.lock:
            with store.transaction() as state:
                if (remembered := store.recall(name)) is not None:
                    return decode(remembered)
                self._charge(state)
                store.keep_lock()
            epoch, output = state.epoch, None
            try:
                output = encode(randomise(cell))
            finally:
                # Also after a failure, since this transaction is what gives up the lock.
                with store.transaction() as state:
                    # The randomiser itself may have used the ledger.
                    if output and state.epoch == epoch and store.recall(name) is None:
                        store.remember(state, name, output)
            return decode(output)

    def spent(self) -> float:
        """The ε charged in this epoch."""
        return spending(self._store.state())[0]

    def remaining(self) -> int:
        """How many new values this epoch still allows."""
        return max(0, self._cap - self._store.state().epoch_charges)

    def lifetime_spent(self) -> float:
        """The ε charged over all epochs."""
        return spending(self._store.state())[1]

    def rotate(self, new_epoch_id: str | int) -> None:
        """Drop the remembered outputs and restore the cap. The current id is a no-op."""
        epoch = _epoch_name(new_epoch_id)
        with self._store.transaction() as state:
            if epoch != state.epoch:
                self._store.rotate(state, epoch)
                state.account["before_epoch"] = state.account["lifetime"]

    def memo_digest(self) -> str:
        """Verify the remembered table, and return its HMAC. It links reports: never send it."""
        return self._store.memo_digest()

    def __repr__(self) -> str:
        return f"ClientLedger(epsilon_per_value={self._epsilon}, max_distinct_values={self._cap})"

    def _policy(self) -> dict[str, float]:
        return {"epsilon_per_value": self._epsilon, "max_distinct_values": self._cap}

    def _check_randomiser(self, randomise: object) -> None:
        if not callable(randomise):
            raise TypeError("randomise must be a function of the cell.")
        if isinstance(randomise, RandomisedResponse) and randomise.epsilon > self._epsilon:
            raise InputError(
                f"The randomiser spends ε={randomise.epsilon}, but epsilon_per_value charges "
                f"only {self._epsilon}. Give both the same ε."
            )

    def _charge(self, state: State) -> None:
        if state.epoch_charges >= self._cap:
            raise BudgetExhausted(
                f"Epoch {state.epoch!r} has reached max_distinct_values={self._cap}. "
                "A new value must wait for the next epoch."
            )
        state.count_charge()
        # A fraction is exact, where a running float could round charges away.
        lifetime = Fraction(state.account["lifetime"]) + Fraction(self._epsilon)
        state.account.update(self._policy(), lifetime=str(lifetime))


def spending(state: State) -> tuple[float, float]:
    """The ε of a `ClientLedger`'s current epoch, and of all its epochs."""
    lifetime = Fraction(state.account["lifetime"])
    return float(lifetime - Fraction(state.account["before_epoch"])), float(lifetime)


def _epoch_name(epoch_id: str | int) -> str:
    if not isinstance(epoch_id, str | Integral):
        raise InputError(f"An epoch id must be a string or an integer, not {epoch_id!r}.")
    return str(epoch_id)
