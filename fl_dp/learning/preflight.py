"""A trial of the model and the task before any training. Each refusal has its remedy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from fl_dp.config.schema import Config, TrainConfig
from fl_dp.data.examples import AnyExamples, Examples, opened
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.learning.bucketed import trains_in_buckets
from fl_dp.learning.network import Network
from fl_dp.learning.passing import check_copies, check_passes, surroundings_of
from fl_dp.learning.per_example import check_layers, fit_for_single_examples
from fl_dp.learning.resident import digest_of
from fl_dp.learning.training import descend, ordinary_steps
from fl_dp.privacy.choices import mechanism_of
from fl_dp.tasks.language_model import LanguageModel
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


def check_model(
    network: Network, sample: AnyExamples, config: Config, original: nn.Module | None = None
) -> Findings:
    """`sample` is a few examples like those in training, and `original` the model as given."""
    mechanism, before = mechanism_of(config.dp), surroundings_of(network)
    sample = opened(sample, apart=True)
    with explained(network, sample):
        fit_task(network, sample)
        doubts = _check_gradients(network, sample, original)
        check_copies(network, sample, before)
        if mechanism.private:
            check_passes(network, sample, before)
        if not mechanism.clips_examples:
            return Findings(_constant_buffers(network, sample), doubts)
        check_layers(network)
        check_single_example(network, sample, "dp=dp_sgd takes examples one by one")
        doubts += fit_for_single_examples(network, sample)
        network.bucketed = trains_in_buckets(network)
        doubts += [_NO_BUCKETS] * (network.fed_task is not None and not network.bucketed)
    return Findings((), doubts)


def fit_task(network: Network, sample: AnyExamples) -> None:
    network.load(network.initial, training=False)
    if isinstance(network.task, Supervised) and isinstance(given := network.given_task, Supervised):
        with network.seeded(0), torch.enable_grad(), network.arithmetic():
            fitted = network.task.fitted_to(network.module, network.batch(_copy(sample)))
        # Its own copy of the loss has seen the sample.
        network.task = replace(fitted, loss_function=given.loss_function)
    elif isinstance(network.task, LanguageModel):
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            network.task.check_is_causal(network.module, network.device)


def check_single_example(network: Network, sample: AnyExamples, reason: str) -> None:
    try:
        torch.autograd.grad(_loss(network, sample[:1]), network.trainable, allow_unused=True)
    except Exception as error:
        raise InputError(
            f"The model or its loss fails on a batch of one example, and {reason}: "
            f"{cause_of(error)}. If it calls squeeze(), name the dimension, as in squeeze(-1)."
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
        raise InputError(f"model cannot train on {given}: {cause_of(error)}. {remedy}.") from error


def _copy(sample: AnyExamples) -> AnyExamples:
    """A model may work in place, and a slice of tensors is a view of the data."""
    return sample[np.arange(len(sample))]


def _loss(network: Network, sample: AnyExamples) -> Tensor:
    network.load(network.initial, training=False)
    with network.seeded(0), torch.enable_grad():
        return network.loss(network.batch(_copy(sample)))


def _check_gradients(
    network: Network, sample: AnyExamples, original: nn.Module | None
) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        loss = _loss(network, sample)
    # torch only warns when it compares every output with every target.
    found = [f"The loss: {w.message}" for w in caught if "due to broadcasting" in str(w.message)][
        :1
    ]
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise InputError(
            "The loss must be one number, as a tensor that is computed from the model's outputs. "
            "Take the batch's mean, and call neither item() nor detach()."
        )
    outside = _weights_in(loss) - set(map(id, network.module.parameters()))
    gradients = torch.autograd.grad(loss, network.trainable, allow_unused=True)
    if outside and original is not None:
        _check_leaves_original(network, sample, original)
    if all(gradient is None for gradient in gradients):
        raise InputError("The loss depends on no trainable weight of the model. Check both.")
    if outside:
        found.append(
            "The loss has parameters outside the model, which are not trained. If they should be, "
            "make them part of the model."
        )
    return found


def _check_leaves_original(network: Network, sample: AnyExamples, original: nn.Module) -> None:
    with network.keeping(list(original.parameters())):
        reached = _weights_in(_loss(network, sample))
    for name, weight in original.named_parameters():
        if id(weight) in reached:
            raise InputError(
                f"The loss uses {name} of the model that you gave, but a run trains a copy, so the "
                "term would be lost. Write an fl_dp.Task, whose loss(model, batch) gets the copy."
            )


def _weights_in(loss: Tensor) -> set[int]:
    return {id(leaf) for leaf in _leaves_of(loss) if isinstance(leaf, nn.Parameter)}


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [following for following, _ in step.next_functions]
            if hasattr(step, "variable"):
                yield step.variable


def _constant_buffers(network: Network, sample: AnyExamples) -> tuple[str, ...]:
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
