"""Checks of where a model, a task, a loss or a Dataset keeps state.

State outside them, such as a global, would carry one unit's data to the next, and is refused.
State inside them is safe, since each unit gets a copy, but a stack of clients cannot keep it.
"""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import ConcatDataset

from fl_dp.base.errors import InputError, is_out_of_memory
from fl_dp.data.datasets import is_indexable
from fl_dp.data.examples import AnyExamples, Examples, Records, located, runs_code, template_of
from fl_dp.data.keys import listed
from fl_dp.data.people import People
from fl_dp.privacy.copying.checksums import digest_of_part
from fl_dp.privacy.copying.generators import seeded
from fl_dp.privacy.copying.pickling import is_plain
from fl_dp.privacy.copying.surroundings import Surroundings, Watch, digest
from fl_dp.privacy.copying.template import Copy
from fl_dp.training.layout import Arrays
from fl_dp.training.network import Network

# Threads and compilers may round one pass in two ways.
_TOLERANCE, _TOLERANCE_MIXED = 1e-5, 1e-3
# Other values than the sample's, such as would move a running maximum or minimum.
_SCALES = (4.0, -4.0)
# A counter may act only after a warm-up. It gets so many passes, or as many as cost so much.
_MOST_PASSES, _MOST_WEIGHTS_PASSED, _MOST_VALUES_PASSED = 256, 2**26, 2**20
_SEEDS = 16
# A warm-up or a slow annealing inside a model shows only after many steps.
_MOST_STEPS = 1000
_ROWS_READ, _ROWS_LOOKED_AT = 24, 1024
_CPU = torch.device("cpu")
# For each row, a digest of the example and one of its whole numbers.
_Reads = list[tuple[str, str]]


# State outside a model, a task or a loss


def surroundings_of(network: Network) -> Surroundings:
    """Record the globals that the user's code can reach. Call it before the model's first pass."""
    return Surroundings(users_code(network))


def watch_of(network: Network) -> Watch:
    """Return what looks for writes to those globals during a run. Call it after the checks."""
    return Watch(users_code(network), frozenset(network.harmless_writes))


def users_code(network: Network) -> tuple[Any, ...]:
    return tuple(network.originals.template().code) if network.is_copied else ()


