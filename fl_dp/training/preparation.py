"""From a model, a task and some examples to a `Network` that has passed its checks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from warnings import warn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, RunError, cause_of, is_out_of_memory
from fl_dp.base.notes import Note
from fl_dp.data.examples import AnyExamples, Data, Examples, Records, opened
from fl_dp.data.keys import listed
from fl_dp.privacy.choices import mechanism_of
from fl_dp.training.batch_norm import notes_on
from fl_dp.training.buckets import bucket_task, trains_in_buckets
from fl_dp.training.checks.gradients import (
    check_examples_count_alone,
    check_gradients,
    constant_buffers,
    padding_rows,
    probed,
    trial_loss,
)
from fl_dp.training.checks.per_example import check_layers, fit_for_single_examples
from fl_dp.training.checks.state import check_copies, check_passes, surroundings_of
from fl_dp.training.class_weights import weighting_for
from fl_dp.training.evaluation import Scores, scores_on
from fl_dp.training.layout import Rows
from fl_dp.training.local import examples_used
from fl_dp.training.modelling import first_inputs
from fl_dp.training.network import Network
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import EITHER_AXIS, Classification
from fl_dp.training.tasks.feeds import TokenFeed, form_of, unused_texts
from fl_dp.training.tasks.language import TokenTask
from fl_dp.training.tasks.supervised import Supervised, fitted_to_modes, outputs_of

_SIZE, _MOST_FURTHER = 4, 15


@dataclass(frozen=True)
class Samples:
    first: AnyExamples
    # Tried only where the first leaves a doubt.
    further: tuple[AnyExamples, ...] = ()
    # Of other units than the first, where both are protected. What the trial settles shows in the
    # released model, so the two must agree on it: then no one unit has settled it.
    witness: AnyExamples | None = None

    @classmethod
    def of(cls, data: Data, config: Config) -> "Samples":
        held_out, rows = data.held_out, np.arange(len(data.held_out))
        count = min(len(rows) // _SIZE, _MOST_FURTHER)
        # The examples may be sorted.
        spread = np.linspace(0, len(rows) - 1, count * _SIZE).astype(int)
        further = tuple(held_out[spread[start::count]] for start in range(count))
        is_protected = any(note.code == "held_out_scores" for note in data.caveats)
        if not (is_protected and mechanism_of(config.dp).private):
            return cls(_few(data, rows), further)
        if config.data.split == "clients":
            return cls(_few(data, rows), further, data.train[np.arange(_SIZE) % len(data.train)])
        units = data.held_out_owners
        if units is None or mechanism_of(config.dp).clips_examples:
            units = rows
        if data.held_out_persons and mechanism_of(config.dp).clips_examples:
            units = data.held_out_persons.of_rows
        is_other = (units - units[0]) % 2 == 1
        return cls(_few(data, rows[~is_other]), further, _few(data, rows[is_other]))


def _few(data: Data, rows: NDArray[np.int64]) -> AnyExamples:
    """The first few of `rows` or, if those are of one class, half from others."""
    chosen = rows[:_SIZE].copy()
    if len(rows) and data.classes and isinstance(data.held_out, Examples):
        labels = data.held_out.targets.reshape(-1).numpy()
        others = rows[labels[rows] != labels[rows[0]]][: len(chosen) // 2]
        if len(others) and (labels[chosen] == labels[rows[0]]).all():
            chosen[-len(others) :] = others
    # Always as many, since a layer may treat a lone example in another way.
    return data.held_out[np.resize(chosen, _SIZE) if len(chosen) else chosen]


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
    # How a built-in task takes the model's outputs, and how its class weights act.
    reading: tuple[Any, ...] = ()
    warnings: list[str] = field(default_factory=list, compare=False)
    # Whether other units' examples gave the same findings, where they had to.
    is_confirmed: bool = field(default=True, compare=False)


def prepare_network(
    model: nn.Module,
    config: Config,
    task: Task | None,
    trial: Callable[[Network], Findings],
    *,
    whole: bool = True,
    released: Collection[str] = (),
) -> tuple[Network, Findings]:
    """Make the network that every door trains: constants frozen, and padding kept from noise.

    `trial` is `check_model` on examples that no one unit decides, or `probe` where there are none.
    With `whole`, the network exchanges the whole state dict, and not only the released tensors.
    Those that a resumed run has `released` so far are never frozen.
    """
    constants, is_confirmed = set[str](), True
    # What a trial finds changes the network, which is then tried again.
    while True:
        network = Network(model, config, task, whole=whole, constants=constants)
        found = trial(network)
        is_confirmed &= found.is_confirmed
        if not (new := set(found.constants).difference(released)):
            break
        constants |= new
    network.keep_padding(found.padding)
    warnings = [*notes_on(network.batch_norm, config), *found.warnings]
    if constants:
        warnings.append(
            f"The buffers {listed(sorted(constants))} did not change in a trial of training, and "
            "are frozen. If they are constants, name them in finetune.freeze=[...]; if not, "
            "write to them at every step."
        )
    frozen = tuple(sorted(constants))
    return network, replace(found, constants=frozen, warnings=warnings, is_confirmed=is_confirmed)


def network_without_data(model: nn.Module, config: Config) -> Network:
    """Prepare the network from the model alone, as a strategy, a mod and the service must."""
    network, found = prepare_network(model, config, None, probe)
    for warning in found.warnings:
        warn(warning, stacklevel=3)
    return network


def network_for_client(
    model: nn.Module, config: Config, task: Task | None, examples: AnyExamples, *, fits_task: bool
) -> tuple[Network, list[str]]:
    """Prepare that same network, and check it on a client's examples. Return any warnings too.

    Which tensors get noise shows in a reply, so private examples must not decide that.
    """
    network, found = prepare_network(model, config, task, probe)
    mechanism, sample = mechanism_of(config.dp), examples[:_SIZE]
    if not len(examples):
        return network, []
    if mechanism.clips_examples:
        given, checked = network.given_task, check_model(network, Samples(sample), config, model)
        # One by one too, so that an example that fails is not taken for a disagreement.
        others = examples[_SIZE : 2 * _SIZE]
        witnesses = [others, *(others[row : row + 1] for row in range(len(others)))]
        if len(others) > 1 and not any(_confirms(network, given, w, checked) for w in witnesses):
            raise InputError(
                "The first examples disagree on how the model's outputs meet their labels, so one "
                "of them would decide how all are trained. Check the labels, or give a task."
            )
        return network, [*notes_on(network.batch_norm, config), *checked.warnings]
    before = surroundings_of(network)
    # Its data may be anything, and whatever is wrong with it shows in `fit`.
    with suppress(Exception):
        if fits_task:
            fit_task(network, sample)
    check_copies(network, sample, before)
    if mechanism.private:
        check_passes(network, sample, before)
        # One example alone leaves BatchNorm's statistics as they are.
        if not network.has_stock_layers and len(sample) > 1:
            unfrozen = Network(model, config, network.given_task) if found.constants else network
            return network, _other_constants(unfrozen, sample, found.constants)
    return network, []


def _other_constants(network: Network, sample: AnyExamples, frozen: Sequence[str]) -> list[str]:
    """Warn where private examples show other constants. A refusal would tell the server so."""
    try:
        constants = constant_buffers(network, sample)
    except Exception:
        return []
    warnings = []
    if missed := sorted(set(constants) - set(frozen)):
        warnings.append(
            f"Training leaves the buffers {listed(missed)} unchanged, and noise will spoil them. "
            f"Add finetune.freeze=[{','.join(missed)}] to the overrides of the clients and the "
            "strategy."
        )
    if changing := sorted(set(frozen) - set(constants)):
        warnings.append(
            f"Training changes the buffers {listed(changing)}, but a plain call of the model does "
            "not, so they are frozen. Write to them in every call of the model's forward."
        )
    return warnings


def check_model(
    network: Network, samples: Samples, config: Config, original: nn.Module | None = None
) -> Findings:
    """Try the model on `samples`, and refuse what cannot train safely. `original` is the user's."""
    mechanism, before, task = mechanism_of(config.dp), surroundings_of(network), network.given_task
    tried = [opened(each, apart=True) for each in (samples.first, *samples.further)]
    sample = tried[0]
    with explained(network, sample):
        fit_task(network, sample)
        check_scores_tokens(network, tried, "the examples that were tried")
        warnings = check_gradients(network, tried, original)
        check_copies(network, sample, before)
        if mechanism.private:
            check_passes(network, sample, before)
        found = _findings(network, sample)
        is_confirmed = samples.witness is None or _confirms(network, task, samples.witness, found)
        if mechanism.clips_examples:
            check_layers(network)
            check_single_example(network, sample, "dp=dp_sgd takes examples one by one")
            if network.has_own_task or getattr(network.task, "loss_function", None):
                warnings += check_examples_count_alone(network, tried)
            warnings += fit_for_single_examples(network, sample)
            network.fast_paths.buckets = trains_in_buckets(network)
            warnings += [_NO_BUCKETS] * (
                bucket_task(network) is not None and not network.fast_paths.buckets
            )
    return replace(found, warnings=warnings, is_confirmed=is_confirmed)


