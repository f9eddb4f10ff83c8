"""How good the global model is, on held-out data."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from fl_dp.copying.global_generators import torch_seeded
from fl_dp.data.examples import AnyExamples, Data, Examples, Records, opened
from fl_dp.errors import InputError
from fl_dp.learning.layout import Arrays
from fl_dp.learning.micro_batches import micro_batches
from fl_dp.learning.network import Network
from fl_dp.tasks.means import MeanLoss
from fl_dp.tasks.supervised import Supervised

# For tensors that are in memory already. Other examples may be of any size, and go as in training.
_BATCH = 500
# So many rows and values go as one batch, where the loss is the user's.
_MOST_ROWS_AT_ONCE, _MOST_AT_ONCE = 4096, 2**17
# A file may name a client for every few rows, and each one's scores take a pass of their own.
_MOST_OWNERS_SCORED = 500

Scores = dict[str, float | None]


@dataclass(frozen=True)
class Evaluation:
    """The task's `scores` come in its own order, with `loss` last. None is not finite."""

    scores: Scores = field(default_factory=dict)
    per_class: list[dict[str, Any]] = field(default_factory=list)
    per_client: dict[str, dict[str, Any]] = field(default_factory=dict)
    per_group: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    site_comparison: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Batches:
    """They can be gone through more than once, and only one is held at a time."""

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


def evaluate(
    network: Network, arrays: Arrays, examples: AnyExamples, batch_size: int
) -> Evaluation:
    if not len(examples):
        return Evaluation()
    network.in_round(None)
    return Evaluation(*scores_on(network, arrays, examples, batch_size))


def client_scores(
    network: Network, arrays: Arrays, data: Data, batch_size: int
) -> dict[str, dict[str, Any]]:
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
    """What the loss would be if the model's running statistics were right."""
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
) -> tuple[Scores, list[dict[str, Any]]]:
    """The scores of the model `arrays`, and any for each class."""
    network.load(arrays, training=False)
    for layer in network.updating_norms if by_batch else ():
        layer.train()
    task = network.task
    if isinstance(examples, Examples) and isinstance(task, Supervised):
        is_small = len(examples) <= _MOST_ROWS_AT_ONCE and examples.inputs.numel() <= _MOST_AT_ONCE
        batch_size = len(examples) if is_small and task.loss_function else _BATCH
    batches = _Batches(network, examples, batch_size)
    # A loss of the user's may weight a batch by its labels, by which the rows may be sorted.
    is_mixed = network.has_own_task or getattr(task, "loss_function", None) or by_batch
    mixed = batches.shuffled() if is_mixed else batches
    with torch.no_grad(), network.seeded(0), network.arithmetic():
        given: Mapping[str, float]
        if network.loss_needs_training and type(task) is Supervised:
            given = {}
        elif (fed := network.fed_task) and isinstance(examples, Records):
            with network.kernels.in_use():
                given = task.scores(network.module, micro_batches(network, fed, examples.opened()))
        else:
            given = task.scores(network.module, batches if network.has_own_task else mixed)
        scores = _checked(given)
        loss = scores.pop("loss") if "loss" in scores else _mean_loss(mixed)
    finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    return finite | {"loss": loss if math.isfinite(loss) else None}, getattr(given, "per_class", [])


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
    """The same at each call, though the task may draw, or take its batch apart."""
    with (torch_seeded if network.device.type == "cpu" else network.seeded)(seed):
        return network.task.loss(network.module, tree_map(_own, batch))


def _own(part: Any) -> Any:
    return part.clone() if isinstance(part, Tensor) else copy.copy(part)