def check_passes(network: Network, sample: AnyExamples, before: Surroundings) -> None:
    """Refuse a model, a task or a loss whose passes change what later ones give."""
    if not network.is_copied or (examples := _in_memory(network, sample)) is None:
        return

    def undisturbed(seed: int) -> list[Tensor] | None:
        before.rewind()
        return _outcome(network, examples, seed=seed)

    if (first := undisturbed(0)) is None:
        return
    firsts: list[list[Tensor] | None] = [first]
    _disturb(network, examples, before)
    if written := before.changed():
        network.harmless_writes = set(written)
        # What is written may be read only by chance, or after a warm-up.
        firsts += map(undisturbed, range(1, _SEEDS))
        _disturb(network, examples, before)
        weights = sum(weight.numel() for weight in network.module.parameters())
        values = sum(p.numel() for p in tree_leaves(network.batch(examples)) if torch.is_tensor(p))
        passes = min(_MOST_WEIGHTS_PASSED // weights, _MOST_VALUES_PASSED // (values or 1))
        for seed in range(min(_MOST_PASSES, passes)):
            _outcome(network, examples, seed=seed)
    # The next round's copies would start from the objects that the user gave, as they are now.
    network.in_round(None)
    for seed, expected in enumerate(firsts):
        if written:
            # Or else what is kept of the latest batch would be this very one.
            _outcome(network, examples[np.full(len(examples), len(examples) - 1)], seed=_SEEDS)
        if expected and not _agree(network, expected, _outcome(network, examples, seed=seed)):
            network.load(network.initial, training=True)
            refuse(
                "One batch gave two results, so the model, the task or the loss",
                "the model, the task or the loss",
                before,
                lambda: network.loss(network.batch(examples)),
            )
    before.rewind()


def check_copies(network: Network, sample: AnyExamples, before: Surroundings) -> None:
    """Refuse what would silently train otherwise in a copy than as it was given."""
    if not network.is_copied or (found := _in_memory(network, sample)) is None:
        return
    examples = found[:1] if network.by_example else found

    def outcome(**how: Any) -> list[Tensor] | None:
        before.rewind()
        return _outcome(network, examples, **how)

    def differs(other: list[Tensor] | None, **how: Any) -> bool:
        first = outcome(**how)
        is_steady = first is not None and _agree(network, first, outcome(**how))
        return bool(first and other and is_steady and not _agree(network, first, other))

    if containers := before.containers():
        with network.keeping(containers):
            as_given, names = outcome(), before.changed()
        if names and differs(as_given):
            raise InputError(
                f"The model, the task or the loss holds {listed(names, most=4)}, and also uses it "
                "as a global. Each client gets a copy of what is held, so the two would part. Pass "
                "it to every function that needs it, or use the global in all of them."
            )
    collates = network.by_example and network.has_own_task and isinstance(examples, Records)
    if collates and differs(outcome(), collates_apart=True):
        raise InputError(
            "The task's collate leaves a value in the task for its loss. Under dp=dp_sgd each "
            "has a copy of its own, so the loss would not see it. Return it in the batch."
        )
    before.rewind()


def are_close(first: list[Tensor], again: list[Tensor] | None, tolerance: float) -> bool:
    """Return whether `again` has `first`'s values, and is not finite in the same places."""
    if again is None or [t.shape for t in first] != [t.shape for t in again]:
        return False
    for one, other in zip(first, again, strict=True):
        if not torch.equal(finite := one.isfinite(), other.isfinite()):
            return False
        one, other = one[finite].double(), other[finite].double()
        if (one - other).norm() > tolerance * one.norm():
            return False
    return True


def refuse(finding: str, holder: str, before: Surroundings, again: Callable[[], Any]) -> None:
    """Raise about state outside `holder`, unless the code only asks the system for randomness."""
    names = before.changed()
    if not names and _takes_entropy(again):
        return
    before.rewind()
    places = (
        "a global, a class attribute, a cache, a large array or an iterator, which copies share"
    )
    raise InputError(
        f"{finding} keeps state outside itself, in {listed(names, most=4) if names else places}. "
        "That would carry one unit's data to the next, and the ε would not hold. Keep it in an "
        f"attribute of {holder}, of which each gets a fresh copy. For random numbers, use a "
        "generator in such an attribute, or the functions of torch, np.random or random: an "
        "unseeded new generator makes any two results differ."
    )


def _in_memory(network: Network, sample: AnyExamples) -> AnyExamples | None:
    if not isinstance(sample, Records):
        return sample
    try:
        with seeded(0, network.device):
            return Records.of(sample.opened().read())
    except Exception:
        # A fault that matters shows in training, with its cause.
        return None


def _agree(network: Network, first: list[Tensor], again: list[Tensor] | None) -> bool:
    return are_close(first, again, _TOLERANCE_MIXED if network.mixed else _TOLERANCE)


def _outcome(
    network: Network,
    examples: AnyExamples,
    scale: float = 1,
    *,
    seed: int = 0,
    weights: Arrays | None = None,
    training: bool = True,
    collates_apart: bool = False,
) -> list[Tensor] | None:
    """Return the loss and the gradient of a fresh copy, or None if it fails."""
    network.load(weights or network.initial, training=training)
    try:
        with torch.set_grad_enabled(training), network.containing_faults():
            with network.seeded(seed):
                batch = network.trial_batch(examples)
            if scale != 1:
                batch = tree_map_only(Tensor, partial(_scaled, scale), batch)
            if collates_apart:
                network.load(network.initial, training=training)
            with network.seeded(seed):
                loss = network.loss(batch)
                return [loss.detach(), network.flat_gradient(loss)]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _scaled(scale: float, tensor: Tensor) -> Tensor:
    return scale * tensor if tensor.is_floating_point() else tensor


def _disturb(network: Network, sample: AnyExamples, before: Surroundings) -> None:
    """Run passes on other values, with other draws and at other weights."""
    before.rewind()
    last, seeds = np.full(len(sample), len(sample) - 1), count(_SEEDS)
    # On a GPU, a value out of range could end the process's use of it.
    for scale in _SCALES if network.device.type == "cpu" else ():
        # The first has the sample's shape, so that a cache by shape is filled from other values.
        _outcome(network, sample[last] if scale > 0 else sample, scale, seed=next(seeds))
    _outcome(network, sample[last], seed=next(seeds), training=False)
    _outcome(network, sample[last[:1]], seed=next(seeds))
    _outcome(network, sample[np.zeros_like(last)], seed=next(seeds))
    # A running average of the weights stands still at the initial ones.
    moved = [np.asarray(1.5 * a + 0.1) if a.dtype.kind == "f" else a for a in network.initial]
    _outcome(network, sample, seed=next(seeds), weights=moved)


def _takes_entropy(action: Callable[[], Any]) -> bool:
    """Return whether `action` seeds a generator from the system, which carries nobody's data."""
    found = False

    def watch(frame: Any, event: str, called: Any) -> None:
        nonlocal found
        if event == "c_call":
            is_torchs = isinstance(getattr(called, "__self__", None), torch.Generator)
            found |= called is os.urandom or (is_torchs and called.__name__ == "seed")
        elif event == "call" and frame.f_code.co_qualname == "Random.seed":
            found |= frame.f_locals.get("a") is None

    if sys.getprofile() is None:
        sys.setprofile(watch)
        try:
            with suppress(Exception):
                action()
        finally:
            sys.setprofile(None)
    return found


# State inside them


def writes_state(network: Network, sample: Examples) -> bool:
    """Return whether a pass writes to any state, even the value that it had already."""
    network.load(network.initial, training=True)
    before = _state(network)
    marks = list(map(_mark, before))
    network.loss(network.trial_batch(sample))
    return marks != list(map(_mark, _state(network)))


def state_changes_loss(network: Network, sample: Examples) -> bool:
    """Return whether that state changes the loss, as one batch comes again and again."""
    if not writes_state(network, sample):
        return False
    network.load(network.initial, training=True)
    first, left = None, list[str]()
    for _ in range(1 + _MOST_STEPS):
        loss = network.loss(network.trial_batch(sample)).item()
        first = loss if first is None else first
        if math.isfinite(first) and not math.isclose(loss, first, rel_tol=1e-5):
            return True
        if (values := list(map(digest_of_part, _state(network)))) == left:
            break
        left = values
    return False


def views_state(network: Network) -> bool:
    """Return whether an attribute is a view of a tensor of the state dict."""
    network.load(network.initial, training=True)
    state = {id(tensor): tensor for tensor in network.tensors().values()}
    others = [part for part in network.current.template().arrays if id(part) not in state]
    return not _storages(state.values()).isdisjoint(_storages(others))


def _storages(parts: Iterable[object]) -> set[torch.UntypedStorage]:
    return {p.untyped_storage() for p in parts if isinstance(p, Tensor) and is_plain(p)}


def _state(network: Network) -> list[object]:
    """Return all that the model, the task and the loss hold, but for large or trainable weights."""
    template, state = network.current.template(), network.tensors()
    apart = {*map(id, network.trainable), *(id(state[name]) for name in network.resident.large)}
    return [template.pickled, *(part for part in template.arrays if id(part) not in apart)]


def _mark(part: object) -> object:
    """Return what a write to `part` changes. One through `.data` shows only in the value."""
    value = digest_of_part(part)
    return (id(part), part._version, value) if isinstance(part, Tensor) else value


# State of a Dataset


def check_source(source: Any, *, private: bool) -> Watch:
    """Refuse a Dataset whose reads change one another, or that a copy for each would misread."""
    watch = Watch()
    for kind, rows in rows_with_code(source).items():
        chosen = [rows[place] for place in _spread(len(rows), _ROWS_READ)]
        watch += _check_rows(chosen, kind.__name__, private)
    return watch


def rows_with_code(source: Any) -> dict[type, list[tuple[Any, Any]]]:
    """Return some rows, as (Dataset, index), for each class of Dataset that runs code."""
    given = source.values() if isinstance(source, Mapping) else [source]
    if not (sets := [each for each in given if is_indexable(each) and len(each)]):
        return {}
    whole = ConcatDataset[Any](sets)
    found: dict[type, list[tuple[Any, Any]]] = {}
    lasts = {end - 1 for end in whole.cumulative_sizes}
    for row in sorted(lasts.union(_spread(len(whole), _ROWS_LOOKED_AT))):
        if runs_code(whole, row):
            dataset, place = located(whole, row)
            found.setdefault(type(dataset), []).append((dataset, place))
    return found


def datasets_with_code(examples: Any) -> list[Any]:
    """Return the Datasets that run as clients train."""
    examples = examples.examples if isinstance(examples, People) else examples
    if not isinstance(examples, Records):
        return []
    sets = dict(enumerate(getattr(examples.source, "datasets", [examples.source])))
    found = {id(dataset): dataset for rows in rows_with_code(sets).values() for dataset, _ in rows}
    return list(found.values())


def _check_rows(rows: list[tuple[Any, Any]], name: str, private: bool) -> Watch:
    datasets = {id(dataset): dataset for dataset, _ in rows}
    templates = {key: template_of(dataset) for key, dataset in datasets.items()}
    code = [part for template in templates.values() for part in template.code]
    before = Surroundings(code)

    def read(number: int, made: Copy[Any] | None) -> tuple[str, str]:
        dataset, place = rows[number]
        made = made or templates[id(dataset)].copy()
        made.reseed([number])
        with seeded(number, _CPU):
            try:
                example = made.value[place]
            except Exception as error:
                return type(error).__name__, ""
        return digest(example), digest(list(filter(_is_an_id, tree_leaves(example))))

    def in_turn(order: Iterable[int], copies: dict[int, Copy[Any]]) -> _Reads:
        """Each row from a fresh copy, unless its Dataset has one among `copies`."""
        before.rewind()
        found = {number: read(number, copies.get(id(rows[number][0]))) for number in order}
        return [found[number] for number in numbers]

    numbers = list(range(len(rows)))
    first, written = in_turn(numbers, {}), before.changed()
    # Whatever is handed out at first sight goes to another row in one of these orders.
    other = next((n for n in numbers if first[n][1] != first[0][1]), 1)
    orders = [numbers[::-1], *(numbers[n:] + numbers[:n] for n in (other, len(rows) // 2))]
    for again in (in_turn(order, {}) for order in orders[: 3 if written else 1]):
        if again != first:
            dataset, place = rows[next(n for n in numbers if first[n] != again[n])]
            if private:
                refuse(
                    f"One example was read in two ways, so the Dataset {name}",
                    "the Dataset (and clone a row before you change it in place)",
                    before,
                    partial(templates[id(dataset)].copy().value.__getitem__, place),
                )
            break
    else:
        copies = {key: template.copy() for key, template in templates.items()}
        _compare(first, in_turn(numbers, copies), name)
    before.rewind()
    return Watch(tuple(code), frozenset(written))


def _compare(apart: _Reads, together: _Reads, name: str) -> None:
    cause = (
        f"What the Dataset {name} gives for a row depends on the rows that were read before. Each "
        "client or row is read from a fresh copy"
    )
    if [ids for _, ids in apart] != [ids for _, ids in together]:
        raise InputError(
            f"{cause}, so its labels or ids would not agree. Build any vocabulary or map of labels "
            "in its constructor, from public names."
        )
    if apart != together:
        warnings.warn(f"{cause}, so nothing that it keeps reaches another.", stacklevel=1)


def _is_an_id(leaf: Any) -> bool:
    """Return whether `leaf` holds whole numbers, of a type that is not for pixels."""
    if isinstance(leaf, Tensor):
        return leaf.dtype in (torch.int64, torch.int32, torch.int16)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind == "i"
    return isinstance(leaf, int)


def _spread(count: int, most: int) -> list[int]:
    places: list[int] = np.unique(np.linspace(0, count - 1, most).astype(np.int64)).tolist()
    return places
