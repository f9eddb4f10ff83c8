"""Digests of a run's data and objects.

The fingerprint lets a resume refuse other ones. Stored checkpoints hold it, so what it hashes must
never change.

The digests of `result.json`'s `identity` tell apart runs whose configs are alike, and are the same
for every seed. When in doubt they differ: two rows in a report mislead less than a mean of unlike
runs.
"""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset
from xxhash import xxh3_128

from fl_dp.data.examples import Data, Examples, Partition, Records
from fl_dp.federation.recipe import Recipe
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.algorithms import Algorithm
from fl_dp.training.network import Network
from fl_dp.training.tasks.builtin import Classification

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype})
_DEEPEST = 100
# A larger array may be mapped from a disk, so only some of its rows are read.
_MOST_BYTES = 2**30
# Reading all of a lazy set could take as long as the run.
_RECORDS_READ = 16


def fingerprint(recipe: Recipe, data: Data, partition: Partition, given: Mapping[str, str]) -> str:
    """Digest the noise, the model's form, the task, the algorithm, the data and its division."""
    network, layout = recipe.network, recipe.network.whole_layout
    facts: list[Any] = [
        float(recipe.plan.noise),
        layout.names,
        layout.shapes,
        [slot.entries for slot in layout.slots],
        [type(layer).__name__ for layer in network.module.modules()],
        given.get("loss"),
    ]
    if own := recipe.plan.own_noise:
        facts.append(own.identity)
    if by_client := recipe.plan.by_client:
        facts.append(by_client.noises.tolist())
    task = network.task
    if not isinstance(task, Classification) and not getattr(task, "loss_function", None):
        facts.append(given.get("task", type(task).__name__))
    if recipe.config.is_pretrained or recipe.config.data.text is not None:
        # Another tokeniser or preprocessing makes other inputs of the same examples.
        with network.seeded(0):
            facts.append(_of_example(network.batch(data.held_out[:_RECORDS_READ])))
    if type(recipe.algorithm) is not Algorithm:
        facts.append(described(recipe.algorithm))
    facts += [data.client_ids] if data.client_ids else []
    facts += [data.plain_digest] if data.plain_digest else []
    checksum = xxh3_128(json.dumps(facts).encode())
    checksum.update(partition.rows.tobytes() + partition.offsets.tobytes())
    checksum.update(data.persons.of_rows.tobytes() if data.persons else b"")
    for examples in (data.train, data.held_out):
        if isinstance(examples, Examples):
            for tensor in [examples.inputs] * (not data.plain_digest) + [examples.targets]:
                checksum.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            checksum.update(examples.rows.tobytes() + _of_records(examples, network).encode())
    return checksum.hexdigest()


def described(chosen: object, keys: Iterable[str] | None = None) -> str:
    """Name the class of `chosen`, with those of its attributes, or of `keys`, that are plain."""
    settings = [(key, vars(chosen)[key]) for key in sorted(vars(chosen) if keys is None else keys)]
    plain = [f"{key}={value!r}" for key, value in settings if _is_plain(value)]
    return type(chosen).__name__ + (f"({', '.join(plain)})" if plain else "")


def replays_exactly(data: Data, network: Network) -> bool:
    """Whether training reads the same again under the same seed, as far as a few examples show."""
    return isinstance(data.train, Examples) or bool(_of_records(data.train, network))


def _is_plain(value: object) -> bool:
    return (
        all(map(_is_plain, value))
        if type(value) is tuple
        else type(value) in (bool, int, float, str)
    )


def _of_records(examples: Records, network: Network) -> str:
    """Digest some examples, or return nothing if they differ from one seeded read to the next."""
    if examples.are_listed:
        return xxh3_128("".join(map(_of_example, examples.read())).encode()).hexdigest()
    places = np.unique(np.linspace(0, len(examples) - 1, _RECORDS_READ).astype(np.int64))

    def digests() -> list[str]:
        found = ["read"]
        for place in places.tolist():
            with suppress(Exception), network.seeded(0):
                found += map(_of_example, examples[place : place + 1].read())
        return found

    first = digests()
    return "".join(first) if first == digests() else ""


def _of_example(example: Any) -> str:
    def of_leaf(leaf: Any) -> str:
        if isinstance(leaf, Tensor):
            return digest_of(leaf.to_dense())
        if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            return xxh3_128(leaf.tobytes()).hexdigest()
        return ascii(leaf) if _is_plain(leaf) else ""

    return ",".join(map(of_leaf, tree_leaves(example)))


