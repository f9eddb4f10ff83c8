"""Whether training would learn anything, and which tensors it would leave to the noise."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fl_dp.base.config.schema import TrainConfig
from fl_dp.base.errors import InputError
from fl_dp.data.examples import AnyExamples, Examples
from fl_dp.data.keys import listed
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.checks.state import surroundings_of
from fl_dp.training.layout import Arrays, Rows
from fl_dp.training.local import descend, ordinary_steps
from fl_dp.training.network import Network, gradients_of
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.supervised import steps_of, weights_in

# A rare event or a rare branch may need several batches. None is tried once all is clear.
_TRIES_FOR_A_TENSOR, _USUAL_TRIES, _TRIES_FOR_ANY = 4, 6, 16
_MANY_WEIGHTS = 2**20
# Of what a batch's examples do together.
_LENGTHS, _SIDES = (4, 1, 8, 16, 32, 64, 128), (32, 28, 8, 16, 64, 96, 128, 224)
_LITTLE, _MOST = 0.1, 0.6
COMPARING = (
    "A loss that compares examples, such as Cox's or a contrastive one, needs dp=update_gaussian, "
    "or examples that each hold all that is compared."
)


def trial_loss(
    network: Network,
    examples: AnyExamples,
    seed: int = 0,
    *,
    weights: Arrays | None = None,
    made_up: bool = False,
) -> Tensor:
    """Compute the loss as in training. With `made_up`, random numbers replace its floats."""
    network.load(weights or network.initial, training=True)
    network.expect(len(examples))
    with network.seeded(seed), torch.enable_grad():
        # A model may work in place, and a slice of tensors is a view of the data.
        batch = network.batch(examples[np.arange(len(examples))])
        return network.loss(tree_map_only(Tensor, _made_up, batch) if made_up else batch)


def check_gradients(
    network: Network, samples: Sequence[AnyExamples], original: nn.Module | None
) -> list[str]:
    """Refuse a model and loss that would learn nothing, and return what to warn of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        loss = trial_loss(network, samples[0])
    # torch only warns when it compares every output with every target.
    found = [f"The loss: {w.message}" for w in caught if "due to broadcasting" in str(w.message)]
    del found[1:]
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise InputError(
            "In training mode the loss must be one number, as a tensor that is computed from the "
            "model's outputs. Take the batch's mean, call neither item() nor detach(), and "
            "leave gradients on."
        )
    outside = weights_in(loss) - set(map(id, network.module.parameters()))
    first = gradients_of(loss, network.trainable)
    if outside and original is not None:
        _check_leaves_original(network, samples[0], original)
    if outside:
        found.append(
            "The loss has parameters outside the model, which are not trained. If they should be, "
            "make them part of the model."
        )
    return found + _check_arrival(network, samples, first)


def check_examples_count_alone(network: Network, samples: Sequence[AnyExamples]) -> list[str]:
    """Refuse a loss that learns from a batch of examples, and next to nothing from any one alone.

    With a mean over examples, other examples change a batch's gradient no more than a lone one's.
    """
    alone = together = 0.0
    least = min(len(samples), 2 if sum(network.layout.sizes) > _MANY_WEIGHTS else _USUAL_TRIES)
    for seed, sample in enumerate(islice(cycle(samples), _TRIES_FOR_ANY)):
        if seed >= least and alone > _MOST * together:
            break
        with suppress(Exception):
            found = _effects_of_examples(network, sample, seed)
            alone, together = max(alone, found[0]), max(together, found[1])
    if alone < _LITTLE * together:
        raise InputError(
            "dp=dp_sgd takes the loss of each example alone, and this loss gives a lone example "
            f"next to no gradient, so the model would learn only noise. {COMPARING}"
        )
    lost = "dp=dp_sgd takes the loss of each example alone, which loses much of this one."
    return [f"{lost} {COMPARING}"] if alone < _MOST * together else []


