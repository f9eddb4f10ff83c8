"""A trial of the model and the task before any training. Each refusal has its remedy."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_dp.config.schema import Config, TrainConfig
from fl_dp.data.examples import AnyExamples, Examples
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.learning.bucketed import trains_in_buckets
from fl_dp.learning.network import Network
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
_KEEPS_MORE = (
    "One batch gave two losses, so the model or the task keeps something that is not reset between "
    "clients. A random generator of its own does no harm. Anything from the data passes to the "
    "next client, and then the guarantee does not hold: keep it in an attribute of the model."
)


@dataclass(frozen=True)
class Findings:
    # Float buffers that training left alone, such as a mask. Noise would only spoil them.
    constants: tuple[str, ...] = ()
    # Large frozen tensors that training changed all the same.
    volatile: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)


def check_model(
    network: Network, sample: AnyExamples, config: Config, original: nn.Module | None = None
) -> Findings:
    """`sample` is a few examples like those in training, and `original` the model as given."""
    watched = {name: (t, t._version, digest_of(t)) for name, t in network.resident.watched.items()}
    by_example = mechanism_of(config.dp).clips_examples

    def volatile() -> tuple[str, ...]:
        state = network.tensors()
        return tuple(
            name
            for name, (tensor, *marks) in watched.items()
            if state[name] is not tensor or [tensor._version, digest_of(tensor)] != marks
        )

    try:
        with explained(network, sample):
            fit_task(network, sample)
            doubts = _check_gradients(network, sample, original)
            if mechanism_of(config.dp).private and _remembers(network, sample):
                doubts.append(_KEEPS_MORE)
            if by_example:
                check_layers(network)
                check_single_example(network, sample, "dp=dp_sgd takes examples one by one")
                doubts += fit_for_single_examples(network, sample)
                network.bucketed = trains_in_buckets(network)
                doubts += [_NO_BUCKETS] * (network.fed_task is not None and not network.bucketed)
            constants = () if by_example else _constant_buffers(network, sample)
    except RunError:
        # A frozen tensor that changed ends the trial, and the caller can make room for it.
        if not volatile():
            raise
        constants, doubts = (), []
    return Findings(constants, volatile(), doubts)


def fit_task(network: Network, sample: AnyExamples) -> None:
    network.load(network.initial, training=False)
    if isinstance(network.task, Supervised):
        with network.seeded(0), torch.enable_grad(), network.arithmetic():
            network.task = network.task.fitted_to(network.module, network.batch(_copy(sample)))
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
    reached = {id(leaf) for leaf in _leaves_of(loss) if isinstance(leaf, nn.Parameter)}
    outside = reached - set(map(id, network.module.parameters()))
    for name, weight in original.named_parameters() if original is not None else ():
        if id(weight) in outside:
            raise InputError(
                f"The loss uses {name} of the model that you gave, but a run trains a copy, so the "
                "term would be lost. Write an fl_dp.Task, whose loss(model, batch) gets the copy."
            )
    gradients = torch.autograd.grad(loss, network.trainable, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise InputError("The loss depends on no trainable weight of the model. Check both.")
    if outside:
        found.append(
            "The loss has parameters outside the model, which are not trained. If they should be, "
            "make them part of the model."
        )
    return found


def _remembers(network: Network, sample: AnyExamples) -> bool:
    """Whether another batch in between changes a batch's loss, as through a global variable."""
    if network.is_stock:
        return False

    def loss(batch: Any) -> float:
        network.load(network.initial, training=True)
        with network.seeded(0), torch.enable_grad():
            return network.loss(batch).item()

    with network.seeded(0):
        batch, other = map(network.batch, (_copy(sample), sample[np.zeros(len(sample), int)]))
    try:
        first, _, again = map(loss, (copy.deepcopy(batch), other, batch))
    except RunError:
        raise
    except Exception:
        # Such as on a sample of one. A fault that matters shows in training, with its cause.
        return False
    return math.isfinite(first) and not math.isclose(first, again, rel_tol=1e-5)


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
    # The trial also shows which frozen tensors training changes.
    if not buffers and not network.resident.watched:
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
