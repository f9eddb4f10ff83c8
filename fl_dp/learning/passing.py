"""Trials of a model, a task and a loss for state that would pass between their copies."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fl_dp.copying.global_generators import seeded
from fl_dp.copying.surroundings import Surroundings, Watch
from fl_dp.data.examples import AnyExamples, Records
from fl_dp.data.keys import listed
from fl_dp.errors import InputError, is_out_of_memory
from fl_dp.learning.layout import Arrays
from fl_dp.learning.network import Network

# Threads and compilers may round one pass in two ways.
_TOLERANCE, _TOLERANCE_MIXED = 1e-5, 1e-3
# Other values than the sample's, such as would move a running maximum or minimum.
_SCALES = (4.0, -4.0)
# A counter may act only after a warm-up. It gets so many passes, or as many as cost so much.
_MOST_PASSES, _MOST_WEIGHTS_PASSED, _MOST_VALUES_PASSED = 256, 2**26, 2**20
_SEEDS = 16


def surroundings_of(network: Network) -> Surroundings:
    """To be taken before the model's first pass."""
    return Surroundings(network.template().code if network.is_copied else ())


def watch_of(network: Network) -> Watch:
    """To be taken after its trial."""
    code = network.template().code if network.is_copied else ()
    return Watch(tuple(code), frozenset(network.harmless_writes))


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
    """Refuse what would train otherwise in a copy than as it was given, without a word."""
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
    """Whether `again` has `first`'s values, and is not finite in the same places."""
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
    """Unless the two results differ because the code asks the system for randomness."""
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
    """The loss and the gradient of a fresh copy, or None if it fails."""
    network.load(weights or network.initial, training=training)
    try:
        with torch.set_grad_enabled(training), network.containing_faults():
            with network.seeded(seed):
                # A model may write to its inputs, and these rows are used again.
                batch = network.batch(examples[np.arange(len(examples))])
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
    """Passes on other values, with other draws and at other weights."""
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
    """As `np.random.default_rng()` does without a seed. That carries nobody's data."""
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
