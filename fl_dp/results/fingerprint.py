"""What a resumed run must keep beside its config: the data, the model, the task and the noise.

Stored checkpoints hold it, so for whatever could run before, it must stay as it is.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_128

from fl_dp.algorithms.base import Algorithm
from fl_dp.core.recipe import Recipe
from fl_dp.data.examples import Data, Examples, Partition, Records
from fl_dp.learning.network import Network
from fl_dp.learning.resident import digest_of
from fl_dp.tasks.classification import Classification

# Reading all of a lazy set could take as long as the run.
_RECORDS_READ = 16
_PLAIN = (bool, int, float, str)


def fingerprint(recipe: Recipe, data: Data, partition: Partition, given: Mapping[str, str]) -> str:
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
    checksum = xxh3_128(json.dumps(facts).encode())
    checksum.update(partition.rows.tobytes() + partition.offsets.tobytes())
    for examples in (data.train, data.held_out):
        if isinstance(examples, Examples):
            for tensor in (examples.inputs, examples.targets):
                checksum.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            checksum.update(examples.rows.tobytes() + _of_records(examples, network).encode())
    return checksum.hexdigest()


def described(chosen: object, keys: Iterable[str] | None = None) -> str:
    """Its class, with those of its settings, or of `keys`, that have one spelling."""
    settings = [(key, vars(chosen)[key]) for key in sorted(vars(chosen) if keys is None else keys)]
    plain = [f"{key}={value!r}" for key, value in settings if _is_plain(value)]
    return type(chosen).__name__ + (f"({', '.join(plain)})" if plain else "")


def replays_exactly(data: Data, network: Network) -> bool:
    """Whether training reads the same again under the same seed, as far as a few examples show."""
    return isinstance(data.train, Examples) or bool(_of_records(data.train, network))


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _of_records(examples: Records, network: Network) -> str:
    """Nothing for a Dataset that gives something else each time, whatever the seed."""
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
