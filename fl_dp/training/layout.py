"""Which of a model's tensors are released, and their place in one flat vector."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from fl_dp.base.errors import InputError

# Weights as Flower carries them: one array for each of a layout's names, in its order.
Arrays = list[NDArray[Any]]
# Each is the name of a released tensor, and one of its rows.
Rows = tuple[tuple[str, int], ...]
MEAN, VARIANCE = "running_mean", "running_var"


@dataclass(frozen=True)
class Slot:
    """One released tensor. A tied one has several entries, and is released once."""

    name: str
    shape: tuple[int, ...]
    entries: tuple[int, ...]
    is_buffer: bool
    # `MEAN` or `VARIANCE`, for a running statistic of a normalisation.
    statistic: str | None = None


@dataclass(frozen=True)
class Layout:
    """The arrays that stand for a model, and which of them are released.

    Every float that training can change is in a slot. All else keeps the server's values.
    """

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    slots: tuple[Slot, ...]
    # Embeddings' rows for padding. A model counts on their staying as they are, so noise must not
    # reach them.
    padding: Rows = ()

    @classmethod
    def of(
        cls, model: nn.Module, freeze: Sequence[str] = (), constants: Collection[str] = ()
    ) -> "Layout":
        """Lay out `model`. A tensor is frozen by `requires_grad`, or by a `freeze` pattern.

        The buffers of a layer whose parameters are all frozen are frozen with them, and so are
        `constants`.
        """
        state = model.state_dict(keep_vars=True)
        names = tuple(state)
        tied: dict[int, list[int]] = {}
        for entry, (name, tensor) in enumerate(state.items()):
            if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.is_sparse:
                raise InputError(f"model: {name} is not a real, dense tensor. Remove it.")
            tied.setdefault(id(tensor), []).append(entry)
        frozen = {id(state[name]) for pattern in freeze for name in matches(pattern, names)}
        frozen |= {id(p) for p in model.parameters() if not p.requires_grad}
        for layer in model.modules():
            own = [id(parameter) for parameter in layer.parameters(recurse=False)]
            if own and frozen.issuperset(own):
                frozen |= {id(buffer) for buffer in layer.buffers(recurse=False)}
        frozen |= {id(state[name]) for name in constants}
        # Those of a scripted layer are plain tensors.
        slots, parameters = [], set(map(id, model.parameters()))
        for entries in tied.values():
            name = names[entries[0]]
            tensor = state[name]
            if id(tensor) in frozen or not tensor.is_floating_point() or not tensor.numel():
                continue
            if not tensor.isfinite().all():
                raise InputError(
                    f"model: {name} holds NaN or infinity. If it is a constant, add it to "
                    "finetune.freeze."
                )
            is_buffer = id(tensor) not in parameters
            statistic = _statistic_named(name) if is_buffer else None
            slots.append(Slot(name, tuple(tensor.shape), tuple(entries), is_buffer, statistic))
        if all(slot.is_buffer for slot in slots):
            raise InputError("model has no parameter left to train. Check finetune.freeze.")
        shapes = tuple(tuple(tensor.shape) for tensor in state.values())
        rows = _padding_rows(model)
        padding = ((s.name, row) for s in slots if (row := rows.get(id(state[s.name]))) is not None)
        return cls(names, shapes, tuple(slots), tuple(padding))

    @classmethod
    def of_arrays(
        cls, names: Sequence[str], arrays: Arrays, freeze: Sequence[str] = ()
    ) -> "Layout":
        """Lay out weights without their module, where only names or shapes can show a buffer."""
        frozen = {name for pattern in freeze for name in matches(pattern, names)}
        slots = []
        for entry, (name, array) in enumerate(zip(names, arrays, strict=True)):
            if name in frozen or array.dtype.kind not in "fc" or not array.size:
                continue
            if array.dtype.char not in "efd" or not np.isfinite(array).all():
                raise InputError(
                    f"The array {name!r} is not of finite floats of up to 64 bits. If it is a "
                    "constant, add it to finetune.freeze."
                )
            statistic = _statistic_at(arrays, entry) if name.isdecimal() else _statistic_named(name)
            slots.append(Slot(name, array.shape, (entry,), bool(statistic), statistic))
        if all(slot.is_buffer for slot in slots):
            raise InputError(
                "The model has no array of floats left to train. Check the types of its arrays, "
                "and finetune.freeze."
            )
        return cls(tuple(names), tuple(array.shape for array in arrays), tuple(slots))

    def renamed(self, names: Sequence[str]) -> "Layout":
        new = dict(zip(self.names, names, strict=True))
        slots = tuple(replace(slot, name=new[slot.name]) for slot in self.slots)
        return Layout(tuple(names), self.shapes, slots, tuple((new[n], r) for n, r in self.padding))

    def without_buffers(self) -> "Layout":
        return replace(self, slots=tuple(slot for slot in self.slots if not slot.is_buffer))

    def released(self) -> "Layout":
        """Return the layout of arrays that hold each released tensor once, and nothing else."""
        slots = tuple(replace(slot, entries=(entry,)) for entry, slot in enumerate(self.slots))
        names, shapes = tuple(s.name for s in slots), tuple(s.shape for s in slots)
        return Layout(names, shapes, slots, self.padding)

    def released_of(self, arrays: Arrays) -> Arrays:
        return [arrays[slot.entries[0]] for slot in self.slots]

    def with_extra(self, size: int) -> "Layout":
        """Add one array, for the values that an algorithm sends beside its update."""
        if not size:
            return self
        extra = Slot("(extra)", (size,), (len(self.names),), is_buffer=False)
        names, shapes = (*self.names, extra.name), (*self.shapes, extra.shape)
        return Layout(names, shapes, (*self.slots, extra), self.padding)

    @cached_property
    def parameter_places(self) -> Tensor | slice:
        """Where the flat vector holds parameters, and not buffers."""
        if not any(slot.is_buffer for slot in self.slots):
            return slice(None)
        wanted = np.repeat([not slot.is_buffer for slot in self.slots], self.sizes)
        return torch.from_numpy(np.flatnonzero(wanted))

    def places_of(self, *statistics: str) -> Tensor:
        """Return where the flat vector holds such running statistics."""
        ends = np.cumsum(self.sizes).tolist()
        found = [
            torch.arange(end - size, end)
            for slot, size, end in zip(self.slots, self.sizes, ends, strict=True)
            if slot.statistic in statistics
        ]
        return torch.cat([torch.arange(0), *found])

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(slot.shape) for slot in self.slots)

    def fits(self, arrays: Arrays) -> bool:
        shaped = tuple(array.shape for array in arrays) == self.shapes
        return shaped and all(arrays[slot.entries[0]].dtype.kind == "f" for slot in self.slots)

    def flatten(self, arrays: Arrays, dtype: DTypeLike | None = None) -> Tensor:
        parts = [arrays[slot.entries[0]].ravel() for slot in self.slots]
        return torch.from_numpy(np.concatenate(parts, dtype=dtype))

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return a view of `vector` for each slot. Leading dimensions are kept."""
        parts = vector.split(self.sizes, dim=-1)
        return [
            part.view(vector.shape[:-1] + slot.shape)
            for part, slot in zip(parts, self.slots, strict=True)
        ]

    def gradients_in(self, vector: Tensor) -> list[Tensor]:
        """Split `vector`, and set the rows for padding to zero."""
        parts = self.split(vector)
        for name, row in self.padding:
            parts[[slot.name for slot in self.slots].index(name)][row] = 0
        return parts

    def with_values(self, arrays: Arrays, vector: Tensor) -> Arrays:
        """Return `arrays` with the released tensors of `vector`, but for rows of padding."""
        merged, values, start = list(arrays), vector.cpu().numpy(), 0
        for slot, size in zip(self.slots, self.sizes, strict=True):
            tensor = values[start : start + size].reshape(slot.shape)
            if rows := [row for name, row in self.padding if name == slot.name]:
                tensor = tensor.copy()
                tensor[rows] = arrays[slot.entries[0]][rows]
            for entry in slot.entries:
                merged[entry] = tensor
            start += size
        return merged

    def state_dict(self, arrays: Arrays) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in zip(self.names, arrays, strict=True)}


