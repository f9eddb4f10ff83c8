"""The class that a user's own task extends."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import default_collate

# From a batch's outputs and targets to its mean loss.
Loss = Callable[[Any, Tensor], Tensor]


class Task:
    """What is learnt. A subclass must write `loss`, and may write `collate` and `scores`.

    The guarantee does not depend on what these compute: an update is clipped afterwards, and under
    `dp_sgd` an example's gradient is that of `loss(model, collate([example]))`. It does depend on
    their keeping nothing from one call to the next, since all simulated clients share the object.
    """

    # How `data=file` reads the labels: as for "classification", "regression" or "multilabel".
    labels_as: str = "auto"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean loss of `model` on `batch`, whose tensors are on the model's device."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, model, batch).")

    def collate(self, examples: list[Any]) -> Any:
        """A batch from a list of examples."""
        return default_collate(examples)

    def scores(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        """Named figures for `model` on the held-out `batches`, the most important first.

        The model is in eval mode and gradients are off. The mean `loss` is added unless given.
        """
        return {}
