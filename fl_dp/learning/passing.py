"""Trials for state that no copy holds, and that would pass from one unit's turn to the next."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fl_dp.config.schema import Config
from fl_dp.copying.global_generators import seeded
from fl_dp.copying.surroundings import Surroundings, digest
from fl_dp.data.datasets import is_indexable
from fl_dp.data.examples import AnyExamples, Records
from fl_dp.data.keys import listed
from fl_dp.data.readers import located, runs_code, template_of
from fl_dp.errors import InputError, is_out_of_memory
from fl_dp.learning.network import Network
from fl_dp.privacy.choices import mechanism_of

# Threads and compilers may round one pass in two ways.
_TOLERANCE, _TOLERANCE_MIXED = 1e-5, 1e-3
# Other values than the sample's, such as would move a running maximum or minimum.
_SCALES = (4.0, -4.0)
# A counter may act only after a warm-up. It gets so many passes, or as many as cost so much.
_MOST_PASSES, _MOST_WEIGHTS_PASSED = 256, 2**26
_ROWS_READ, _ROWS_LOOKED_AT = 8, 1024


def surroundings_of(network: Network) -> Surroundings:
    """To be taken before the model's first pass."""
    return Surroundings(network.template().code if network.is_copied else ())


def check_passes(network: Network, sample: AnyExamples, before: Surroundings) -> None:
    """Refuse a model, a task or a loss whose passes change what later ones give."""
    if not network.is_copied:
        return
    if isinstance(sample, Records):
        try:
            with seeded(0, network.device):
                sample = Records.of(sample.opened().read())
        except Exception:
            # A fault that matters shows in training, with its cause.
            return
    rows = np.arange(len(sample))
    outcome = partial(_outcome, network, sample[rows])
    before.rewind()
    if (first := outcome()) is None:
        return
    before.rewind()
    for disturbance in _disturbances(network, sample):
        disturbance()
    if before.changed():
        weights = sum(weight.numel() for weight in network.module.parameters())
        for _ in range(min(_MOST_PASSES, _MOST_WEIGHTS_PASSED // weights)):
            outcome()
    # The next round's copies would start from the objects that the user gave, as they are now.
    network.in_round(None)
    tolerance = _TOLERANCE_MIXED if network.mixed else _TOLERANCE
    if not are_close(first, outcome(), tolerance):
        network.load(network.initial, training=True)
        refuse(
            "One batch gave two results, so the model, the task or the loss",
            "the model, the task or the loss",
            before,
            lambda: network.loss(network.batch(sample[rows])),
        )
    before.rewind()


def check_reads(examples: AnyExamples, device: torch.device) -> None:
    """Refuse a Dataset whose reads change one another, though each is of a copy."""
    if not isinstance(examples, Records) or not len(examples) or examples.are_listed:
        return
    by_kind: dict[type, list[int]] = {}
    for place in _spread(len(examples), _ROWS_LOOKED_AT):
        if runs_code(examples.source, row := int(examples.rows[place])):
            by_kind.setdefault(type(located(examples.source, row)[0]), []).append(row)
    for kind, rows in by_kind.items():
        chosen = np.array(rows)[_spread(len(rows), _ROWS_READ)]
        _check_rows(Records.of(examples.source)[chosen], kind.__name__, device)


def check_source(source: Any, config: Config) -> None:
    """The same for a Dataset that was read once, of which the examples no longer tell."""
    if mechanism_of(config.dp).private and not config.data.lazy and is_indexable(source):
        check_reads(Records.of(source), torch.device("cpu"))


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
    places = "a global variable, a class attribute, a cache or a large array that all copies share"
    raise InputError(
        f"{finding} keeps state outside itself, in {listed(names, most=4) if names else places}. "
        "That would carry one unit's data to the next, and the ε would not hold. Keep it in an "
        f"attribute of {holder}, of which each gets a fresh copy. For random numbers, use a "
        "generator in such an attribute, or the functions of torch, np.random or random."
    )


def _outcome(
    network: Network, examples: AnyExamples, scale: float = 1, *, training: bool = True
) -> list[Tensor] | None:
    """The loss and the gradient of a fresh copy, or None if it fails."""
    network.load(network.initial, training=training)
    try:
        with network.seeded(0), torch.set_grad_enabled(training), network.containing_faults():
            batch = network.batch(examples)
            if scale != 1:
                batch = tree_map_only(Tensor, partial(_scaled, scale), batch)
            loss = network.loss(batch)
            parts = torch.autograd.grad(loss, network.trainable, materialize_grads=True)
            return [loss.detach(), torch.cat([part.to_dense().reshape(-1) for part in parts])]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _scaled(scale: float, tensor: Tensor) -> Tensor:
    return scale * tensor if tensor.is_floating_point() else tensor


def _disturbances(network: Network, sample: AnyExamples) -> Iterator[Callable[[], Any]]:
    """The first has the sample's shape, so that a cache by shape is filled from other values."""
    last = np.full(len(sample), len(sample) - 1)
    # On a GPU, a value out of range could end the process's use of it.
    for scale in _SCALES if network.device.type == "cpu" else ():
        yield partial(_outcome, network, sample[last if scale > 0 else np.arange(len(last))], scale)
    yield partial(_outcome, network, sample[last], training=False)
    yield partial(_outcome, network, sample[last[:1]])
    yield partial(_outcome, network, sample[np.zeros_like(last)])


def _check_rows(examples: Records, name: str, device: torch.device) -> None:
    def read(place: int) -> str:
        with seeded(0, device):
            try:
                return digest(examples[place : place + 1].opened().read())
            except Exception as error:
                return type(error).__name__

    dataset = located(examples.source, int(examples.rows[0]))[0]
    template = template_of(dataset)
    # If this fails, so would every example.
    template.copy()
    before = Surroundings(template.code)
    places = range(len(examples))
    first = [read(place) for place in places]
    before.rewind()
    again = [read(place) for place in reversed(places)][::-1]
    if first != again:
        place = next(place for place in places if first[place] != again[place])
        one = examples[place : place + 1].opened()
        with seeded(0, device):
            with suppress(Exception):
                # Making its copy may take randomness too.
                one.read()
            refuse(
                f"One example was read in two ways, so the Dataset {name}",
                "the Dataset (and clone a row before you change it in place)",
                before,
                one.read,
            )
    before.rewind()


def _spread(count: int, most: int) -> list[int]:
    places: list[int] = np.unique(np.linspace(0, count - 1, most).astype(np.int64)).tolist()
    return places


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