def of_model(model: nn.Module) -> str:
    """Digest its layers, settings and code, and not its weights, which follow the seed."""
    return _Walk(values=False).digest(model)


def of_object(chosen: object, without: Collection[str] = ()) -> str:
    """Digest a loss, a task, an algorithm or a noise, `without` some of its attributes."""
    walk = _Walk(values=True)
    if not without:
        return walk.digest(chosen)
    return walk.digest([type(chosen), {k: v for k, v in vars(chosen).items() if k not in without}])


def of_data(data: Data) -> str:
    """Digest the examples or, as a lazy Dataset may draw new ones each time, its attributes."""
    parts = [
        (each.inputs, each.targets) if isinstance(each, Examples) else (each.source, each.rows)
        for each in (data.train, data.held_out)
    ]
    return _Walk(values=True).digest([parts, data.owners, data.classes])


class _Walk:
    """Digests any object by its parts. Without `values`, an array counts by its form alone."""

    def __init__(self, *, values: bool) -> None:
        self._values, self._depth = values, 0
        # By id, with the object so that its id stays its own.
        self._seen: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN or isinstance(value, np.generic):
            return ascii(value)
        if id(value) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(value)] = value, "itself"
            self._depth += 1
            checksum = xxh3_128(type(value).__name__.encode())
            # A user's object may raise at any touch, and is then known by what came before.
            with suppress(Exception):
                for part in self._parts(value):
                    checksum.update(part if type(part) is memoryview else self._bytes(part))
            self._depth -= 1
            self._seen[id(value)] = value, checksum.hexdigest()
        return self._seen.get(id(value), (None, ""))[1]

    def _bytes(self, part: Any) -> bytes:
        return f"{self.digest(part)},".encode()

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor | np.ndarray):
            yield from (str(value.dtype), getattr(value, "requires_grad", None), *value.shape)
            yield from _contents(value) if self._values else ()
        elif isinstance(value, Mapping):
            yield from (part for pair in value.items() for part in pair)
        elif isinstance(value, Set):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, list | tuple):
            yield from [ascii(value)] if _PLAIN.issuperset(map(type, value)) else value
        elif isinstance(value, FunctionType):
            yield from _of_function(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            yield value.__name__
            for kind in (kind for kind in value.__mro__ if not _is_installed(kind.__module__)):
                yield {k: v for k, v in vars(kind).items() if k[:1] != "_" or callable(v)}
        elif isinstance(value, ModuleType):
            yield value.__name__
        else:
            yield from _of_instance(value, self._values)


def _of_instance(value: Any, with_values: bool) -> Iterator[Any]:
    kind = type(value)
    yield from (kind, getattr(value, "__name__", None))
    if isinstance(value, nn.Module):
        for name, held in vars(value).items():
            # The mode is set anew for each use, and hooks are numbered as they come.
            if name != "training" and "_hooks_" not in name:
                yield name, [*held.values()] if name.endswith("_hooks") else held
    elif not _is_installed(kind.__module__) or isinstance(value, Dataset):
        yield vars(value)
    elif hasattr(value, "to_numpy") or hasattr(value, "getpixel"):
        # A data frame, or a picture.
        yield np.asarray(value)
    elif hasattr(value, "__fspath__"):
        yield str(value)
    elif callable(value):
        # A transform may hold others.
        yield vars(value)
    else:
        # The rest of a library's object may be its caches, locks and loggers.
        plain = {name: held for name, held in vars(value).items() if type(held) in _PLAIN}
        # A data set keeps its fingerprint in private, and a model's config a hash of this process.
        yield {name: held for name, held in plain.items() if with_values or name[0] != "_"}


def _of_function(function: FunctionType) -> Iterator[Any]:
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    if _is_installed(function.__module__):
        yield function.__qualname__
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield from (function.__globals__.get(name) for name in function.__code__.co_names)


def _contents(array: Tensor | np.ndarray) -> Iterator[Any]:
    if isinstance(array, Tensor):
        array = array.detach().to_dense()
    if array.nbytes > _MOST_BYTES:
        array = array[:: -(-array.nbytes // _MOST_BYTES)]
    if isinstance(array, Tensor):
        yield array.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    else:
        yield (
            array.tolist()
            if array.dtype.hasobject
            else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        )


@cache
def _is_installed(module: str | None) -> bool:
    """Whether `module` is a library's. A result states its version, so its name is enough."""
    top = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top in sys.stdlib_module_names or top == "fl_dp" or "-packages" in file
