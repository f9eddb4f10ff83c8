"""A client alone keeps its model's state from step to step. A stack starts each step without it."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from xxhash import xxh3_128

from fl_dp.copying.tensors import is_plain
from fl_dp.data.examples import Examples
from fl_dp.engines.batched.dropout import KeyedDropout
from fl_dp.learning.network import Network
from fl_dp.learning.resident import digest_of

# A warm-up or a slow annealing shows only after many steps.
_MOST_STEPS = 1000


def writes_state(network: Network, sample: Examples) -> bool:
    """Even the same value again, since other examples might give another."""
    network.load(network.initial, training=True)
    before = _state(network)
    marks = list(map(_mark, before))
    _loss(network, sample)
    return marks != list(map(_mark, _state(network)))


def state_changes_loss(network: Network, sample: Examples) -> bool:
    """Whether it does so as one batch comes again and again."""
    if not writes_state(network, sample):
        return False
    network.load(network.initial, training=True)
    first, left = _loss(network, sample), _values(network)
    for _ in range(_MOST_STEPS):
        loss = _loss(network, sample)
        if math.isfinite(first) and not math.isclose(loss, first, rel_tol=1e-5):
            return True
        before, left = left, _values(network)
        if before == left:
            break
    return False


def views_state(network: Network) -> bool:
    """Whether an attribute is a view of a tensor of the state dict."""
    network.load(network.initial, training=True)
    state = {id(tensor): tensor for tensor in network.tensors().values()}
    others = [part for part in network.snapshot().arrays if id(part) not in state]
    return not _storages(state.values()).isdisjoint(_storages(others))


def _storages(parts: Iterable[object]) -> set[torch.UntypedStorage]:
    return {p.untyped_storage() for p in parts if isinstance(p, Tensor) and is_plain(p)}


def _loss(network: Network, sample: Examples) -> float:
    # A copy, since a model may write to its inputs.
    with KeyedDropout(None):
        return network.loss(network.batch(sample[torch.arange(len(sample))])).item()


def _state(network: Network) -> list[object]:
    """All that the model, the task and the loss hold, but for large or trainable weights."""
    template, state = network.snapshot(), network.tensors()
    apart = {*map(id, network.trainable), *(id(state[name]) for name in network.resident.large)}
    return [template.pickled, *(part for part in template.arrays if id(part) not in apart)]


def _mark(part: object) -> object:
    """A write through `.data` shows only in the value."""
    return (id(part), part._version, _value(part)) if isinstance(part, Tensor) else _value(part)


def _values(network: Network) -> list[str]:
    return list(map(_value, _state(network)))


def _value(part: object) -> str:
    if isinstance(part, np.ndarray | bytes):
        return xxh3_128(part if isinstance(part, bytes) else part.tobytes()).hexdigest()
    if not isinstance(part, Tensor) or part.is_meta or is_lazy(part):
        return repr(part)
    return digest_of(*part.unbind()) if part.is_nested else digest_of(part.to_dense())
