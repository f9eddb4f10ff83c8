"""What of a model training leaves alone, and noise would only spoil.

The model that is released shows what was found here. So the trial takes only the form of its
examples, which may be private, and none of their values.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fl_dp.data.examples import AnyExamples
from fl_dp.learning.gradient_trial import shaken
from fl_dp.learning.layout import Rows
from fl_dp.learning.network import Network
from fl_dp.learning.resident import digest_of
from fl_dp.tasks.outputs import steps_of

# A penalty on the weights leaves a row of zeros as it is.
_PENALTIES = ("PowBackward", "AbsBackward", "NormBackward", "LinalgVectorNormBackward")


def constant_buffers(network: Network, sample: AnyExamples) -> tuple[str, ...]:
    """Those of layers that write to none of their buffers: one with a counter may write later."""
    buffers = [slot.name for slot in network.layout.slots if slot.is_buffer]
    writers: set[str] = set()
    has_run = False
    for batch in _made_up_batches(network, sample) if buffers else ():
        # A running average of the weights stands still at the initial ones.
        network.load(shaken(network, 1), training=True)
        network.expect(len(sample))
        state = network.tensors()
        before = {
            name: (buffer, buffer._version, digest_of(buffer))
            for name, buffer in network.module.named_buffers()
            if name in state
        }
        with suppress(Exception), network.seeded(0), torch.enable_grad():
            for _ in range(2):
                network.gradients(network.loss(tree_map_only(Tensor, Tensor.clone, batch)))
            state, has_run = network.tensors(), True
            writers |= {
                name.rpartition(".")[0]
                for name, (buffer, *marks) in before.items()
                if state[name] is not buffer or [buffer._version, digest_of(buffer)] != marks
            }
    if not has_run:
        return tuple(s.name for s in network.layout.slots if s.is_buffer and not s.statistic)
    return tuple(name for name in buffers if name.rpartition(".")[0] not in writers)


def padding_rows(network: Network, sample: AnyExamples) -> Rows:
    """Those of embeddings whose table the loss reaches only by lookups with that `padding_idx`."""
    rows = {name: {row} for name, row in network.layout.padding}
    for batch in _made_up_batches(network, sample) if network.is_copied else ():
        network.load(network.initial, training=True)
        network.expect(len(sample))
        with suppress(Exception), network.seeded(0), torch.enable_grad():
            for name, row in _uses_of_weights(network, network.loss(batch)):
                rows.setdefault(name, set()).add(row)
            break
    return tuple((name, row) for name, (row, *others) in rows.items() if row >= 0 and not others)


def _uses_of_weights(network: Network, loss: Tensor) -> Iterator[tuple[str, int]]:
    """Each one's weight, and the row that it passes over or else -1."""
    names = dict(zip(map(id, network.trainable), network.trained_names, strict=True))
    for step in steps_of(loss):
        sources = [source for source, _ in step.next_functions]
        is_square = step.name().startswith("MulBackward") and len(set(sources)) == 1
        for source in () if is_square or step.name().startswith(_PENALTIES) else sources:
            if id(weight := getattr(source, "variable", None)) in names:
                row = getattr(step, "_saved_padding_idx", -1)
                yield names[id(weight)], row if 0 <= row < len(source.variable) else -1


def _made_up_batches(network: Network, sample: AnyExamples) -> Iterator[Any]:
    """On a GPU, an index out of range would end the process's use of it, so only 0 is safe."""
    for whole in (1, 0) if network.device.type == "cpu" else (0,):
        with network.seeded(whole):
            batch = network.batch(sample[np.arange(len(sample))])
            batch = tree_map_only(Tensor, partial(_made_up, whole), batch)
        yield batch


def _made_up(whole: int, like: Tensor) -> Tensor:
    return torch.rand_like(like) if like.is_floating_point() else torch.full_like(like, whole)
