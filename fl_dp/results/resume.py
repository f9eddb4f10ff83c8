"""What a resumed run must keep as it was: its config, data, model, task and noise.

A checkpoint holds them only if they are small. Otherwise it holds their digest, and they are on
disk once: in `frozen.pt` while the run is under way, and then in `model.pt`.

Stored checkpoints hold it, so for whatever could run before, it must stay as it is.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_128

from fl_dp.base.atomic import replacing
from fl_dp.base.config.compose import load_config
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import GROUP_KEYS, Config, flattened, validated
from fl_dp.base.errors import InputError
from fl_dp.data.examples import Data, Examples, Partition, Records
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.unused_keys import setting_text, settled
from fl_dp.privacy.combinations import is_calibrated
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import KeptNoise
from fl_dp.results import checkpoint as tensor_files
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import FROZEN, MODEL
from fl_dp.training.algorithms.base import Algorithm
from fl_dp.training.network import Network
from fl_dp.training.resident import Resident, digest_of
from fl_dp.training.tasks.builtin import Classification

_MOST_BYTES_INLINE = 2**16


def for_checkpoint(values: dict[str, Tensor]) -> dict[str, Tensor] | str:
    small = sum(tensor.nbytes for tensor in values.values()) <= _MOST_BYTES_INLINE
    return values if small else digest_of(*values.values())


def store(values: Mapping[str, Tensor], folder: Path) -> None:
    if not any((folder / name).exists() for name in (FROZEN, MODEL)):
        with replacing(folder / FROZEN) as file:
            tensor_files.save(dict(values), file)


def check_free(folder: Path, digest: str) -> None:
    is_needed = not (folder / MODEL).exists()
    if is_needed and os.path.lexists(folder / FROZEN) and not _holds(folder / FROZEN, digest):
        raise InputError(
            f"{folder / FROZEN} does not hold this model's frozen tensors, and a run writes a file "
            "of that name. Move it away."
        )


def discard(folder: Path, digest: str) -> None:
    if _holds(folder / FROZEN, digest):
        (folder / FROZEN).unlink()


def _holds(path: Path, digest: str) -> bool:
    try:
        return digest_of(*torch.load(path, weights_only=True, mmap=True).values()) == digest
    except Exception:
        return False


def restore(resident: Resident, checkpoint: Checkpoint, folder: Path) -> None:
    """The given model may have been built anew, with other random values in its frozen layers."""
    if not isinstance(checkpoint.frozen, str):
        # In format 1, the model is whole.
        resident.adopt(checkpoint.strategy["model"] | checkpoint.frozen)
        return
    for name in (None, FROZEN, MODEL):
        if name is not None:
            with suppress(Exception):
                resident.adopt(torch.load(folder / name, weights_only=True, mmap=True))
        if digest_of(*resident.values().values()) == checkpoint.frozen:
            return
    raise InputError(
        f"resume: the model's frozen tensors are not those that {folder} was trained with, and "
        f"neither its {FROZEN} nor its {MODEL} has them. Give it the same model."
    )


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


_MAY_CHANGE = ("rounds", "eval_every", "report", "resume", "name", "compare_sites", "objective")


def resumed_config(config: Config, overrides: Sequence[str]) -> Config:
    """`config`, unless it names a run to resume. It was composed from `overrides`."""
    if config.resume is None:
        return config
    checkpoint = Checkpoint.load(Path(config.resume))
    original = validated(Config, checkpoint.config)
    stored, asked, defaults = (flattened(asdict(c)) for c in (original, config, _defaults()))
    # A run that is older than a key ran as its default does.
    stored = {
        k: v for k, v in defaults.items() if not checkpoint.config.get(k.split(".")[0])
    } | stored
    # A run stores what these came to.
    if config.partition.name == "auto" and original.partition.name in ("iid", "natural"):
        asked["partition.name"] = original.partition.name
    if config.engine == "auto":
        asked["engine"] = original.engine
    if config.clients.per_round == "all":
        asked["clients.per_round"] = original.clients.count
    named = {override.partition("=")[0].lstrip("+~") for override in overrides}
    named = {GROUP_KEYS.get(key, key) for key in named}
    changes = {
        key: value
        for key, value in asked.items()
        if (key in named or value != defaults.get(key)) and value != stored.get(key)
    }
    for key in _still_idle(changes.keys() - _MAY_CHANGE, config, Asked(overrides), checkpoint):
        del changes[key]
    # Where the workers run changes no release, and a cluster's address may have moved.
    moved = [key for key in changes if key.startswith("flower.")]
    flower = replace(original.flower, **{k.removeprefix("flower."): changes.pop(k) for k in moved})
    for key in sorted(changes.keys() - _MAY_CHANGE):
        raise InputError(
            f"resume cannot change {key} from {stored.get(key)!r} to {changes[key]!r}: old noise "
            "on new updates would void the guarantee. Only rounds and reporting keys may change."
        )
    resumed = replace(original, flower=flower, **changes)
    if original.dp.has_target and resumed.rounds != original.rounds:
        key = "dp.target_epsilon" if original.dp.target_epsilon else "dp.client_epsilon"
        raise InputError(
            f"resume cannot change rounds: {key} set the noise for {original.rounds} rounds. "
            "Start a new run."
        )
    if resumed.rounds < len(checkpoint.rows):
        raise InputError(
            f"rounds={resumed.rounds} is fewer than the {len(checkpoint.rows)} that "
            f"{config.resume} has completed. Raise it."
        )
    return resumed


def _still_idle(keys: Iterable[str], config: Config, asked: Asked, began: Checkpoint) -> list[str]:
    """A run stores no value that had to be cleared, yet its own overrides must resume it."""
    warned = {note.values["key"]: note for note in began.warnings if note.code == "idle"}
    values, kept = (flattened(asdict(each)) for each in (config, settled(config, asked)[0]))
    stored = flattened(began.config)
    return [
        key
        for key in keys
        if (key in warned and warned[key].values["setting"] == setting_text(key, values[key]))
        or (key not in asked.named and kept.get(key) == stored.get(key) != values[key])
    ]


def kept_noise(config: Config, checkpoint: Checkpoint | None = None) -> KeptNoise:
    """The noise that was calibrated when a resumed run began, whatever its ε would give now."""
    if config.resume is None or not is_calibrated(config.dp):
        return None
    checkpoint = checkpoint or Checkpoint.load(Path(config.resume))
    if config.dp.per_client:
        return list(checkpoint.strategy["client_noises"].tolist())
    return checkpoint.noise


def kept_strategy(checkpoint: Checkpoint | None) -> list[float]:
    """Another fit, however near, would not cancel the noise of the rounds so far."""
    return [] if checkpoint is None else list(checkpoint.strategy.get("fitted_strategy", []))


def check_same_noise(config: Config, checkpoint: Checkpoint, plan: PrivacyPlan) -> None:
    """A noise that was given in Python is not in the config, which alone would state another ε."""
    claims = [note for note in checkpoint.warnings if note.code == "own_noise"]
    if claims and (plan.own_noise is None or plan.own_noise.claim not in claims):
        raise InputError(
            f"resume: {config.resume} was trained with a noise of your own, which is not the one "
            "given here. Pass the same one to fl_dp.run(noise=...), or start a new run."
        )


@cache
def _defaults() -> Config:
    return load_config()
