"""What the built-in tasks share: a model takes the inputs, and a loss compares with the label."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    nll_loss,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fl_dp.base.errors import InputError, is_out_of_memory
from fl_dp.data.forms import as_tensor, inputs_and_label, padded, stacked_labels
from fl_dp.data.keys import listed
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.feeds import Encoded
from fl_dp.training.tasks.outputs import (
    arguments_of,
    ends_in,
    keywords_for,
    named_logits,
    outputs_of,
    weights_in,
)

_SIGNATURES = {function: signature(function) for function in (cross_entropy, nll_loss)}
# Each takes one more pass of the loss. More terms than this are taken as one.
_MOST_TERMS_APART = 4


class MeanLoss:
    """What the loss would give with the whole set as one batch, and so in any order.

    torch's cross-entropy divides by the weights of the labels that it counts, and not by the number
    of examples. So each such term of a loss is averaged by its own divisors.
    """

    def __init__(self) -> None:
        # By term, with None for the rest of the loss.
        self._sums: dict[int | None, float] = defaultdict(float)
        self._divisors: dict[int | None, float] = defaultdict(float)

    def add(self, loss: Callable[[], Tensor], examples: int) -> None:
        """`loss` gives that of one batch, and may be called again."""
        with _Terms() as seen:
            whole = rest = float(loss())
        terms = range(len(seen.divisors))
        groups = [[term] for term in terms] if len(terms) <= _MOST_TERMS_APART else [[*terms]]
        for group in groups:
            with _Terms(left_out=group):
                part = whole if seen.values == [whole] else whole - float(loss())
            self._include(group[0], part, sum(seen.divisors[term] for term in group))
            rest -= part
        self._include(None, rest, examples)

    def value(self) -> float:
        counted = [term for term, divisor in self._divisors.items() if divisor]
        if counted == [None] and len(self._divisors) > 1 and not self._sums[None]:
            # No label counts.
            return torch.nan
        return sum(self._sums[term] / self._divisors[term] for term in counted)

    def _include(self, term: int | None, mean: float, divisor: float) -> None:
        self._sums[term] += mean * divisor
        self._divisors[term] += divisor


class _Terms(TorchFunctionMode):
    """Notes the divisor of each mean cross-entropy. One that is `left_out`, or of nothing, is 0."""

    def __init__(self, left_out: Collection[int] = ()) -> None:
        self._left_out = left_out
        self.divisors: list[float] = []
        self.values: list[float] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function is not cross_entropy and function is not nll_loss:
            return result
        given = _SIGNATURES[function].bind(*args, **kwargs or {})
        given.apply_defaults()
        labels, weights = given.arguments["target"], given.arguments["weight"]
        if given.arguments["reduction"] != "mean" or labels.is_floating_point():
            return result
        counted = labels[labels != given.arguments["ignore_index"]].long()
        divisor = len(counted) if weights is None else float(weights[counted].double().sum())
        self.divisors.append(divisor)
        self.values.append(float(result) if divisor else 0)
        is_left_out = len(self.divisors) - 1 in self._left_out
        return torch.zeros_like(result) if is_left_out or not divisor else result


_UNUSED_TERM = (
    "The model also returns a single number, which the loss leaves out. If it is a term of the "
    "loss, add it in a loss= of your own."
)


@dataclass(frozen=True)
class Supervised(Task):
    """As it stands, the task of a user's `loss=` that we cannot score in any other way."""

    loss_function: Loss | None = None
    # Whether the user left the choice of task to us.
    inferred: bool = False
    # Whether a whole-number label is a single one, however it is wrapped.
    single_labels: bool = True
    # Which of several outputs holds the predictions.
    output: int = 0
    # Whether the outputs are probabilities, and not logits.
    probabilities: bool = False
    # What the user should know of how the outputs are read.
    notes: tuple[str, ...] = ()
    # For a pretrained model: what prepares its inputs, and zeros in the form of a label.
    feed: Any = None
    blank_label: Any = None
    # What takes the outputs of either mode to a loss, where this task cannot.
    in_training: "Supervised | None" = None
    in_eval: "Supervised | None" = None

    def collate(self, examples: list[Any]) -> Any:
        if self.feed is not None:
            encoded = list(map(self.encoded, examples))
            return self.stacked(encoded, max(example.length for example in encoded))
        inputs, labels = zip(*(inputs_and_label(e, "An example") for e in examples), strict=True)
        return [_collated(inputs), self._targets([as_tensor(each, "A label") for each in labels])]

    def encoded(self, example: Any) -> Encoded:
        given, label = inputs_and_label(example, "An example")
        inputs, label = self.feed.inputs(given), as_tensor(label, "A label")
        # Stacking would give all labels of a batch the widest type among them.
        label = label.to(self.blank_label.dtype).reshape(self.blank_label.shape)
        return Encoded(inputs, label, self.feed.length(inputs))

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        inputs = self.feed.stacked([example.inputs for example in examples], width)
        return [inputs, self._targets([example.label for example in examples])]

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        return self.encoded((self.feed.stand_in(length, generator), self.blank_label))

    def example_losses(self, model: nn.Module, batch: Any) -> Tensor:
        inputs, targets = batch
        task = self._for(model)
        predictions = _widened(task.predictions(outputs_of(model, inputs)))
        return torch.vmap(task._default_loss)(predictions[:, None], targets[:, None])

    def weight(self, batch: Any) -> int:
        return len(batch[1])

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        inputs, targets = batch
        return self._for(model)._loss(outputs_of(model, inputs), targets)

    def scores(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        mean = MeanLoss()

        def predictions() -> Iterator[tuple[Tensor, Tensor]]:
            for inputs, targets in batches:
                outputs = outputs_of(model, inputs)
                mean.add(partial(self._for(model)._loss, outputs, targets), len(targets))
                if type(self) is not Supervised:
                    yield _widened(self.predictions(outputs)).cpu(), targets.cpu()

        scores = self._scores(predictions())
        scores["loss"] = mean.value()
        return scores

    def check_suits(self, model: nn.Module, inputs: Any, targets: Tensor) -> None:
        takes_labels = isinstance(inputs, Mapping) and "labels" in arguments_of(model).names
        is_settled = self.loss_function or self.single_labels or self.feed is not None
        if takes_labels and targets.dim() > 1 and not is_settled:
            raise InputError(
                "The model's forward takes labels, and may shift or mask them as a built-in task "
                "would not. Write an fl_dp.Task whose loss is model(**batch).loss."
            )

    def fitted_to(self, outputs: Any, targets: Tensor, like: Tensor | None = None) -> "Supervised":
        """This task, once it has seen a model's outputs. `like` is its prediction in eval mode."""
        try:
            task = replace(self, output=self._output_with_predictions(outputs, targets, like))
            scalars = (
                leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and not leaf.dim()
            )
            if not self.loss_function and any(leaf.requires_grad for leaf in scalars):
                task = replace(task, notes=(_UNUSED_TERM,))
            return task._fitted(outputs, targets)
        except Unscorable as error:
            if not (self.inferred and self.loss_function):
                raise InputError(str(error)) from None
        return self.bare()

    def reading(self) -> tuple[Any, ...]:
        """What `fitted_to` has settled of the training, and of what is stored."""
        in_training = self.in_training and self.in_training.reading()
        return type(self), self.output, self.probabilities, in_training

    def bare(self) -> "Supervised":
        """With the loss as its only score."""
        bare = Supervised(self.loss_function, self.inferred, self.single_labels)
        return replace(bare, feed=self.feed, blank_label=self.blank_label)

    def doubts(self, model: nn.Module, singles: list[Any]) -> list[str]:
        """What the user should know of how examples reach `model`, given some batches of one."""
        found, inputs = list(self.notes), singles[0][0]
        shapes = [[getattr(leaf, "shape", None) for leaf in tree_leaves(one)] for one in singles]
        if self.feed is None and any(each != shapes[0] for each in shapes):
            found.append(
                "Examples differ in length, so a batch's inputs are padded with 0 and its labels "
                "with -100. The model must ignore that padding; an fl_dp.Task can pad otherwise."
            )
        used = keywords_for(model, inputs) if isinstance(inputs, Mapping) else {}
        if (
            unused := [k for k in inputs if k not in used and torch.is_tensor(inputs[k])]
            if used
            else []
        ):
            found.append(f"The model's forward has no argument for {listed(unused)}, so gets none.")
        return found

    def is_cross_entropy(self, targets: Tensor, width: int) -> bool:
        """Whether the loss on so many outputs is torch's plain one, which fast paths know."""
        return False

    def _for(self, model: nn.Module) -> "Supervised":
        return (self.in_training if model.training else self.in_eval) or self

    def _targets(self, labels: list[Tensor]) -> Tensor:
        targets = stacked_labels(labels, "Labels")
        is_index = self.single_labels and not targets.is_floating_point()
        return targets.view(len(targets)) if is_index else targets

    def _default_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def _scores(self, predictions: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        list(predictions)
        return {}

    def _fitted(self, outputs: Any, targets: Tensor) -> "Supervised":
        return self

    def _suits(self, predictions: Tensor, targets: Tensor) -> bool:
        return predictions.numel() == targets.numel()

    def _loss(self, outputs: Any, targets: Tensor) -> Tensor:
        if self.loss_function is not None:
            return self.loss_function(outputs, targets)
        return self._default_loss(_widened(self.predictions(outputs)), targets)

    def predictions(self, outputs: Any) -> Tensor:
        if isinstance(outputs, Tensor):
            return outputs
        named = named_logits(outputs)
        return tree_leaves(outputs)[self.output] if named is None else named

    def _output_with_predictions(self, outputs: Any, targets: Tensor, like: Tensor | None) -> int:
        if isinstance(outputs, Tensor) or named_logits(outputs) is not None:
            return 0
        leaves, form = tree_flatten(outputs)
        places = [
            n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.requires_grad
        ]
        if self.loss_function is not None and places:
            # Those that the loss itself reads, and not through another output.
            cut = [leaves[n].detach().requires_grad_() for n in places]
            whole = [cut[places.index(n)] if n in places else leaf for n, leaf in enumerate(leaves)]
            loss = self.loss_function(tree_unflatten(whole, form), targets)
            read = torch.autograd.grad(loss, cut, allow_unused=True)
            places = [n for n, gradient in zip(places, read, strict=True) if gradient is not None]
        suitable = [n for n in places if self._suits(leaves[n], targets)]
        if like is not None and suitable[1:]:
            # A side head has other weights than the one that predicts.
            suitable = [n for n in suitable if weights_in(leaves[n]) == weights_in(like)][:1]
        if len(places) != 1 and len(suitable) != 1:
            raise Unscorable(
                f"model returns a {type(outputs).__name__}, and it is not clear which part holds "
                "the predictions. Return them under the key 'logits', or write an fl_dp.Task."
            )
        return (suitable or places)[0]

    def _with_yes_or_no(self, outputs: Any, targets: Tensor) -> Self:
        """Only a logit gains by going below 0 for a no, so the user's loss shows which it takes."""
        predictions = self.predictions(outputs)
        if self.loss_function is None:
            return replace(self, probabilities=ends_in(predictions, "Sigmoid"))
        no = torch.zeros_like(targets)
        try:
            below, level = (self._loss_with(outputs, torch.tensor(v), no) for v in (-1, 0))
        except Exception:
            return replace(self, probabilities=True)
        return replace(self, probabilities=not below < level)

    def _loss_with(self, outputs: Any, values: Tensor, targets: Tensor) -> float:
        """The loss if the predictions among `outputs` were these `values`."""
        predictions, (leaves, form) = self.predictions(outputs), tree_flatten(outputs)
        values = values.to(predictions).expand_as(predictions).contiguous()
        altered = [values if leaf is predictions else leaf for leaf in leaves]
        return self._loss(tree_unflatten(altered, form), targets).item()

    def _ignores(
        self,
        outputs: Any,
        targets: Tensor,
        label: float,
        others: Iterable[float],
        spread: float = 1,
    ) -> bool:
        """Whether no prediction for `label` changes the loss, in a batch with each of `others`."""
        predictions = self.predictions(outputs)
        theirs = (torch.arange(targets.numel()) % 2 == 0).view(targets.shape)
        drawn = torch.rand(predictions.shape, generator=torch.Generator().manual_seed(0))
        try:
            changed = (spread * (1 - drawn / 2)).where(self._as_predictions(theirs, drawn), drawn)
            for other in others:
                mixed = torch.full_like(targets, other).masked_fill(theirs, label)
                one, another = (self._loss_with(outputs, p, mixed) for p in (drawn, changed))
                # A mean over no label is NaN.
                if one != another and not (math.isnan(one) and math.isnan(another)):
                    return False
        except Exception:
            return False
        return targets.numel() > 1

    def _as_predictions(self, marks: Tensor, predictions: Tensor) -> Tensor:
        """`marks`, which has the targets' shape, in one that fits the predictions."""
        return marks.reshape(predictions.shape)

    def _yes_or_no_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        loss = binary_cross_entropy if self.probabilities else binary_cross_entropy_with_logits
        return loss(predictions, targets.to(predictions.dtype).view_as(predictions))

    def _margins(self, predictions: Tensor) -> Tensor:
        """Above 0 for a yes."""
        return predictions - 0.5 if self.probabilities else predictions


class Unscorable(Exception):
    """The model's outputs are not what the task can score. The message has the remedy."""


def area_under_curve(truths: Tensor, margins: Tensor) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(truths, margins)) if margins.isfinite().all() else torch.nan


def _widened(predictions: Tensor) -> Tensor:
    return predictions if predictions.dtype == torch.float64 else predictions.float()


def _collated(values: Sequence[Any]) -> Any:
    """Unlike `default_collate`, it pads with zeros, and takes a list of numbers as one tensor."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _collated([value[key] for value in values]) for key in first}
    if isinstance(first, tuple) and not all(isinstance(part, int | float) for part in first):
        return tuple(map(_collated, zip(*values, strict=True)))
    if isinstance(first, str):
        return list(values)
    return padded([as_tensor(value, "An input") for value in values], 0, "Inputs")


_BUILT_IN_LOSS = (
    "The model's outputs in eval mode are not those that the loss takes, so the held-out loss is "
    "the task's built-in one."
)


def fitted_to_modes(task: Supervised, scored: Any, trained: Any, targets: Tensor) -> Supervised:
    """The model gave the outputs `scored` in eval mode, and `trained` in training mode."""
    if _form(scored) == _form(trained):
        return task.fitted_to(scored, targets)
    squashed = _squashings(scored) - _squashings(trained)
    if task.loss_function is not None and not squashed and _takes(task, scored, targets):
        return task.fitted_to(scored, targets)
    try:
        fitted = replace(task, loss_function=None).fitted_to(scored, targets)
    except InputError:
        if task.loss_function is None:
            raise
        return task.bare()
    if ends_in(fitted.predictions(scored), "Softmax") and "Softmax" in squashed:
        fitted = replace(fitted, probabilities=True)
    if task.loss_function is not None:
        own: Any = {"loss_function": task.loss_function, "notes": (_BUILT_IN_LOSS,)}
        return replace(fitted, **own, in_eval=fitted)
    in_training = task.fitted_to(trained, targets, like=fitted.predictions(scored))
    notes = tuple(dict.fromkeys((*fitted.notes, *in_training.notes)))
    return replace(fitted, in_training=in_training, notes=notes)


def _form(outputs: Any) -> tuple[Any, ...]:
    leaves, structure = tree_flatten(outputs)
    return structure, [getattr(leaf, "shape", None) for leaf in leaves], _squashings(outputs)


def _squashings(outputs: Any) -> set[str]:
    tensors = [leaf for leaf in tree_flatten(outputs)[0] if isinstance(leaf, Tensor)]
    return {name for name in ("Sigmoid", "Softmax") for t in tensors if ends_in(t, name)}


def _takes(task: Supervised, outputs: Any, targets: Tensor) -> bool:
    """`outputs[0]` of a tensor is one example's, of which torch may only warn."""
    assert task.loss_function is not None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*due to broadcasting")
            return task.loss_function(outputs, targets).numel() == 1
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
