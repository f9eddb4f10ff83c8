"""Making fresh copies of a model, a task or a Dataset, from a template that itself never runs.

The template is pickled once, and loaded for each copy. The bytes never leave the process, so
classes, code and whatever cannot be copied stay out of them, and a copy refers to the originals.
"""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.privacy.copying import generators, pickling
from fl_dp.privacy.copying.generators import Key
from fl_dp.privacy.copying.pickling import Original, Reduced, is_users

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# A container of more items than this is long, and memory of more bytes is large.
_LONG, _LARGE = 32, 2**16
# Of a Dataset, lists of so many numbers or texts are copied, and so many bytes in large arrays.
_MOST_ATOMS, _MOST_BYTES = 2**10, 2**18


class Copy(NamedTuple, Generic[T]):
    value: T
    # The random generators in it, each with the number of its stream.
    generators: list[tuple[Any, int]]

    def reseed(self, key: Key) -> None:
        for generator, stream in self.generators:
            generators.reseed(generator, [*key, stream])


class Template(Generic[T]):
    """Makes copies of `value`, with its tensors as they are now and all else as it was at first.

    A large tensor shares its memory with the copies until one is written to.

    Args:
        value: What to copy.
        name: What errors call it.
        owned: Tensors of which NumPy has no view left. Any other that it has viewed is cloned.
        kept: Objects that every copy holds as they are.
        shares_bulk: For a Dataset, whose large arrays and long containers are not copied at all.
    """

    def __init__(
        self,
        value: T,
        name: str,
        *,
        owned: Iterable[Tensor] = (),
        kept: Iterable[Any] = (),
        shares_bulk: bool = False,
    ) -> None:
        self._name = name
        try:
            pickler = _Pickler(value, owned, kept, shares_bulk)
        except Exception as error:
            raise self._uncopyable(error) from error
        self.pickled, self._originals = pickler.file.getvalue(), pickler.originals
        self._streams = generators.streams_of(pickler.generators)
        # What holds the values that are not in `pickled`, and the user's classes and functions.
        self.arrays, self.code = pickler.arrays, list(pickler.code.values())

    @property
    def draws(self) -> bool:
        """Whether it holds a random generator."""
        return bool(self._streams)

    def copy(self) -> Copy[T]:
        try:
            value, own = _Unpickler(self.pickled, self._originals).load()
        except Exception as error:
            raise self._uncopyable(error) from error
        return Copy(value, list(zip(own, self._streams, strict=True)))

    def seeded_copy(self, *salt: int) -> T:
        """Copy the value, and seed its generators from torch's current state and from `salt`."""
        made = self.copy()
        if self.draws:
            made.reseed([*generators.next_key(), *salt])
        return made.value

    def _uncopyable(self, error: Exception) -> Exception:
        if is_out_of_memory(error):
            return MemoryError(str(error))
        return InputError(
            f"{self._name} cannot be copied, and each client gets a copy of its own: "
            f"{cause_of(error)}. Remove from it whatever pickle cannot load."
        )


def parts_of(value: Any, closed: Iterable[Any] = ()) -> dict[int, Any]:
    """Return by identity the objects in `value`, but none within its bulk or within `closed`."""
    try:
        pickler = _Pickler(value, (), closed, shares_bulk=True)
    except Exception:
        return {id(value): value}
    met = (part for _, part in pickler.memo.copy().values())
    return {id(part): part for part in (*met, *pickler.originals)}


@dataclass(slots=True)
class _Call:
    """A copy holds what `function` makes of the original `argument`."""

    function: Any
    argument: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, originals: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._originals = originals

    def persistent_load(self, found: Any) -> Any:
        return self._originals[found] if type(found) is int else found


