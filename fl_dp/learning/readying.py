"""From a model, a task and the data to a `Network` that has passed its trial."""

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Data, Examples
from fl_dp.data.keys import listed
from fl_dp.learning.evaluation import scores_on
from fl_dp.learning.network import Network
from fl_dp.learning.preflight import check_model, check_single_example, explained
from fl_dp.learning.training import examples_used
from fl_dp.tasks.base import Task
from fl_dp.tasks.supervised import Supervised

_TRIAL_EXAMPLES = 4


def ready_network(
    model: nn.Module,
    task: Task,
    config: Config,
    data: Data,
    client_sizes: NDArray[np.int64],
    *,
    noises_constants: bool = False,
) -> tuple[Network, list[str], list[str]]:
    """The network, what to warn of, and the names of its scores.

    Only a run that began in version 0.1 `noises_constants`, as it must go on as it began.
    """
    sample, constants = _sample(data), set[str]()
    # What a trial finds changes the network, which is then tried again.
    while True:
        network = Network(model, config, task, whole=False, constants=constants)
        found = check_model(network, sample, config, model)
        if noises_constants or not found.constants:
            break
        constants.update(found.constants)
    warnings = found.warnings
    if buffers := sorted(constants or found.constants):
        treated = "get noise, as they did when this run began" if found.constants else "are frozen"
        warnings.append(
            f"The buffers {listed(buffers)} did not change in a trial of training, and {treated}. "
            "If they are constants, name them in finetune.freeze for new runs; if not, write to "
            "them at every step."
        )
    size = config.train.batch_size
    if size == 1 or (examples_used(client_sizes, config.train) % size == 1).any():
        check_single_example(network, sample, "some client's last batch is one")
    with explained(network, sample):
        scores, _ = scores_on(network, network.initial, sample, size)
        if isinstance(network.task, Supervised):
            spread = data.held_out[
                np.unique(np.linspace(0, len(data.held_out) - 1, 16).astype(int))
            ]
            singles = [network.batch(spread[row : row + 1]) for row in range(len(spread))]
            warnings += network.task.doubts(network.module, singles)
    network.load(network.initial, training=False)
    if type(network.task) is Supervised:
        warnings.append(
            "The model's outputs do not match the labels in a way that a built-in task can score, "
            "so the loss is the only score. An fl_dp.Task can give others."
        )
    return network, warnings, list(scores)


def _sample(data: Data) -> AnyExamples:
    """The first few held-out examples or, if those are of one class, half from others."""
    held_out, rows = data.held_out, np.arange(min(len(data.held_out), _TRIAL_EXAMPLES))
    if data.classes and isinstance(held_out, Examples):
        labels = held_out.targets.reshape(-1).numpy()
        others = np.flatnonzero(labels != labels[0])[: len(rows) // 2]
        if len(others) and (labels[rows] == labels[0]).all():
            rows[-len(others) :] = others
    return held_out[rows]
