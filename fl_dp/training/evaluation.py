"""Scores of a model on held-out data, their intervals, and a baseline to compare them with."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from fl_dp.base.config.schema import TrainConfig
from fl_dp.base.errors import InputError
from fl_dp.data.examples import AnyExamples, Data, Examples, Records, opened
from fl_dp.privacy.copying.generators import torch_seeded
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.training.calibration import calibration_of, outcomes_of, trivial_scores
from fl_dp.training.layout import Arrays
from fl_dp.training.local import LocalOptimizer, micro_batches, ordinary_steps
from fl_dp.training.network import Network
from fl_dp.training.tasks.base import MeanLoss
from fl_dp.training.tasks.builtin import BuiltInScores, Predictions
from fl_dp.training.tasks.supervised import Supervised

Scores = dict[str, float | None]
Interval = list[float] | None

# For tensors that are in memory already. Other examples may be of any size, and go as in training.
_BATCH = 500
# So many rows and values go as one batch, where the loss is the user's.
_MOST_ROWS_AT_ONCE, _MOST_AT_ONCE = 4096, 2**17
# A file may name a client for every few rows, and each one's scores take a pass of their own.
_MOST_OWNERS_SCORED = 500

_UPPER_QUANTILE = 0.975
# The jackknife leaves out each part in turn, so it suits any task at the cost of so many passes.
_PARTS = 20
_LEAST_EXAMPLES = 10
# These rest on the examples of the rarer class, however many others there are.
_BY_RANK = ("auc", "average_precision")
# The limits of the built-in scores.
_RANGES = dict.fromkeys(("accuracy", "balanced_accuracy", *_BY_RANK, "brier", "f1"), (0.0, 1.0))
_RANGES |= {
    "concordance": (0.0, 1.0),
    "rmse": (0.0, math.inf),
    "mae": (0.0, math.inf),
    "r2": (-math.inf, 1.0),
}

# The baseline's rate, and the weight of its penalty. The usual pair fits a linear model to the end.
# Gentler ones keep a larger model from diverging or from learning its examples by heart.
_USUAL = (0.1, 1.0)
_GENTLER = ((0.03, 1.0), (0.01, 30.0), (0.001, 1.0), (0.0001, 1.0))
# Few examples are held out to choose, so a gentler pair must lower their loss by this share.
_MARGIN = 0.15
_LEAST_TO_CHOOSE = 20
_BASELINE_BATCH = 256
_EPOCHS = 5
_LEAST_STEPS, _MOST_STEPS = 200, 2000


@dataclass(frozen=True)
class Evaluation:
    """`scores` come in the task's order, with `loss` last, until a run puts its headline first."""

    scores: Scores = field(default_factory=dict)
    per_class: list[dict[str, Any]] = field(default_factory=list)
    # What a built-in task scored. `with_calibration` fills the next two fields from it.
    predictions: Predictions | None = field(default=None, compare=False, repr=False)
    calibration: dict[str, Any] | None = None
    trivial_scores: dict[str, float] = field(default_factory=dict)
    per_client: dict[str, dict[str, Any]] = field(default_factory=dict)
    per_group: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    site_comparison: dict[str, Any] | None = None
    personal_scores: Scores = field(default_factory=dict)


def evaluate(
    network: Network, arrays: Arrays, examples: AnyExamples, batch_size: int
) -> Evaluation:
    if not len(examples):
        return Evaluation()
    network.in_round(None)
    return Evaluation(*scores_on(network, arrays, examples, batch_size))


def with_calibration(evaluation: Evaluation, data: Data) -> Evaluation:
    """Add what only a final model gets: its calibration, and the trivial predictor's scores."""
    kept = evaluation.predictions
    if not (kept and kept.batches and (outcomes := outcomes_of(kept, data))):
        return evaluation
    trivial = trivial_scores(outcomes, evaluation.scores)
    return replace(evaluation, calibration=calibration_of(outcomes), trivial_scores=trivial)


def client_scores(
    network: Network, arrays: Arrays, data: Data, batch_size: int
) -> dict[str, dict[str, Any]]:
    """Return the scores on each client's held-out examples, unless the clients are too many."""
    if not len(data.held_out) or len(data.owner_names) > _MOST_OWNERS_SCORED:
        return {}
    return {
        client: {"examples": len(rows)}
        | (scores_on(network, arrays, data.held_out[rows], batch_size)[0] if len(rows) else {})
        for client, rows in data.held_out_clients.items()
    }


def loss_by_batch_statistics(
    network: Network, arrays: Arrays, examples: AnyExamples, batch_size: int
) -> float | None:
    """Return what the loss would be if the model's running statistics were right."""
    with suppress(Exception):
        return scores_on(network, arrays, examples, batch_size, by_batch=True)[0]["loss"]
    return None


