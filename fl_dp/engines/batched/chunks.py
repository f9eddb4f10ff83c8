"""Trains and clips a cohort in chunks, under the plan that clients follow."""

import secrets
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fl_dp.core.simulated import SimulatedClients
from fl_dp.engines.batched.trainers import Trainer
from fl_dp.engines.batched.vectorised import VectorisedTrainer
from fl_dp.engines.summing import Asked
from fl_dp.errors import RunError, cause_of
from fl_dp.learning.training import epoch_orders, examples_used
from fl_dp.privacy.cohort_mechanism import ClippedSum, clip_stack, forms_updates
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.randomness import dropout_key, training_generator

# Memory stays bounded whatever the cohort. On a CPU, a chunk should also fit the cache.
_CHUNK_VALUES = {"cpu": 12 * 2**20, "cuda": 2**28}

# Clients, and the size that they are padded to.
Chunk = tuple[NDArray[np.int64], int]


class Chunks:
    def __init__(
        self, clients: SimulatedClients, trainer: Trainer, values_for_a_core: int | None = None
    ) -> None:
        self._clients, self._recipe, self._trainer = clients, clients.recipe, trainer
        self._sizes = examples_used(clients.partition.sizes(), self._recipe.config.train)
        # An even division leaves hardly more than one size, so it needs no padding.
        even = self._recipe.config.partition.name in ("iid", "shards")
        self._padded = trainer.padded(self._sizes, even=even)
        self._room = values_for_a_core or _CHUNK_VALUES[self._recipe.network.device.type]
        self._are_shared_out = values_for_a_core is not None

    def divided(self, present: list[int]) -> list[Chunk]:
        """Clients that are padded to one size, largest first.

        Shapes decide how an update is formed, measured and rounded, so a client's must follow
        from its own size, and not from those of its neighbours in a chunk.
        """
        clients = np.array(present)
        clients = clients[np.argsort(-self._sizes[clients], kind="stable")]
        padded, plan, chunks = self._padded[clients], self._recipe.plan, []
        # An L1 norm, or the norm of the weights themselves, needs each update formed.
        formed = 2 * sum(plan.clipper.sizes) if forms_updates(plan) else 0
        for size in np.unique(padded)[::-1].tolist():
            alike = clients[padded == size]
            most = max(1, self._room // (self._trainer.values_held(max(1, size)) + formed))
            count = -(-len(alike) // most)
            if self._are_shared_out:
                # So many go evenly into most machines' cores, without a look at this one's.
                count = min(len(alike), 1 << (count - 1).bit_length())
            chunks += [(chunk, size) for chunk in np.array_split(alike, count)]
        return chunks

    def __call__(self, asked: Asked, part: Chunk) -> ClippedSum:
        (arrays, request), (chunk, size), recipe = asked, part, self._recipe
        recipe.network.in_round(request.round)
        recipe.network.load(arrays, training=True)
        start = [weight.detach() for weight in recipe.network.trainable]
        weights = self._sizes[chunk] if recipe.algorithm.weights_by_size else np.ones_like(chunk)
        updates = self._updates(chunk, size, request.round)
        return clip_stack(recipe.plan, start, updates, weights, request.clipping_norm)

    def _updates(
        self, chunk: NDArray[np.int64], size: int, round_number: int
    ) -> list[Contributions]:
        if not size:
            weights = self._recipe.network.trainable
            return [Dense(w.detach().new_zeros(len(chunk), *w.shape)) for w in weights]
        orders = [self._order(client, round_number) for client in chunk.tolist()]
        trainer, seed = self._trainer, self._recipe.config.seed
        if isinstance(trainer, VectorisedTrainer):
            keys = [dropout_key(seed, client, round_number) for client in chunk.tolist()]
            if self._recipe.draws_in_secret:
                keys = [secrets.randbits(62) for _ in keys]
            trainer = replace(trainer, keys=torch.tensor(keys))
        try:
            with torch.enable_grad():
                return trainer.updates(orders, size)
        except Exception as error:
            raise RunError(f"Training failed in round {round_number}: {cause_of(error)}") from error

    def _order(self, client: int, round_number: int) -> NDArray[np.int64]:
        config, rows = self._recipe.config, self._clients.partition[client]
        if (
            self._trainer.ignores_order
            and self._sizes[client] == len(rows) <= config.train.batch_size
        ):
            return rows[None].repeat(config.train.epochs, axis=0)
        generator = training_generator(config.seed, client, round_number)
        return rows[epoch_orders(len(rows), config.train, generator)]
