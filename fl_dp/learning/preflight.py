"""A trial of the model and the task before any training. Each refusal has its remedy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Examples, opened
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.learning.bucketed import trains_in_buckets
from fl_dp.learning.constants import constant_buffers, padding_rows
from fl_dp.learning.gradient_trial import check_examples_count_alone, check_gradients, trial_loss
from fl_dp.learning.layout import Rows
from fl_dp.learning.network import Network
from fl_dp.learning.passing import check_copies, check_passes, surroundings_of
from fl_dp.learning.per_example import check_layers, fit_for_single_examples
from fl_dp.privacy.choices import mechanism_of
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
    warnings: list[str] = field(default_factory=list)
    # For `Network.keep_padding`.
    padding: Rows = ()


def check_model(
    network: Network,
    sample: AnyExamples,
    config: Config,
    original: nn.Module | None = None,
    more: Sequence[AnyExamples] = (),
) -> Findings:
    """`sample` is a few examples like those in training, and `original` the model as given.

    `more` such samples are tried only where the first leaves a doubt.
    """
    mechanism, before = mechanism_of(config.dp), surroundings_of(network)
    samples = [opened(each, apart=True) for each in (sample, *more)]
    sample = samples[0]
    with explained(network, sample):
        fit_task(network, sample)
        doubts = check_gradients(network, samples, original)
        check_copies(network, sample, before)
        if mechanism.private:
            check_passes(network, sample, before)
        padding = padding_rows(network, sample) if mechanism.private else ()
        if not mechanism.clips_examples:
            return Findings(constant_buffers(network, sample), doubts, padding)
        check_layers(network)
        check_single_example(network, sample, "dp=dp_sgd takes examples one by one")
        if network.has_own_task or getattr(network.task, "loss_function", None):
            doubts += check_examples_count_alone(network, samples)
        doubts += fit_for_single_examples(network, sample)
        network.bucketed = trains_in_buckets(network)
        doubts += [_NO_BUCKETS] * (network.fed_task is not None and not network.bucketed)
    return Findings((), doubts, padding)


def fit_task(network: Network, sample: AnyExamples) -> None:
    network.load(network.initial, training=False)
    if isinstance(network.task, Supervised) and isinstance(given := network.given_task, Supervised):
        with network.seeded(0), torch.enable_grad(), network.arithmetic():
            inputs, targets = network.batch(_copy(sample))
            network.task.check_suits(network.module, inputs, targets)
            scored = outputs_of(network.module, inputs)
            network.set_mode(training=True)
            network.expect(len(sample))
            trained = outputs_of(network.module, network.batch(_copy(sample))[0])
            fitted = fitted_to_modes(network.task, scored, trained, targets)
        # Its own copy of the loss has seen the sample.
        network.task = replace(fitted, loss_function=given.loss_function)
    elif isinstance(network.task, LanguageModel):
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            network.task.check_is_causal(network.module, network.device)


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
            remedy = f"Check collate and loss of {type(network.task).__name__}"
        remedy += "" if network.device.type == "cpu" else ", on a GPU unless you set device=cpu"
        raise InputError(f"model cannot train on {given}: {cause_of(error)}. {remedy}.") from error


def _copy(sample: AnyExamples) -> AnyExamples:
    """A model may work in place, and a slice of tensors is a view of the data."""
    return sample[np.arange(len(sample))]
