"""Local DP for single values: a budget that a device enforces on itself, and randomised response.

It imports only the standard library.
"""

import io
import json
import math
import operator
import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from fl_dp.base.errors import InputError
from fl_dp.privacy.ledger.store import (
    State,
    Store,
    StoreOwner,
    checked_count,
    checked_key,
    checked_number,
)

KIND = "values"
Output = TypeVar("Output")

# Beyond this, e^ε overflows. Using less ε than was asked for is safe.
_LARGEST_EPSILON = 700.0
_WEIGHT = 2**64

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


class BudgetExhausted(RuntimeError):
    """Raised when a release would pass a cap. Nothing was released or charged.

    Args:
        message: Which cap was reached.
        lifetime: True when no later epoch can help. It is kept as an attribute.
    """

    def __init__(self, message: str = "The budget is spent.", lifetime: bool = False) -> None:
        super().__init__(message)
        self.lifetime = lifetime


class ClientLedger(StoreOwner):
    """Randomises each distinct value once an epoch, and caps how many values there are.

    A repeated value gets its remembered output for free, so that an observer cannot average the
    noise away. An epoch costs at most `epsilon_per_value` times `max_distinct_values`. That ε does
    not hide when a value repeats or changes. Use it as a context manager, or call `close`.

    Args:
        epsilon_per_value: The ε that each new value is charged.
        max_distinct_values: How many new values an epoch allows. This and the ε may differ from
            a file's earlier ones: they apply from then on, and never lower what was spent.
        epoch_id: The current epoch. Opening a file with a new one rotates it.
        device_key: Secret bytes, which seal the ledger and hide the values in it.
        path: A file to keep it in, which threads and processes may share. By default, memory.

    Raises:
        ValueError: An argument is not valid, the epoch has ended, or the file is damaged, edited
            or sealed with another key.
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
        """Randomise a value, or repeat the output that it already has in this epoch.

        The charge is on disk before `randomise` runs, and pays for that one call. If the call
        raises or the process dies, the charge stays and a retry is charged again. Other users of
        the ledger wait meanwhile, so those who race on one value share one charge.

        Args:
            cell: The true value, as an integer such as the number of its bin.
            randomise: A function of the cell that is `epsilon_per_value`-DP, such as a
                `RandomisedResponse`. It may return plain values, NumPy's, or collections of them.

        Returns:
            The output to send.

        Raises:
            BudgetExhausted: The value is new, and the epoch has reached its cap.
            TypeError: `cell` is not an integer, or the output cannot be stored.
            ValueError: `randomise` is a `RandomisedResponse` with a greater ε than is charged.
        """
        cell = _checked_cell(cell)
        self._check_randomiser(randomise)
        store, name = self._store, hex(cell)
        with store.lock:
            with store.transaction() as state:
                if (remembered := store.recall(name)) is not None:
                    return _decoded(remembered)
                self._charge(state)
                store.keep_lock()
            epoch, output = state.epoch, None
            try:
                output = _encoded(randomise(cell))
            finally:
                # Also after a failure, since this transaction is what gives up the lock.
                with store.transaction() as state:
                    # The randomiser itself may have used the ledger.
                    if output and state.epoch == epoch and store.recall(name) is None:
                        store.remember(state, name, output)
            return _decoded(output)

    def spent(self) -> float:
        """Return the ε charged in this epoch."""
        return spending(self._store.state())[0]

    def remaining(self) -> int:
        """Return how many new values this epoch still allows."""
        return max(0, self._cap - self._store.state().epoch_charges)

    def lifetime_spent(self) -> float:
        """Return the ε charged over all epochs."""
        return spending(self._store.state())[1]

    def rotate(self, new_epoch_id: str | int) -> None:
        """Begin a new epoch: drop the remembered outputs, and restore the cap.

        Args:
            new_epoch_id: The new epoch. The current id changes nothing.

        Raises:
            ValueError: That epoch has been used before.
        """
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
    """Return the ε of a `ClientLedger`'s current epoch, and of all its epochs."""
    lifetime = Fraction(state.account["lifetime"])
    return float(lifetime - Fraction(state.account["before_epoch"])), float(lifetime)


@dataclass(frozen=True)
class RandomisedResponse:
    """k-ary randomised response, which is pure ε-DP for one value out of k.

    Calling it with the true cell gives a cell to report, where the truth is e^ε times as likely as
    any other. It draws one integer from the operating system, so the odds are exact at any ε.

    Args:
        categories: k, at least 2. The cells are `range(categories)`.
        epsilon: The ε of one report, above 0.

    Raises:
        ValueError: An argument, or later a cell, is out of range.
    """

    categories: int
    epsilon: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "categories", checked_count(self.categories, "categories", 2))
        object.__setattr__(self, "epsilon", checked_number(self.epsilon, "epsilon"))
        if self._extra_weight() == 0:
            raise InputError(f"epsilon={self.epsilon} leaves nothing to estimate. Raise it.")

    def __call__(self, cell: int) -> int:
        cell = self._in_range(cell)
        draw = secrets.randbelow(self.categories * _WEIGHT + self._extra_weight())
        return draw // _WEIGHT if draw < self.categories * _WEIGHT else cell

    def estimate(self, reports: Iterable[int]) -> list[float]:
        """Estimate how the true cells are distributed.

        Args:
            reports: One report from each device.

        Returns:
            Each cell's share. The estimate is unbiased, so a share can be negative.

        Raises:
            ValueError: There are no reports, or one is out of range.
        """
        counts = Counter(map(self._in_range, reports))
        if not counts:
            raise InputError("There are no reports to estimate from. Give at least one.")
        total, other = counts.total(), _WEIGHT / self._extra_weight()
        return [
            counts[cell] / total + other * (self.categories * counts[cell] / total - 1)
            for cell in range(self.categories)
        ]

    def _extra_weight(self) -> int:
        """What the true cell weighs beyond the `_WEIGHT` of every cell, rounded down."""
        excess = math.nextafter(math.expm1(min(self.epsilon, _LARGEST_EPSILON)), 0)
        numerator, denominator = excess.as_integer_ratio()
        return numerator * _WEIGHT // denominator

    def _in_range(self, cell: int) -> int:
        cell = _checked_cell(cell)
        if not 0 <= cell < self.categories:
            raise InputError(f"A cell must be from 0 to {self.categories - 1}. Check `categories`.")
        return cell


def _checked_cell(cell: Any) -> int:
    try:
        return int(operator.index(cell))
    except TypeError:
        # The value is private, so the message gives only its type.
        raise TypeError(
            f"A cell must be an integer, not {type(cell).__name__}. Put the value in a bin first."
        ) from None


def _epoch_name(epoch_id: str | int) -> str:
    if not isinstance(epoch_id, str | Integral):
        raise InputError(f"An epoch id must be a string or an integer, not {epoch_id!r}.")
    return str(epoch_id)


# Remembered outputs, as JSON that keeps their exact types


def _encoded(output: Any) -> bytes:
    return json.dumps(_tagged(output), separators=(",", ":")).encode()


def _decoded(stored: bytes) -> Any:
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
