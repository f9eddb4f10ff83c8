"""What of a model training leaves alone, and noise would only spoil."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from fl_dp.config.schema import TrainConfig
from fl_dp.data.examples import AnyExamples
from fl_dp.learning.gradient_trial import trial_loss
from fl_dp.learning.layout import Rows
from fl_dp.learning.network import Network
from fl_dp.learning.resident import digest_of
from fl_dp.learning.training import descend, ordinary_steps
from fl_dp.tasks.outputs import steps_of

# A penalty on the weights leaves a row of zeros as it is.
_PENALTIES = ("PowBackward", "AbsBackward", "NormBackward", "LinalgVectorNormBackward")


def constant_buffers(network: Network, sample: AnyExamples) -> tuple[str, ...]:
    """Those of layers that write to none of their buffers: one with a counter may write later."""
    buffers = [slot.name for slot in network.layout.slots if slot.is_buffer]
    if not buffers:
        return ()
    network.load(network.initial, training=True)
    state = network.tensors()
    before = {
        name: (buffer, buffer._version, digest_of(buffer))
        for name, buffer in network.module.named_buffers()
        if name in state
    }
    settings = TrainConfig(epochs=2, lr=1e-3)
    with ordinary_steps(network, sample, settings, np.random.default_rng(0)) as steps:
        descend(network, steps, settings)
    state = network.tensors()
    writers = {
        name.rpartition(".")[0]
        for name, (buffer, *marks) in before.items()
        if state[name] is not buffer or [buffer._version, digest_of(buffer)] != marks
    }
    return tuple(name for name in buffers if name.rpartition(".")[0] not in writers)


def padding_rows(network: Network, sample: AnyExamples) -> Rows:
    """Those of embeddings whose table the loss reaches only by lookups with that `padding_idx`."""
    rows = {name: {row} for name, row in network.layout.padding}
    if network.is_copied:
        for name, row in _uses_of_weights(network, trial_loss(network, sample)):
            rows.setdefault(name, set()).add(row)
    found = ((name, row) for name, (row, *others) in rows.items() if row >= 0 and not others)
    return tuple(sorted(found))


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
