"""A yes or a no for each of several labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_dp.tasks.classification import Classification
from fl_dp.tasks.supervised import Supervised, Unscorable, area_under_curve

# Each takes a call to scikit-learn, so a mask with a label for each pixel gets none.
_MOST_CURVES = 1000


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
        margins, truths = [], []
        # True negatives, false positives, false negatives and true positives.
        cells = torch.zeros(4, dtype=torch.int64)
        for outputs, targets in predictions:
            margin, true = (
                t.reshape(len(targets), -1) for t in (self._margins(outputs), targets > 0.5)
            )
            cells += (2 * true + (margin > 0)).view(-1).bincount(minlength=4)
            if true.shape[1] <= _MOST_CURVES:
                margins.append(margin)
                truths.append(true)
        rejected, false_alarms, misses, hits = cells.tolist()
        scores = {
            "f1": 2 * hits / max(2 * hits + false_alarms + misses, 1),
            "accuracy": (hits + rejected) / int(cells.sum()),
        }
        if margins:
            columns = zip(torch.cat(truths).T, torch.cat(margins).T, strict=True)
            if areas := [area_under_curve(t, m) for t, m in columns if t.any() and not t.all()]:
                scores["auc"] = sum(areas) / len(areas)
        return scores
