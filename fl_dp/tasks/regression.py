"""One or several quantities for each example."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from fl_dp.tasks.supervised import Supervised, Unscorable

_MARKS = (0.0, -1.0, -99.0, -100.0, -999.0, -9999.0, 255.0)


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
        """A loss on logits or logarithms does not, and errors in its outputs would mean nothing."""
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
        for outputs, targets in predictions:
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
        return {
            "rmse": float(squared.mean().sqrt()),
            "mae": float(absolute.mean()),
            "r2": float(1 - squared.mean() / variance),
        }