def is_finite(values: Tensor) -> bool:
    """Return whether a vector is finite. Its squared norm mostly tells, in a tenth of the time."""
    return math.isfinite(values @ values) or bool(values.isfinite().all())


def arrays_of(model: nn.Module) -> Arrays:
    return [tensor.cpu().numpy().copy() for tensor in model.state_dict().values()]


def kind_of(layer: nn.Module) -> Any:
    """Return the layer's class or, for a scripted layer of torch's, the class that it had."""
    is_scripted = isinstance(layer, torch.jit.ScriptModule)
    return getattr(nn, str(layer.original_name), nn.Module) if is_scripted else type(layer)


def _statistic_named(name: str) -> str | None:
    return next((statistic for statistic in (MEAN, VARIANCE) if name.endswith(statistic)), None)


def _statistic_at(arrays: Arrays, place: int) -> str | None:
    """Recognise a running statistic in a list of arrays without names.

    torch's BatchNorm is a scale and a shift, a mean, a variance and a counter. The first two may be
    absent, and a server's arithmetic may have made a float of the last.
    """
    for statistic, end in ((MEAN, place + 2), (VARIANCE, place + 1)):
        if end >= len(arrays) or arrays[end].shape:
            continue
        variance, count = arrays[end - 1], 2 if arrays[end].dtype.kind == "i" else 4
        forms = [(array.shape, array.dtype.kind) for array in arrays[:end][-count:]]
        if forms == [((variance.size,), "f")] * count and (variance > 0).all():
            return statistic
    return None


def _padding_rows(model: nn.Module) -> dict[int, int | None]:
    """Return, by the id of each weight, the row that all its layers take for padding, if any."""
    rows: dict[int, int | None] = {}
    for layer in model.modules():
        is_table = issubclass(kind_of(layer), nn.Embedding | nn.EmbeddingBag)
        for name, weight in layer.named_parameters(recurse=False):
            row = getattr(layer, "padding_idx", None) if is_table and name == "weight" else None
            rows[id(weight)] = row if rows.get(id(weight), row) == row else None
    return rows


def matches(pattern: str, names: Sequence[str], key: str = "finetune.freeze") -> list[str]:
    """Return the tensors that `pattern` names, by themselves or by the layer that holds them."""
    found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
    if not found:
        raise InputError(
            f"{key}: {pattern!r} matches none of the model's tensors, which include "
            f"{', '.join(names[:6])}."
        )
    return found