def scores_on(
    network: Network,
    arrays: Arrays,
    examples: AnyExamples,
    batch_size: int,
    *,
    by_batch: bool = False,
) -> tuple[Scores, list[dict[str, Any]], Predictions | None]:
    """Return the scores of the model `arrays`, any for each class, and what they came from."""
    network.load(arrays, training=False)
    for layer in network.updating_norms if by_batch else ():
        layer.train()
    task = network.task
    if isinstance(examples, Examples) and isinstance(task, Supervised):
        is_small = len(examples) <= _MOST_ROWS_AT_ONCE and examples.inputs.numel() <= _MOST_AT_ONCE
        batch_size = len(examples) if is_small and task.loss_function else _BATCH
    batches = _Batches(network, examples, batch_size)
    # A loss of the user's may weight a batch by its labels, by which the rows may be sorted.
    needs_shuffle = network.has_own_task or getattr(task, "loss_function", None) or by_batch
    shuffled = batches.shuffled() if needs_shuffle else batches
    with torch.no_grad(), network.seeded(0), network.arithmetic():
        given: Mapping[str, float]
        if network.loss_needs_training and type(task) is Supervised:
            given = {}
        elif (fed := network.fed_task) and isinstance(examples, Records):
            with network.kernels.in_use():
                given = task.scores(network.module, micro_batches(network, fed, examples.opened()))
        else:
            given = task.scores(network.module, batches if network.has_own_task else shuffled)
        scores = _checked(given)
        loss = scores.pop("loss") if "loss" in scores else _mean_loss(shuffled)
    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    finite["loss"] = loss if math.isfinite(loss) else None
    if isinstance(given, BuiltInScores):
        return finite, given.per_class, given.predictions
    return finite, [], None


