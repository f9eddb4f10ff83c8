"""The built-in tasks: classification, multilabel and regression."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from fl_dp.base.errors import InputError
from fl_dp.training.tasks.base import MeanLoss
from fl_dp.training.tasks.supervised import Supervised, Unscorable

EITHER_AXIS = (
    "The model gives as many scores as positions, so the classes are taken to be its second "
    "dimension, as in torch. If they are the last, transpose its output."
)
# The labels at each end of the classes that are tried for being ignored by a loss. A vocabulary has
# its special tokens there.
_LABELS_TRIED = 128
# Each AUC takes a sort, so a mask with a label for each pixel gets none.
_MOST_CURVES = 1000
# The values that often stand for a missing target.
_MARKS = (0.0, -1.0, -99.0, -100.0, -999.0, -9999.0, 255.0)
# More predicted values than this, as of a vocabulary at each position, get no calibration.
_MOST_KEPT = 2**23


@dataclass
class Predictions:
    """The outputs and targets that were scored, so that calibration needs no pass of its own."""

    task: "Classification | Multilabel | Regression"
    # None are kept if they are too many.
    batches: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # What a task on tokens keeps instead. Those of several models add up.
    sums: Counter[Any] = field(default_factory=Counter)

    def keeping(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        values = 0
        for outputs, targets in batches:
            values += outputs.numel()
            if values <= _MOST_KEPT:
                # A view would hold on to all that it is a part of.
                self.batches.append((outputs.clone(), targets.clone()))
            else:
                self.batches.clear()
            yield outputs, targets

    def plain_loss(self) -> float:
        """Return the task's own loss, whichever the user gave."""
        mean = MeanLoss()
        for outputs, targets in self.batches:
            mean.add(partial(self.task._default_loss, outputs, targets), len(targets))
        return mean.value()


class BuiltInScores(dict[str, float]):
    def __init__(self, task: "Classification | Multilabel | Regression") -> None:
        self.per_class: list[dict[str, Any]] = []
        self.predictions = Predictions(task)