def _effects_of_examples(network: Network, sample: AnyExamples, seed: int) -> tuple[float, float]:
    """Measure how far the gradient moves with one example, and with a batch's examples.

    These are differences, as a penalty on the weights says nothing of the data.
    """

    def gradient(rows: Sequence[int]) -> Tensor:
        flat = network.flat_gradient(trial_loss(network, sample[np.array(rows)], seed))
        return flat if flat.isfinite().all() else torch.zeros_like(flat)

    rows = range(len(sample))
    first, repeated = gradient([0]), gradient([0] * len(rows))
    moves = {row: float((gradient([row]) - first).norm()) for row in rows[1:]}
    row, alone = max(moves.items(), key=lambda move: move[1])
    # A loss that sums its examples moves so many times as far.
    is_sum = (gradient([row] * len(rows)) - repeated).norm() > (len(rows) + 1) / 2 * alone > 0
    return alone, float((gradient(rows) - repeated).norm()) / (len(rows) if is_sum else 1)


def _check_arrival(network: Network, samples: Sequence[AnyExamples], first: list[Any]) -> list[str]:
    unreached = {n for n, found in zip(network.trained_names, first, strict=True) if found is None}
    moves = any(found is not None and found.any() for found in first)
    is_meant = not moves and _is_zeroed_on_purpose(network, trial_loss(network, samples[0]))
    further = _further_gradients(network, samples)
    for tries in range(_TRIES_FOR_ANY):
        if (moves or is_meant) and (not unreached or tries >= _TRIES_FOR_A_TENSOR):
            break
        for name, found in zip(network.trained_names, next(further), strict=False):
            if found is not None:
                unreached.discard(name)
                moves |= bool(found.any())
    if len(unreached) == len(first):
        raise InputError(
            "In training mode the loss depends on no trainable weight of the model. Check both for "
            "detach() and no_grad()."
        )
    if not moves and not is_meant:
        raise InputError(
            "The loss gives every weight a gradient of zero, whatever the examples, so the model "
            "would learn nothing. Check it for rounding, sign or argmax, and for a softmax over "
            "one output."
        )
    if not unreached:
        return [] if moves else ["The loss or its gradient is multiplied by zero, so far."]
    names = [name for name in network.trained_names if name in unreached]
    return [
        f"The trainable tensors {listed(names, most=8)} got no gradient in a trial of training. If "
        "they are unused, name them in finetune.freeze, which spares them any noise. If not, look "
        "for detach(), no_grad(), or a reentrant checkpoint whose inputs need no gradient."
    ]


def _further_gradients(network: Network, samples: Sequence[AnyExamples]) -> Iterator[list[Any]]:
    """Yield gradients on other examples: as they are, at other weights, and made up."""
    for seed, sample in enumerate(cycle(samples), 1):
        weights = _shaken(network, seed) if seed % 3 != 1 else None
        try:
            loss = trial_loss(network, sample, seed, weights=weights, made_up=seed % 3 == 0)
            found = gradients_of(loss, network.trainable)
        except Exception:
            found = []
        yield found


def _shaken(network: Network, seed: int) -> Arrays:
    flat, places = network.layout.flatten(network.initial), network.layout.parameter_places
    generator = torch.Generator().manual_seed(seed)
    flat[places] += 0.02 * seed * torch.randn(len(flat[places]), generator=generator)
    return network.layout.with_values(network.initial, flat)


def _made_up(tensor: Tensor) -> Tensor:
    return torch.rand_like(tensor) if tensor.is_floating_point() else tensor


def _is_zeroed_on_purpose(network: Network, loss: Tensor) -> bool:
    """Whether the loss is multiplied by 0, as in a warm-up or to look at the noise alone."""
    layers = network.module.modules()
    if any(layer._backward_hooks or layer._backward_pre_hooks for layer in layers):
        return True
    products = (step for step in steps_of(loss) if step.name().startswith("MulBackward"))
    # Read raw, since unpacking a saved tensor may run a checkpoint again.
    factors = (getattr(getattr(step, "_raw_saved_other", None), "data", None) for step in products)
    return any(
        isinstance(each, Tensor) and not each.dim() and each.tolist() == 0 for each in factors
    )


