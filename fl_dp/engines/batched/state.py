"""A client alone keeps its model's state from step to step. A stack starts each step without it."""

import math

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128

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


def _loss(network: Network, sample: Examples) -> float:
    # A copy, since a model may write to its inputs.
    with KeyedDropout(None):
        return network.loss(network.batch(sample[torch.arange(len(sample))])).item()


def _state(network: Network) -> list[object]:
    model, large = network.module, set(map(id, network.resident.watched.values()))
    frozen = (weight for weight in model.parameters() if not weight.requires_grad)
    tensors = [tensor for tensor in (*frozen, *model.buffers()) if id(tensor) not in large]
    return [*tensors, *network.attributes.held()]


def _mark(part: object) -> object:
    """A write through `.data` shows only in the value."""
    return (id(part), part._version, _value(part)) if isinstance(part, Tensor) else _value(part)


def _values(network: Network) -> list[str]:
    return list(map(_value, _state(network)))


def _value(part: object) -> str:
    if isinstance(part, np.ndarray):
        return xxh3_128(part.tobytes()).hexdigest()
    if not isinstance(part, Tensor) or part.is_meta:
        return repr(part)
    return digest_of(*part.unbind()) if part.is_nested else digest_of(part.to_dense())
