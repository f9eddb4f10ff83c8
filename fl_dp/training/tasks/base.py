"""`Task`, which a user's own task extends, and the mean of a loss over many batches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from fl_dp.data.forms import collated_tokens, is_token_row

# From a batch's outputs and targets to its mean loss.
Loss = Callable[[Any, Tensor], Tensor]

_SIGNATURES = {function: signature(function) for function in (cross_entropy, nll_loss)}
# Each takes one more pass of the loss. More terms than this are taken as one.
_MOST_TERMS_APART = 4


class Task:
    """What a model learns. A subclass must define `loss`, and may define `collate` and `scores`.

    Pass an instance as `fl_dp.run(task=...)`. The guarantee does not depend on what its methods
    compute: an update is clipped afterwards, and under `dp_sgd` an example's gradient is that of
    `loss(model, collate([example]))`.

    Each client gets a fresh copy of the object in each round, so its attributes carry nothing from
    one client to the next. Keep no state outside it, such as in a global or on its class.

    Attributes:
        labels_as: how `data=file` reads the labels: "auto", or as for "classification",
            "regression", "multilabel", "tagging" or "seq2seq".
    """

    labels_as: str = "auto"

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Compute the loss of one batch.

        Args:
            model: the copy of the model that is being trained or scored.
            batch: what `collate` returned, with its tensors on the model's device.

        Returns:
            The mean loss of the batch's examples, as a tensor of one value.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, model, batch).")

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch, as a `DataLoader`'s `collate_fn` does.

        Args:
            examples: some items of the Dataset. Under `dp_sgd` there is just one.

        Returns:
            The batch that `loss` and `scores` get. By default it is that of `default_collate`,
            but a tokeniser's lists become tensors, padded with 0 or, in `labels`, with -100.
        """
        return collated_tokens(examples) if is_token_row(examples[0]) else default_collate(examples)

    def scores(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        """Score a model on the held-out examples.

        Args:
            model: the global model, in eval mode and with gradients off.
            batches: the held-out examples, as `collate` makes them.

        Returns:
            Numbers by name, the most important first. The mean `loss` is added unless it is there.
        """
        return {}


class MeanLoss:
    """Adds up the losses of batches to what the whole set would give as one batch.

    torch's cross-entropy divides by the weights of the labels that it counts, and not by the number
    of examples. So each such term of a loss is averaged by its own divisors.
    """

    def __init__(self) -> None:
        # By term, with None for the rest of the loss.
        self._sums: dict[int | None, float] = defaultdict(float)
        self._divisors: dict[int | None, float] = defaultdict(float)

    def add(self, loss: Callable[[], Tensor], examples: int) -> None:
        """Add one batch. `loss` computes its loss, and may be called more than once."""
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