def check_scores_tokens(network: Network, parts: Iterable[AnyExamples], name: str) -> None:
    """Look for one example with a token to score. One that raises does not end the search."""
    if not isinstance(task := network.task, TokenTask):
        return
    fault: Exception = InputError(
        f"None of {name} has a token to score. A chat needs a message whose role is assistant, a "
        "text two tokens, and labels some that are not -100."
    )
    with network.seeded(0):
        for one in (part[row : row + 1] for part in parts for row in range(len(part))):
            try:
                if task.weight(network.batch(opened(one))):
                    return
            except Exception as error:
                fault = error
    raise fault


def probe(network: Network) -> Findings:
    """What `check_model` would find of constants and padding, from the model alone."""
    return Findings(*probed(network)) if network.is_private else Findings()


def _findings(network: Network, sample: AnyExamples) -> Findings:
    reading = network.task.reading() if isinstance(network.task, Supervised) else ()
    reading += (weighting_for(network, sample),)
    return Findings(constant_buffers(network, sample), padding_rows(network, sample), reading)


def _confirms(network: Network, task: Task, witness: AnyExamples, found: Findings) -> bool:
    """Whether `witness` gives the same findings. `task` is the one that has seen no example."""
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
    elif isinstance(network.task, TokenTask):
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            network.task.check_model(network.module, network.device)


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
        if isinstance(network.task, TokenTask):
            remedy = "It must map a batch of token ids to scores at each position"
        elif not isinstance(network.task, Supervised):
            remedy = f"Check collate, loss and scores of {type(network.task).__name__}"
        remedy += "" if network.device.type == "cpu" else ", on a GPU unless you set device=cpu"
        raise InputError(f"model cannot train on {given}: {cause_of(error)}. {remedy}.") from error