@dataclass(frozen=True)
class Classification(Supervised):
    """Cross-entropy on a score for each class. Two classes may share one output."""

    classes: tuple[str, ...] = ()
    # With a label for each position: whether the classes come last, and not second as in torch.
    classes_last: bool = False
    # The labels that the user's loss leaves out, such as its `ignore_index`.
    ignored: tuple[int, ...] = ()

    def is_cross_entropy(self, targets: Tensor, width: int) -> bool:
        form = (width,) if targets.is_floating_point() else ()
        # A subclass may have a loss of its own.
        plain = type(self) is Classification and self.loss_function is None
        return plain and width > 1 and targets.shape[1:] == form

    def reading(self) -> tuple[Any, ...]:
        return *super().reading(), self.classes_last

    def _default_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        if self.probabilities and predictions.numel() > len(targets):
            predictions = predictions.clamp(min=torch.finfo(predictions.dtype).tiny).log()
        if self.classes_last:
            return cross_entropy(predictions.movedim(-1, 1), targets)
        if predictions.numel() == len(targets):
            return self._yes_or_no_loss(predictions, targets)
        if targets.is_floating_point() and targets.numel() == len(targets):
            targets = targets.reshape(-1).long()
        return cross_entropy(predictions, targets)

    def _suits(self, predictions: Tensor, targets: Tensor) -> bool:
        if self._by_position(targets):
            return predictions.dim() == targets.dim() + 1
        width = predictions.numel() / len(targets)
        return width == len(self.classes) or (width == 1 and len(self.classes) == 2)

    def _fitted(self, outputs: Any, targets: Tensor) -> Supervised:
        predictions = self.predictions(outputs)
        shape = tuple(predictions.shape)
        if self._by_position(targets):
            second, last = shape[:1] + shape[2:] == targets.shape, shape[:-1] == targets.shape
            if not (second or last) or (second and last and self.loss_function):
                raise Unscorable(
                    f"model gives scores of shape {shape} for labels of shape "
                    f"{tuple(targets.shape)}, so it is not clear where the classes are. Write an "
                    "fl_dp.Task."
                )
            notes = (*self.notes, EITHER_AXIS) if second and last else self.notes
            fitted = replace(self, classes_last=not second, notes=notes)
            return fitted._with_ignored(outputs, targets, shape[1] if second else shape[-1])
        if shape[:1] != targets.shape[:1]:
            raise Unscorable(f"model gives scores of shape {shape} for {len(targets)} examples.")
        width, classes = predictions[0].numel(), len(self.classes)
        if width == 1 and classes == 2:
            return self._with_yes_or_no(outputs, targets)
        if width < classes:
            raise (Unscorable if targets.is_floating_point() else InputError)(
                f"model gives {width} outputs, but the data has {classes} classes. Change its last "
                "layer or, if the labels are quantities, set task=regression."
            )
        return self._with_ignored(outputs, targets, width)

    def _with_ignored(self, outputs: Any, targets: Tensor, width: int) -> "Classification":
        """Find the labels that the loss leaves out, by trying it, however it was told to."""
        if self.loss_function is None or targets.is_floating_point():
            return self
        if isinstance(outputs, Tensor):
            outputs, targets = outputs[:2], targets[:2]
        labels = range(width)
        tried = {*labels[:_LABELS_TRIED], *labels[-_LABELS_TRIED:]}
        tried |= {getattr(self.loss_function, "ignore_index", None)}.intersection(labels)
        ends = {0, 1, width - 1}
        ignored = [n for n in sorted(tried) if self._ignores(outputs, targets, n, ends - {n})]
        return replace(self, ignored=tuple(ignored)) if len(tried) - len(ignored) > 1 else self

    def _as_predictions(self, marks: Tensor, predictions: Tensor) -> Tensor:
        return marks.unsqueeze(-1 if self.classes_last else 1)

    def _scores(self, predictions: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        scores = BuiltInScores(self)
        batches = map(self._guesses, scores.predictions.keeping(predictions))
        guessed, true, margins, risks = map(torch.cat, zip(*batches, strict=True))
        counts = true.bincount(minlength=len(self.classes)).tolist()
        hits = true[guessed == true].bincount(minlength=len(counts)).tolist()
        self.add_recalls(scores, counts, hits)
        if len(counts) == 2 and all(counts):
            scores["auc"], scores["average_precision"] = _areas(true, margins)
        if len(counts) == 2 and len(risks):
            scores["brier"] = float((risks - true).square().mean())
        return scores

    def add_recalls(self, scores: BuiltInScores, counts: list[int], hits: list[int]) -> None:
        """Add what follows from the number of labels in each class, and of those guessed right."""
        recalls = [hit / count if count else None for hit, count in zip(hits, counts, strict=True)]
        if known := [recall for recall in recalls if recall is not None]:
            scores["accuracy"] = sum(hits) / sum(counts)
            scores["balanced_accuracy"] = sum(known) / len(known)
        names = [*self.classes, *map(str, range(len(self.classes), len(counts)))]
        scores.per_class = [
            {"label": label, "examples": count, "accuracy": recall}
            for label, count, recall in zip(names, counts, recalls, strict=True)
            if self.classes
        ]

    def paired(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's chance, and a 1 for the true class, in a row for each label."""
        scores, true = self._counted(outputs, targets)
        chances = self._chances(scores)
        return chances, torch.zeros_like(chances).scatter_(1, true[:, None].long(), 1)

    def _guesses(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the guessed and the true classes, and the second's lead and, of two, its risk."""
        scores, true = self._counted(*batch)
        are_two = len(self.classes) == 2 or scores.shape[1] <= 2
        risks = self._chances(scores)[:, 1] if are_two else scores.new_empty(0)
        if scores.shape[1] == 1:
            scores = torch.cat([torch.zeros_like(scores), self._margins(scores)], dim=1)
        return scores.argmax(dim=1), true, scores[:, 1] - scores[:, 0], risks

    def _chances(self, scores: Tensor) -> Tensor:
        scores = scores.double()
        if scores.shape[1] > 1:
            return scores if self.probabilities else scores.softmax(dim=1)
        risks = scores if self.probabilities else scores.sigmoid()
        return torch.cat([1 - risks, risks], dim=1)

    def _counted(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row of outputs and a class for each label that counts."""
        if self._by_position(targets):
            scores = (scores if self.classes_last else scores.movedim(1, -1)).flatten(0, -2)
            targets = targets.flatten()
        else:
            scores, targets = scores.reshape(len(targets), -1), targets.reshape(len(targets), -1)
            # A label may be a chance for each class.
            targets = targets.argmax(dim=1) if targets.shape[1] > 1 else targets[:, 0].long()
        # A label without an output, such as 255 for a void, is no class.
        counted = (targets >= 0) & (targets < max(scores.shape[1], 2))
        counted &= ~torch.isin(targets, torch.tensor(self.ignored))
        return (scores, targets) if counted.all() else (scores[counted], targets[counted])

    def _by_position(self, targets: Tensor) -> bool:
        return targets.dim() > 1 and not targets.is_floating_point() and not self.single_labels


@dataclass(frozen=True)
class Multilabel(Supervised):
    """Binary cross-entropy. `f1` and `accuracy` are over all labels, and `auc` is their mean."""

    def _default_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self._yes_or_no_loss(predictions, targets)

    def _fitted(self, outputs: Any, targets: Tensor) -> Supervised:
        predictions = self.predictions(outputs)
        if self._suits(predictions, targets):
            return self._with_yes_or_no(outputs, targets)
        if self.inferred and not targets.is_floating_point():
            # Zeros and ones may also be two classes, at each position of a sequence.
            return Classification(**vars(self))._fitted(outputs, targets)
        raise Unscorable(
            f"model gives outputs of shape {tuple(predictions.shape[1:])}, but task=multilabel "
            f"needs one for each label, in the shape {tuple(targets.shape[1:])}."
        )

    def _scores(self, predictions: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        scores, margins, truths = BuiltInScores(self), [], []
        # True negatives, false positives, false negatives and true positives.
        cells = torch.zeros(4, dtype=torch.int64)
        for outputs, targets in scores.predictions.keeping(predictions):
            margin, true = (
                t.reshape(len(targets), -1) for t in (self._margins(outputs), targets > 0.5)
            )
            cells += (2 * true + (margin > 0)).view(-1).bincount(minlength=4)
            if true.shape[1] <= _MOST_CURVES:
                margins.append(margin)
                truths.append(true)
        rejected, false_alarms, misses, hits = cells.tolist()
        scores |= {
            "f1": 2 * hits / max(2 * hits + false_alarms + misses, 1),
            "accuracy": (hits + rejected) / int(cells.sum()),
        }
        if margins:
            columns = zip(torch.cat(truths).T, torch.cat(margins).T, strict=True)
            if areas := [_areas(t, m)[0] for t, m in columns if t.any() and not t.all()]:
                scores["auc"] = sum(areas) / len(areas)
        return scores

    def paired(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each label's chance, and a 1 where it holds, in a row for each example."""
        outputs, true = (t.double().reshape(len(targets), -1) for t in (outputs, targets > 0.5))
        return outputs if self.probabilities else outputs.sigmoid(), true


def _areas(truths: Tensor, margins: Tensor) -> tuple[float, float]:
    """Return the AUC and the average precision, as scikit-learn defines them, from one sort.

    Its own checks take longer than a small model's round, and intervals need hundreds of calls.
    """
    if not margins.isfinite().all():
        return math.nan, math.nan
    ordered, order = margins.sort(descending=True)
    # Tied examples pass a threshold together.
    flagged = ordered.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = truths[order].double().cumsum(0)[flagged - 1]
    alarms, zero = flagged - hits, hits.new_zeros(1)
    new_hits, new_alarms = hits.diff(prepend=zero), alarms.diff(prepend=zero)
    auc = (new_alarms * (hits - new_hits / 2)).sum() / (hits[-1] * alarms[-1])
    return float(auc), float((new_hits * hits / flagged).sum() / hits[-1])


@dataclass(frozen=True)
class Regression(Supervised):
    """The mean squared error. Scores are in the user's units, over all targets."""

    # What each column of targets was divided by, if it was.
    deviations: tuple[float, ...] = ()
    # The values that stand for no target, and that the user's loss leaves out.
    ignored: tuple[float, ...] = ()

    def _default_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        # Broadcasting a column against a row would compare every prediction with every target.
        return mse_loss(predictions, targets.to(predictions.dtype).reshape(predictions.shape))

    def _suits(self, predictions: Tensor, targets: Tensor) -> bool:
        return predictions.squeeze().shape == targets.squeeze().shape

    def _fitted(self, outputs: Any, targets: Tensor) -> Supervised:
        predictions = self.predictions(outputs)
        if not self._suits(predictions, targets):
            raise Unscorable(
                f"model gives outputs of shape {tuple(predictions.shape[1:])}, but a regression "
                f"needs them in the shape of a target, {tuple(targets.shape[1:])}. If the targets "
                "are classes, set task=classification."
            )
        if self.inferred and self.loss_function and not self._aims_at_targets(outputs, targets):
            raise Unscorable("The loss is not least where the outputs equal the targets.")
        marks = _MARKS if self.loss_function and targets.is_floating_point() else ()
        ignored = (mark for mark in marks if self._ignores(outputs, targets, mark, (0.5, 2), 1e4))
        return replace(self, ignored=tuple(ignored))

    def _aims_at_targets(self, outputs: Any, targets: Tensor) -> bool:
        """Return whether the loss is least at the targets. On logits or logarithms it is not."""
        # Made up, as counts of zero would show nothing.
        targets = torch.linspace(0.2, 0.8, targets.numel()).view(targets.shape).to(targets)
        exact = targets.reshape(self.predictions(outputs).shape)
        try:
            least, *others = (self._loss_with(outputs, exact * k, targets) for k in (1, 0.9, 1.1))
        except Exception:
            return True
        return not any(other < least for other in others)

    def _scores(self, predictions: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
        units = torch.tensor(self.deviations or 1.0, dtype=torch.float64)
        sums, origin = torch.zeros((), dtype=torch.float64), None
        scores = BuiltInScores(self)
        for outputs, targets in scores.predictions.keeping(predictions):
            guessed, true = (t.double().reshape(len(targets), -1) for t in (outputs, targets))
            counted = ~torch.isin(true, torch.tensor(self.ignored))
            guessed, true = guessed * units, true * units
            # From the first target, so that a large mean does not swamp the variance.
            origin = true[0] if origin is None else origin
            errors, offsets = guessed - true, true - origin
            parts = [errors.square(), errors.abs(), offsets, offsets.square(), counted.double()]
            sums = sums + torch.stack(parts).where(counted, 0).sum(1)
        sums = sums[:, sums[-1] > 0]
        squared, absolute, offset, squared_offset, _ = sums / sums[-1]
        variance = (squared_offset - offset.square()).mean()
        scores |= {
            "rmse": float(squared.mean().sqrt()),
            "mae": float(absolute.mean()),
            "r2": float(1 - squared.mean() / variance),
        }
        return scores

    def paired(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return both in a row for each example, with NaN for a target that does not count."""
        guessed, true = (t.double().reshape(len(targets), -1) for t in (outputs, targets))
        return guessed, true.masked_fill(torch.isin(true, torch.tensor(self.ignored)), torch.nan)
