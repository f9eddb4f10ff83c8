"""A user's `ArrayRecord`, as the tensors that a plan releases."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from fl_dp.errors import InputError
from fl_dp.learning.layout import VARIANCE, Arrays, Layout

_log = logging.getLogger(__name__)

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Form:
    """The names, shapes and types of the server's arrays. Every reply has just these."""

    layout: Layout
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, names: Sequence[str], arrays: Arrays, freeze: Sequence[str]) -> "Form":
        for name, array in zip(names, arrays, strict=True):
            # Flower turns bfloat16 into raw bytes, which would pass for a constant.
            if array.dtype.kind not in "biufc" or not array.dtype.isnative:
                raise InputError(
                    f"The array {name!r} holds {array.dtype}. Send only NumPy's own kinds of "
                    "number, such as float32, in the machine's byte order."
                )
        return cls(Layout.of_arrays(names, arrays, freeze), tuple(a.dtype for a in arrays))

    def typed(self, arrays: Arrays) -> Arrays:
        with np.errstate(over="ignore"):
            return [a.astype(t, copy=False) for a, t in zip(arrays, self.dtypes, strict=True)]

    def record(self, arrays: Arrays) -> ArrayRecord:
        typed = zip(self.layout.names, self.typed(arrays), strict=True)
        return ArrayRecord({name: Array(np.asarray(array, order="C")) for name, array in typed})

    def exactly(self, record: ArrayRecord) -> Arrays:
        """The arrays of a `record` that has this very form."""
        if set(record) != set(self.layout.names):
            raise InputError("its arrays have other names than the model's.")
        arrays = [record[name].numpy() for name in self.layout.names]
        for name, array, *form in zip(
            self.layout.names, arrays, self.layout.shapes, self.dtypes, strict=True
        ):
            if [array.shape, array.dtype] != form:
                raise InputError(f"its array {name!r} has another shape or type than the model's.")
        return arrays

    def named(self, record: ArrayRecord) -> dict[str, NDArray]:
        """The arrays of a handler's `record`, which may have been made from a plain list."""
        places = [str(place) for place in range(len(record))]
        if set(record) == set(places) != set(self.layout.names):
            return self.placed([record[place].numpy() for place in places])
        known = {name: record[name].numpy() for name in self.layout.names if name in record}
        missing = [slot.name for slot in self.layout.slots if slot.name not in known]
        if missing and (unknown := [name for name in record if name not in known]):
            _log.warning(
                "The handler's reply lacks %s, which count as unchanged. It has %s, which the "
                "model lacks. Check their names.",
                _some(missing),
                _some(unknown),
            )
        return known

    def placed(self, arrays: Arrays) -> dict[str, NDArray]:
        """A list in the model's order. Only shapes can tell which arrays a short one leaves out."""
        names, shapes = self.layout.names, self.layout.shapes
        if len(arrays) >= len(names):
            return dict(zip(names, arrays, strict=False))
        given = [array.shape for array in arrays]
        # FedBN leaves out each BatchNorm, or its statistics and counter.
        ends = [slot.entries[0] + 1 for slot in self.layout.slots if slot.statistic == VARIANCE]
        for count in (5, 3):
            local = {end - back for end in ends for back in range(count)}
            kept = [place for place in range(len(names)) if place not in local]
            if [shapes[place] for place in kept] == given:
                return {names[place]: array for place, array in zip(kept, arrays, strict=True)}
        earliest = _earliest_places(given, shapes)
        latest = [len(names) - 1 - place for place in _earliest_places(given[::-1], shapes[::-1])]
        if len(earliest) < len(given) or earliest != latest[::-1]:
            raise InputError(
                f"The handler returned {len(arrays)} arrays for the model's {len(names)}, and "
                "their shapes do not tell which they are. Return them all, in the order received."
            )
        return {names[place]: array for place, array in zip(earliest, arrays, strict=True)}

    def trained(self, returned: Mapping[str, NDArray], start: Arrays) -> Arrays:
        """`start`, with the released tensors that a handler `returned`, in the server's types."""
        merged = list(start)
        slots = [slot for slot in self.layout.slots if slot.name in returned]
        if not slots:
            names = _some([slot.name for slot in self.layout.slots])
            raise InputError(f"The handler's reply has none of the model's arrays: {names}.")
        for slot in slots:
            (entry,), array = slot.entries, returned[slot.name]
            if array.shape != slot.shape or array.dtype.kind not in "biuf":
                raise InputError(
                    f"The handler's array {slot.name!r} holds {array.dtype} of shape "
                    f"{array.shape}, and must hold numbers of shape {slot.shape}."
                )
            # A server's average can make a float of a counter, whose step would fill the bound.
            if array.shape or array.dtype.kind == "f":
                merged[entry] = array
        merged = self.typed(merged)
        if all(map(np.array_equal, merged, start)):
            _log.warning("The handler changed no weight, so this round's release teaches nothing.")
        return merged


def _earliest_places(part: Shapes, whole: Shapes) -> list[int]:
    """Where the shapes of `part` occur in `whole`, in order, as far as they do."""
    places: list[int] = []
    for place, shape in enumerate(whole):
        if len(places) < len(part) and shape == part[len(places)]:
            places.append(place)
    return places


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if names[4:] else "")