@dataclass(frozen=True)
class _Batches:
    """Batches that can be gone through more than once, of which only one is held at a time."""

    network: Network
    examples: AnyExamples
    size: int
    order: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return -(-len(self.examples) // self.size)

    def shuffled(self) -> "_Batches":
        if len(self) < 2:
            return self
        order = np.random.default_rng(0).permutation(len(self.examples))
        return replace(self, order=order)

    def __iter__(self) -> Iterator[Any]:
        examples = opened(self.examples)
        for start in range(0, len(examples), self.size):
            rows = slice(start, start + self.size)
            yield self.network.batch(examples[rows if self.order is None else self.order[rows]])


def _checked(scores: Any) -> dict[str, float]:
    try:
        if isinstance(scores, Mapping) and all(isinstance(name, str) and name for name in scores):
            return {name: math.nan if v is None else float(v) for name, v in scores.items()}
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(
        f"task: scores returned {scores!r:.200}. It must return a dict of single numbers by name."
    )


def _mean_loss(batches: _Batches) -> float:
    network, count, mean = batches.network, len(batches.examples), MeanLoss()
    for start, batch in zip(range(0, count, batches.size), batches, strict=True):
        size = min(batches.size, count - start)
        if network.loss_needs_training:
            network.set_mode(training=True)
            network.expect(size)
        mean.add(partial(_loss_on, network, batch, start), size)
    return mean.value()


def _loss_on(network: Network, batch: Any, seed: int) -> Tensor:
    """Return the same loss at each call, though the task may draw or take its batch apart."""
    with (torch_seeded if network.device.type == "cpu" else network.seeded)(seed):
        return network.task.loss(network.module, tree_map(_own, batch))


def _own(part: Any) -> Any:
    return part.clone() if isinstance(part, Tensor) else copy.copy(part)


# Intervals


@dataclass(frozen=True)
class Estimate:
    """One model's scores on some examples, with 95% intervals.

    They allow for which examples were held out, and not for the noise or the seed of training.
    """

    scores: Scores
    # The scores without each part. Any model has the same parts of the same examples.
    without_parts: list[Scores]
    # The number of examples, if the accuracy is a share of those.
    trials: int | None
    # The number of examples in the smallest class, if there are classes.
    fewest: int = _PARTS

    def as_json(self) -> dict[str, Any]:
        return {**self.scores, "intervals": {name: self.interval(name) for name in self.scores}}

    def interval(self, name: str) -> Interval:
        value = self.scores[name]
        if name == "accuracy" and self.trials and value is not None:
            return wilson(value, self.trials)
        found = self._jackknife(name, value, self._partial(name))
        low, high = _RANGES.get(name, (-math.inf, math.inf))
        # A user's own score may have one of those names, and other limits.
        if found is None or value is None or not low <= value <= high:
            return found
        return [max(found[0], low), min(found[1], high)]

    def lead_over(self, other: "Estimate", name: str) -> tuple[float | None, Interval]:
        """Return this score less the other's, with the interval of a paired comparison."""
        own, others = self.scores.get(name), other.scores.get(name)
        if own is None or others is None:
            return None, None
        found = self._jackknife(name, own - others, self._partial(name) - other._partial(name))
        if found and name == "accuracy" and self.trials:
            # A continuity correction, or a handful of examples would settle it too readily.
            found = [found[0] - 1 / self.trials, found[1] + 1 / self.trials]
        return own - others, found

    def _partial(self, name: str) -> NDArray[np.float64]:
        return np.array([scores.get(name) for scores in self.without_parts], dtype=float)

    def _jackknife(self, name: str, value: float | None, partial: NDArray[np.float64]) -> Interval:
        """Return the interval, or None if the parts show no spread or one of them has no score."""
        if value is None or not len(partial) or not np.isfinite(partial).all():
            return None
        freedom = min(len(partial), self.fewest if name in _BY_RANK else _PARTS) - 1
        quantile = scipy.special.stdtrit(freedom, _UPPER_QUANTILE)
        reach = float(quantile * math.sqrt(len(partial) - 1) * partial.std())
        return [value - reach, value + reach] if 1e-12 * abs(value) < reach < math.inf else None


def estimate(network: Network, arrays: Arrays, examples: AnyExamples, batch_size: int) -> Estimate:
    count = len(examples)
    scores, per_class, _ = scores_on(network, arrays, examples, batch_size)
    parts = seeded_generator(0, "intervals").permutation(count) % _PARTS
    without_parts = [
        scores_on(network, arrays, examples[np.flatnonzero(parts != part)], batch_size)[0]
        for part in range(min(count, _PARTS) if count >= _LEAST_EXAMPLES else 0)
    ]
    sizes = [entry["examples"] for entry in per_class]
    trials = count if sum(sizes) == count else None
    return Estimate(scores, without_parts, trials, min(sizes, default=_PARTS))


def wilson(share: float, trials: int) -> list[float]:
    """Return Wilson's (1927) interval, which holds up at few trials and near 0 or 1."""
    weight = float(scipy.special.ndtri(_UPPER_QUANTILE)) ** 2 / trials
    centre, reach = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return [max((centre - reach) / (1 + weight), 0.0), min((centre + reach) / (1 + weight), 1.0)]


# The baseline


def train_baseline(network: Network, examples: AnyExamples, batch_size: int, seed: int) -> Arrays:
    """Train the run's model without noise, at settings that a fifth of `examples` choose.

    The run's own rates are tuned for clipped gradients, so they are not used. It minimises the
    summed loss plus a penalty on the distance from the run's first weights. For a linear model that
    is the usual penalised logistic or ridge regression.
    """
    size = min(batch_size, _BASELINE_BATCH)
    if len(examples) < _LEAST_TO_CHOOSE:
        return _trained(network, examples, *_GENTLER[0], size, seed)
    order = seeded_generator(seed, "baseline split").permutation(len(examples))
    held, kept = (examples[rows] for rows in np.split(order, [len(order) // 5]))

    def held_out_loss(candidate: tuple[float, float]) -> float:
        trained = _trained(network, kept, *candidate, size, seed)
        loss = scores_on(network, trained, held, size)[0]["loss"]
        return math.inf if loss is None else loss

    loss, gentler = min((held_out_loss(candidate), candidate) for candidate in _GENTLER)
    chosen = gentler if loss + _MARGIN * abs(loss) < held_out_loss(_USUAL) else _USUAL
    return _trained(network, examples, *chosen, size, seed)


def _trained(
    network: Network, examples: AnyExamples, rate: float, penalty: float, size: int, seed: int
) -> Arrays:
    """Train with Adam, and return the mean of the weights over the second half of the steps."""
    per_epoch = math.ceil(len(examples) / size)
    count = int(np.clip(_EPOCHS * per_epoch, _LEAST_STEPS, _MOST_STEPS))
    settings = TrainConfig(
        math.ceil(count / per_epoch),
        size,
        rate,
        optimizer="adam",
        proximal_mu=penalty / len(examples),
    )
    network.load(network.initial, training=True)
    optimizer = LocalOptimizer(network.trainable, settings)
    total = torch.zeros_like(network.vector())
    with ordinary_steps(network, examples, settings, seeded_generator(seed, "baseline")) as steps:
        for step, gradients in enumerate(islice(steps.gradients, count)):
            optimizer.step(gradients)
            if step >= count // 2:
                total += network.vector()
    return network.layout.with_values(network.initial, total.cpu() / (count - count // 2))