def _copy(sample: AnyExamples) -> AnyExamples:
    """Copy the examples, since a model may work in place and a slice is a view of the data."""
    return sample[np.arange(len(sample))]


_LOSS_IN_TRAINING = (
    "The loss fails in eval mode, so the held-out loss is taken in training mode, with any "
    "dropout. The scores of an fl_dp.Task can give another."
)


def network_for_run(
    model: nn.Module,
    task: Task,
    config: Config,
    data: Data,
    client_sizes: NDArray[np.int64],
    released: Collection[str] = (),
) -> tuple[Network, list[str], list[str], tuple[Note, ...]]:
    """Prepare a run's network. Return it, its warnings, its scores' names, and any caveat."""
    samples = Samples.of(data, config)
    network, found = prepare_network(
        model,
        config,
        task,
        partial(check_model, samples=samples, config=config, original=model),
        whole=False,
        released=released,
    )
    sample, warnings, is_confirmed = samples.first, found.warnings, found.is_confirmed
    size = config.train.batch_size
    if size == 1 or (examples_used(client_sizes, config.train) % size == 1).any():
        check_single_example(network, sample, "some client's last batch is one")
    with explained(network, sample):
        check_scores_tokens(network, [data.train], "the training examples")
        scores = _trial_scores(network, sample, size)
        warnings += [_LOSS_IN_TRAINING] * network.loss_needs_training
        if isinstance(network.task, Supervised):
            spread = data.held_out[
                np.unique(np.linspace(0, len(data.held_out) - 1, 16).astype(int))
            ]
            singles = [network.batch(spread[row : row + 1]) for row in range(len(spread))]
            warnings += network.task.warnings_about(network.module, singles)
        if isinstance(sample, Records) and isinstance(getattr(task, "feed", None), TokenFeed):
            inputs = first_inputs(sample.opened(), task)
            warnings += _unused_texts(inputs, config)
            # The first held-out example has said how all are fed.
            witness = cast(Records | None, samples.witness)
            others = [first_inputs(witness.opened(), task)] if witness else []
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


def _unused_texts(inputs: Any, config: Config) -> list[str]:
    if not (unused := unused_texts(inputs, config.data)):
        return []
    return [
        f"The examples' texts {listed(unused)} do not reach the model. Name those that should "
        "with data.text, as in data.text=[A,B] for a pair."
    ]
