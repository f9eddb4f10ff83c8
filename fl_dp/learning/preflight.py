"""A trial of the model and the task before any training. Each refusal has its remedy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Examples, opened
from fl_dp.errors import InputError, RunError, cause_of, is_out_of_memory
from fl_dp.learning.bucketed import trains_in_buckets
from fl_dp.learning.constants import constant_buffers, padding_rows
from fl_dp.learning.gradient_trial import check_examples_count_alone, check_gradients, trial_loss
from fl_dp.learning.layout import Rows
from fl_dp.learning.network import Network
from fl_dp.learning.passing import check_copies, check_passes, surroundings_of
from fl_dp.learning.per_example import check_layers, fit_for_single_examples
from fl_dp.learning.samples import Samples
from fl_dp.privacy.choices import mechanism_of
from fl_dp.tasks.base import Task
from fl_dp.tasks.classification import EITHER_AXIS, Classification
from fl_dp.tasks.language_model import LanguageModel
from fl_dp.tasks.modes import fitted_to_modes
from fl_dp.tasks.outputs import outputs_of
from fl_dp.tasks.supervised import Supervised

_NO_BUCKETS = (
    "One pass of this model does not give each example's gradient, so dp=dp_sgd takes a slower "
    "way. Linear layers, embeddings and norms have the fast one, and so has plain LoRA."
)


@dataclass(frozen=True)
class Findings:
    # Float buffers that training left alone, such as a mask. Noise would only spoil them.
    constants: tuple[str, ...] = ()
    # For `Network.keep_padding`.
    padding: Rows = ()
    # How a built-in task takes the model's outputs.
    reading: tuple[Any, ...] = ()
    warnings: list[str] = field(default_factory=list, compare=False)
    # Whether other units' examples gave the same findings, where they had to.
    is_confirmed: bool = field(default=True, compare=False)


def check_model(
    network: Network, samples: Samples, config: Config, original: nn.Module | None = None
) -> Findings:
    """`samples` are like the examples in training, and `original` is the model as given."""
    mechanism, before, task = mechanism_of(config.dp), surroundings_of(network), network.given_task
    tried = [opened(each, apart=True) for each in (samples.first, *samples.further)]
    sample = tried[0]
    with explained(network, sample):
        fit_task(network, sample)
        doubts = check_gradients(network, tried, original)
        check_copies(network, sample, before)
        if mechanism.private:
            check_passes(network, sample, before)
        found = _findings(network, sample)
        is_confirmed = samples.witness is None or _confirms(network, task, samples.witness, found)
        if mechanism.clips_examples:
            check_layers(network)
            check_single_example(network, sample, "dp=dp_sgd takes examples one by one")
            if network.has_own_task or getattr(network.task, "loss_function", None):
                doubts += check_examples_count_alone(network, tried)
            doubts += fit_for_single_examples(network, sample)
            network.bucketed = trains_in_buckets(network)
            doubts += [_NO_BUCKETS] * (network.fed_task is not None and not network.bucketed)
    return replace(found, warnings=doubts, is_confirmed=is_confirmed)


def _findings(network: Network, sample: AnyExamples) -> Findings:
    reading = network.task.reading() if isinstance(network.task, Supervised) else ()
    return Findings(constant_buffers(network, sample), padding_rows(network, sample), reading)


def _confirms(network: Network, task: Task, witness: AnyExamples, found: Findings) -> bool:
    """`task` is the one that has seen no example."""
    if not network.is_copied and isinstance(witness, Examples):
        # Stock layers on tensors of one shape take no other way for any value.
        return True
    if not len(witness):
        # There is no other unit to ask, and only a buffer's fate is likely to follow from values.
        return not any(slot.is_buffer for slot in network.layout.slots)
    fitted, network.task = network.given_task, task
    try:
        fit_task(network, witness := opened(witness, apart=True))
        return _findings(network, witness) == found
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    finally:
        network.task = fitted


def fit_task(network: Network, sample: AnyExamples) -> None:
    network.load(network.initial, training=False)
    if isinstance(given := network.given_task, Supervised):
        # A batch may be padded to as many positions as there are classes, and a lone example not.
        fitted = _fitted(network, sample)
        is_unclear = EITHER_AXIS in fitted.notes or type(fitted) is Supervised
        may_be_padded = not (isinstance(sample, Examples) or fitted.single_labels)
        for row in range(len(sample)) if is_unclear and may_be_padded else ():
            with suppress(Exception):
                alone = _fitted(network, sample[row : row + 1])
                if isinstance(alone, Classification) and EITHER_AXIS not in alone.notes:
                    fitted = alone
                    break
        # Its own copy of the loss has seen the sample.
        network.task = replace(fitted, loss_function=given.loss_function)
    elif isinstance(network.task, LanguageModel):
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            network.task.check_is_causal(network.module, network.device)


def _fitted(network: Network, sample: AnyExamples) -> Supervised:
    network.load(network.initial, training=False)
    task = cast(Supervised, network.task)
    with network.seeded(0), torch.enable_grad(), network.arithmetic():
        inputs, targets = network.batch(_copy(sample))
        task.check_suits(network.module, inputs, targets)
        scored = outputs_of(network.module, inputs)
        network.set_mode(training=True)
        network.expect(len(sample))
        seen = scored, outputs_of(network.module, network.batch(_copy(sample))[0]), targets
        if network.device.type != "cpu":
            # The loss is tried on values that it may not take, which would end the use of a GPU.
            seen = tree_map_only(Tensor, Tensor.cpu, seen)
            if isinstance(task.loss_function, nn.Module):
                task.loss_function.cpu()
        return fitted_to_modes(task, *seen)


def check_single_example(network: Network, sample: AnyExamples, reason: str) -> None:
    try:
        network.gradients(trial_loss(network, sample[:1]))
    except Exception as error:
        raise InputError(
            f"The model or its loss fails on a batch of one example, and {reason}: "
            f"{cause_of(error)}. If it calls squeeze(), name the dimension, as in squeeze(-1). If "
            "it compares the examples of a batch, it needs dp=update_gaussian and larger batches."
        ) from error


@contextmanager
def explained(network: Network, sample: AnyExamples) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        given = "these examples"
        if isinstance(sample, Examples):
            given = f"inputs of shape {tuple(sample.inputs.shape[1:])}"
        remedy = "It must map a batch to a tensor that the loss accepts"
        if isinstance(network.task, LanguageModel):
            remedy = "It must map a batch of token ids to the vocabulary's scores at each position"
        elif not isinstance(network.task, Supervised):
            remedy = f"Check collate, loss and scores of {type(network.task).__name__}"
        remedy += "" if network.device.type == "cpu" else ", on a GPU unless you set device=cpu"
        raise InputError(f"model cannot train on {given}: {cause_of(error)}. {remedy}.") from error


def _copy(sample: AnyExamples) -> AnyExamples:
    """A model may work in place, and a slice of tensors is a view of the data."""
    return sample[np.arange(len(sample))]
