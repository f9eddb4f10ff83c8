"""From a model, a task and the data to a `Network` that has passed its trial."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Data, Records
from fl_dp.data.keys import listed
from fl_dp.learning.evaluation import Scores, scores_on
from fl_dp.learning.network import Network
from fl_dp.learning.preflight import check_model, check_single_example, explained
from fl_dp.learning.samples import Samples
from fl_dp.learning.training import examples_used
from fl_dp.notes import Note
from fl_dp.tasks.base import Task
from fl_dp.tasks.feeding import form_of, inputs_of, unused_texts
from fl_dp.tasks.feeds import TokenFeed
from fl_dp.tasks.supervised import Supervised

_LOSS_IN_TRAINING = (
    "The loss fails in eval mode, so the held-out loss is taken in training mode, with any "
    "dropout. The scores of an fl_dp.Task can give another."
)


def ready_network(
    model: nn.Module,
    task: Task,
    config: Config,
    data: Data,
    client_sizes: NDArray[np.int64],
    *,
    noises_constants: bool = False,
) -> tuple[Network, list[str], list[str], tuple[Note, ...]]:
    """The network, what to warn of, the names of its scores, and any caveat.

    Only a run that began in version 0.1 `noises_constants`, as it must go on as it began.
    """
    samples = Samples.of(data, config)
    sample, constants, is_confirmed = samples.first, set[str](), True
    # What a trial finds changes the network, which is then tried again.
    while True:
        network = Network(model, config, task, whole=False, constants=constants)
        found = check_model(network, samples, config, model)
        is_confirmed &= found.is_confirmed
        if noises_constants or not found.constants:
            break
        constants.update(found.constants)
    network.keep_padding(found.padding)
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
        scores = _trial_scores(network, sample, size)
        warnings += [_LOSS_IN_TRAINING] * network.loss_needs_training
        if isinstance(network.task, Supervised):
            spread = data.held_out[
                np.unique(np.linspace(0, len(data.held_out) - 1, 16).astype(int))
            ]
            singles = [network.batch(spread[row : row + 1]) for row in range(len(spread))]
            warnings += network.task.doubts(network.module, singles)
        if isinstance(sample, Records) and isinstance(getattr(task, "feed", None), TokenFeed):
            inputs = _first_inputs(task, sample)
            warnings += _unused_texts(inputs, config)
            # The first held-out example has said how all are fed.
            others = [_first_inputs(task, samples.witness)] if samples.witness else []
            is_confirmed &= len({form_of(each, config.data) for each in (inputs, *others)}) == 1
    network.load(network.initial, training=False)
    # Watching for them slows every operation.
    network.strays = network.strays or None
    if type(network.task) is Supervised:
        warnings.append(
            "The model's outputs do not match the labels in a way that a built-in task can score, "
            "so the loss is the only score. An fl_dp.Task can give others."
        )
    return network, warnings, list(scores), () if is_confirmed else (Note("settled_by_few"),)


def _trial_scores(network: Network, sample: AnyExamples, size: int) -> Scores:
    try:
        return scores_on(network, network.initial, sample, size)[0]
    except Exception:
        # If the loss was not at fault, the same error comes again.
        network.loss_needs_training = True
        return scores_on(network, network.initial, sample, size)[0]


def _first_inputs(task: Task, examples: Any) -> Any:
    return inputs_of(examples[:1].opened().read()[0], labelled=isinstance(task, Supervised))


def _unused_texts(inputs: Any, config: Config) -> list[str]:
    if not (unused := unused_texts(inputs, config.data)):
        return []
    return [
        f"The examples' texts {listed(unused)} do not reach the model. For a pair, call the two "
        "text and text_pair. If one text is all, name it with data.text."
    ]
