"""Scores each client's personal model on held-out rows of its own. No ε covers these scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fl_dp.base.config.schema import Config, TrainConfig
from fl_dp.base.errors import InputError, RunError
from fl_dp.data.datasets import labels_in
from fl_dp.data.examples import Data, Partition, opened
from fl_dp.data.splits import Rows
from fl_dp.federation.recipe import Recipe
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.training.algorithms import personalises, unpacked
from fl_dp.training.evaluation import Scores, scores_on
from fl_dp.training.layout import Arrays
from fl_dp.training.local import train
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Predictions
from fl_dp.training.tasks.language import TokenTask

# DP-SGD's own rate and batches suit clipped gradients, and are far too large for plain ones.
_PLAIN_RATE, _PLAIN_BATCH = 0.05, 32
# More predicted values, as of a vocabulary at each position, could fill the memory.
_MOST_POOLED = 2**27


def held_out_by_client(config: Config, data: Data, training: Partition) -> list[Rows]:
    """Give each client its own held-out rows or, in a built-in partition, some like its own."""
    if data.owners is not None:
        own = [data.held_out_clients.get(name, np.empty(0, np.int64)) for name in data.client_names]
        if not any(map(len, own)):
            raise InputError(
                "Personal models are scored on their clients' held-out rows, and none has any. Set "
                "data.split=rows, or give test_data with the clients of train_data."
            )
        return own
    holders = training.holders()
    kinds, held_kinds = np.zeros_like(holders), np.zeros(len(data.held_out), np.int64)
    if config.partition.name in ("dirichlet", "shards") and len(data.held_out):
        held = labels_in(opened(data.held_out), "test_data")
        if data.known_labels is None or held.numel() != len(held_kinds):
            raise InputError(
                f"personal.* deals out the held-out rows by class under partition="
                f"{config.partition.name}, which needs one class for each. Use partition=iid."
            )
        kinds = data.known_labels.long().flatten().numpy()[training.rows]
        held_kinds = held.long().flatten().numpy()
    generator, clients = seeded_generator(config.seed, "held out"), np.full(len(held_kinds), -1)
    for kind in np.intersect1d(kinds, held_kinds):
        # Evenly spaced along the class's training rows, so each client gets its share.
        own_kind, rows = holders[kinds == kind], np.flatnonzero(held_kinds == kind)
        points = np.arange(len(rows)) * len(own_kind) + generator.integers(len(own_kind))
        clients[generator.permutation(rows)] = own_kind[points // len(rows)]
    order = np.argsort(clients, kind="stable")
    return np.split(order, clients[order].searchsorted(np.arange(len(training))))[1:]


def personal_scores(
    recipe: Recipe, data: Data, training: Partition, model: Arrays, states: Mapping[int, bytes]
) -> Scores:
    """Score all clients' predictions together, as the global model's are.

    A task that keeps none gets the mean over the clients, each weighted by its rows.
    """
    config, network = recipe.config, recipe.network
    found: dict[str, list[tuple[float | None, int]]] = defaultdict(list)
    kept: list[Predictions | None] = []
    values = 0
    network.in_round(None)
    for client, rows in enumerate(held_out_by_client(config, data, training)):
        if not len(rows):
            continue
        own = _own_model(recipe, model, states.get(client, b""))
        if config.personal.epochs:
            # A blank stands for each dropped row where the sizes are public.
            examples = data.train[training[client][training[client] < len(data.train)]]
            order = seeded_generator(config.seed, "fine-tuning", client)
            tuned = train(network, own, examples, _fine_tuning(config), order)
            own = network.layout.with_values(own, tuned)
        scores, _, made = scores_on(network, own, data.held_out[rows], config.train.batch_size)
        for name, value in scores.items():
            found[name].append((value, len(rows)))
        values += sum(outputs.numel() for outputs, _ in made.batches) if made else 0
        kept.append(made if values <= _MOST_POOLED else None)
    means = {name: _mean(each, of_all=name == "loss") for name, each in found.items()}
    return means | _pooled(network.task, kept)


def _own_model(recipe: Recipe, model: Arrays, state: bytes) -> Arrays:
    if recipe.personal:
        return recipe.personal.model(model, state)
    if not personalises(recipe.algorithm):
        return model
    network, places = recipe.network, recipe.layout.parameter_places
    whole = recipe.layout.flatten(model).to(network.device, network.dtype)
    with network.seeded(recipe.config.seed):
        own = recipe.fresh_algorithm().personal(
            whole[places].clone(), unpacked(state, whole.device)
        )
    if not isinstance(own, Tensor) or own.shape != whole[places].shape:
        raise RunError(
            f"The algorithm's personal must return a vector of {len(whole[places])} values, as its "
            "weights are."
        )
    whole[places] = own.detach().to(whole)
    return recipe.layout.with_values(model, whole)


def _pooled(task: Task, kept: list[Predictions | None]) -> Scores:
    whole = [each for each in kept if each and (each.batches or each.sums)]
    if not kept or len(whole) < len(kept):
        return {}
    scores: Mapping[str, float]
    if isinstance(task, TokenTask):
        sums: Counter[Any] = Counter()
        for each in whole:
            # Not +, which would drop a loss of NaN.
            sums.update(each.sums)
        scores = task.scores_of(sums)
    else:
        scores = whole[0].task._scores(batch for each in whole for batch in each.batches)
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def _fine_tuning(config: Config) -> TrainConfig:
    settings = replace(config.train, epochs=config.personal.epochs, steps=None)
    if mechanism_of(config.dp).clips_examples:
        rate = _PLAIN_RATE if settings.optimizer == "sgd" else settings.lr
        # At a constant rate, one outlier in the last batches can undo a regression.
        size = min(settings.batch_size, _PLAIN_BATCH)
        settings = replace(settings, lr=rate, batch_size=size, schedule="linear")
    return replace(settings, lr=config.personal.lr or settings.lr)


def _mean(values: list[tuple[float | None, int]], *, of_all: bool) -> float | None:
    """A client with one class has no AUC, and is left out. One that diverged must not be."""
    known = [pair for pair in values if pair[0] is not None]
    if not known or (of_all and len(known) < len(values)):
        return None
    scores, weights = np.array(known).T
    return float(np.average(scores, weights=weights))