def _check_leaves_original(network: Network, sample: AnyExamples, original: nn.Module) -> None:
    with network.keeping(list(original.parameters())):
        reached = weights_in(trial_loss(network, sample))
    for name, weight in original.named_parameters():
        if id(weight) in reached:
            raise InputError(
                f"The loss uses {name} of the model that you gave, but a run trains a copy, so the "
                "term would be lost. Write an fl_dp.Task, whose loss(model, batch) gets the copy."
            )


# A penalty on the weights leaves a row of zeros as it is.
_PENALTIES = ("PowBackward", "AbsBackward", "NormBackward", "LinalgVectorNormBackward")


def constant_buffers(network: Network, sample: AnyExamples) -> tuple[str, ...]:
    """Find the buffers of layers that write to none of theirs in a few steps of training."""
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
    """Find the embeddings' rows that the loss reaches only by lookups with that `padding_idx`."""
    rows = {name: {row} for name, row in network.layout.padding}
    if network.is_copied:
        for name, row in _uses_of_weights(network, trial_loss(network, sample)):
            rows.setdefault(name, set()).add(row)
    found = ((name, row) for name, (row, *others) in rows.items() if row >= 0 and not others)
    return tuple(sorted(found))


def _uses_of_weights(network: Network, loss: Tensor) -> Iterator[tuple[str, int]]:
    """Yield each use of a weight: its name, and the row that the use skips, or -1."""
    names = dict(zip(map(id, network.trainable), network.trained_names, strict=True))
    for step in steps_of(loss):
        sources = [source for source, _ in step.next_functions]
        is_square = step.name().startswith("MulBackward") and len(set(sources)) == 1
        for source in () if is_square or step.name().startswith(_PENALTIES) else sources:
            if id(weight := getattr(source, "variable", None)) in names:
                row = getattr(step, "_saved_padding_idx", -1)
                yield names[id(weight)], row if 0 <= row < len(source.variable) else -1


class _Probe(Task):
    """A loss for any outputs, which needs no label."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        outputs = [part for part in tree_leaves(model(batch[0])) if isinstance(part, Tensor)]
        return torch.stack([part.float().mean() for part in outputs if part.requires_grad]).sum()


def probed(network: Network) -> tuple[tuple[str, ...], Rows]:
    """Find constant buffers and padding rows, on the first made-up inputs that the model takes."""
    layout, task = network.layout, network.given_task
    # Stock layers write to all of their buffers, and declare their padding.
    if network.has_stock_layers or not (layout.padding or any(s.is_buffer for s in layout.slots)):
        return (), layout.padding
    before, network.task = surroundings_of(network), _Probe()
    try:
        for inputs in _guessed_inputs(network):
            sample = Examples(inputs, torch.zeros(len(inputs)))
            with suppress(Exception), network.containing_faults(), catch_warnings(action="ignore"):
                return constant_buffers(network, sample), padding_rows(network, sample)
        return (), layout.padding
    finally:
        before.rewind()
        network.task = task
        network.load(network.initial, training=False)


def _guessed_inputs(network: Network) -> Iterator[Tensor]:
    """Yield inputs in the usual shapes for the model's kinds of layer, with the first's width."""
    generator, widths = torch.Generator().manual_seed(0), dict[str, int]()
    for layer in network.module.modules():
        for kind in ("num_embeddings", "in_channels", "input_size", "in_features"):
            if isinstance(width := getattr(layer, kind, None), int):
                widths.setdefault(kind, width)
    for kind, width in widths.items():
        if kind == "num_embeddings":
            yield from (torch.zeros(2, length, dtype=torch.int64) for length in _LENGTHS)
            continue
        if kind == "in_channels":
            shapes = [(width, *[side] * axes) for axes in (2, 1) for side in _SIDES]
        else:
            shapes = [(width,), *((length, width) for length in _LENGTHS)]
        yield from (torch.randn(2, *shape, generator=generator) for shape in shapes)