class _Pickler(pickle.Pickler):
    """Pickles a value, and keeps out of the bytes what the copies share or clone directly."""

    def __init__(
        self, value: Any, owned: Iterable[Tensor], kept: Iterable[Any], shares_bulk: bool
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=4)
        self.originals: list[Any] = []
        self.generators: list[Any] = []
        self.arrays: list[Any] = []
        self.code: dict[int, Any] = {}
        self._owned = {t.untyped_storage()._cdata for t in owned if pickling.is_plain(t)}
        self._kept = {id(part) for part in (*kept, *generators.GLOBAL)}
        self._shares_bulk, self._bytes_left = shares_bulk, _MOST_BYTES
        self._places: dict[int, int] = {}
        self._calls: dict[int, _Call] = {}
        self._storages: dict[int, _Call | None] = {}
        # The list is full by the time that it is saved, and a copy's then has its own generators.
        self.dump((value, self.generators))

    def persistent_id(self, part: Any) -> Any:
        kind = type(part)
        if kind in ATOMS:
            return self._place(part) if kind in (str, bytes) and len(part) > _LARGE else None
        if kind is Original:
            return self._place(part.value)
        if id(part) in self._kept:
            return self._place(part)
        if kind in _CONTAINERS:
            is_long = len(part) > _LONG and part is not self.generators
            return self._of_long(part) if is_long else None
        is_function = kind is FunctionType
        if (is_function or isinstance(part, type)) and is_users(part):
            self.code[id(part)] = part
        shared = not pickling.holds_state(part) if is_function else pickling.is_shared(kind)
        return self._place(part) if shared else None

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if kind is _Call:
            return part.function, (Original(part.argument),)
        if isinstance(part, Tensor):
            return self._of_tensor(part)
        if kind is np.ndarray and (found := self._of_array(part)):
            return found
        if isinstance(part, torch.jit.RecursiveScriptModule):
            self.arrays += pickling.scripted_attributes(part)
        if isinstance(part, generators.KINDS):
            self.generators.append(part)
        # Such as an OrderedDict of examples. One of layers, or of a layer's hooks, is no data.
        is_container = isinstance(part, dict | list) and len(part) > _MOST_ATOMS
        is_bulk = is_container and self._shares_bulk
        return (None if is_bulk else pickling.reduced(part)) or (_itself, (Original(part),))

    def _place(self, part: Any) -> int:
        if id(part) not in self._places:
            self._places[id(part)] = len(self.originals)
            self.originals.append(part)
        return self._places[id(part)]

    def _of_long(self, part: Any) -> Any:
        items = part.values() if type(part) is dict else part
        first, shares = next(iter(items)), self._shares_bulk
        if isinstance(first, (Dataset, nn.Module, *generators.KINDS)):
            return None
        # One that starts with None is a cache that waits to be filled.
        if shares and first is not None and (len(part) > _MOST_ATOMS or type(first) not in ATOMS):
            return self._place(part)
        if (shares and len(part) > _MOST_ATOMS) or ATOMS.issuperset(map(type, items)):
            if id(part) not in self._calls:
                self.arrays.append(part)
            return self._calls.setdefault(id(part), _Call(type(part), part))
        return None

    def _of_array(self, array: np.ndarray[Any, Any]) -> Reduced | None:
        self.arrays.append(array)
        is_fixed = not array.flags.writeable and array.nbytes > _LARGE
        is_long = array.dtype.hasobject and array.size > _MOST_ATOMS
        if is_fixed or self._is_bulk(array.nbytes) or (is_long and self._shares_bulk):
            return np.ndarray.view, (Original(array),)
        return None if array.dtype.hasobject else (np.ndarray.copy, (Original(array), "K"))

    def _of_tensor(self, tensor: Tensor) -> Reduced:
        self.arrays.append(tensor)
        if not pickling.is_plain(tensor):
            is_bulk = self._shares_bulk and tensor.numel() > _LARGE
            return _itself if is_bulk else pickling.deep_copy, (Original(tensor),)
        # torch.compile leaves notes of its own on the weights.
        own = {key: value for key, value in vars(tensor).items() if not key.startswith("_dynamo")}
        if storage := self._of_storage(tensor):
            return pickling.on_storage, (Original(tensor), storage), own or None, None, None, _tag
        is_slice = self._shares_bulk and tensor.nbytes <= _LARGE
        how = pickling.compact if is_slice else pickling.alias
        return how, (Original(tensor),), own or None, None, None, _tag

    def _of_storage(self, tensor: Tensor) -> _Call | None:
        """Say how to copy a tensor's storage. None means that it is shared."""
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._storages:
            size = storage.nbytes()
            # One that NumPy views cannot be resized, and its memory must stay where it is.
            may_move = storage.resizable() or key in self._owned
            if self._is_bulk(size):
                call = None
            elif size > _LARGE and may_move and not self._shares_bulk:
                call = _Call(pickling.lazy_storage, pickling.lendable(pickling.bytes_of(storage)))
            else:
                call = _Call(pickling.cloned_storage, pickling.bytes_of(storage))
            self._storages[key] = call
        return self._storages[key]

    def _is_bulk(self, size: int) -> bool:
        if not self._shares_bulk or size <= _LARGE:
            return False
        if size > self._bytes_left:
            return True
        self._bytes_left -= size
        return False


def _itself(part: Any) -> Any:
    return part


def _tag(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
