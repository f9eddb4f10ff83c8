"""Charges, trains, clips and noises a cohort in chunks, under the plan that clients follow."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from fl_dp.algorithms.base import sums, trains_plainly
from fl_dp.core.account import client_budget
from fl_dp.core.aggregator import Aggregator
from fl_dp.core.simulated import Disks, SimulatedClients
from fl_dp.engines.batched.trainers import cannot_batch, choose_trainer
from fl_dp.errors import RunError, cause_of
from fl_dp.learning.training import epoch_orders, examples_used
from fl_dp.privacy.cohort_mechanism import CohortMechanism
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.randomness import training_generator

# Memory stays bounded whatever the cohort. On a CPU, a chunk should also fit the cache.
_CHUNK_VALUES = {"cpu": 12 * 2**20, "cuda": 2**28}


class BatchedEngine:
    masks_shares = False

    def __init__(self, clients: SimulatedClients, *, made_up: bool = False) -> None:
        self._clients, self._recipe = clients, clients.recipe
        self._sizes = examples_used(clients.partition.sizes(), self._recipe.config.train)
        if not trains_plainly(self._recipe.algorithm) or not sums(self._recipe.algorithm):
            raise cannot_batch("its algorithm has its own training, or needs each client's reply")
        self._trainer = choose_trainer(
            self._recipe.network, clients.examples, self._recipe.config.train, made_up=made_up
        )
        # An even division leaves hardly more than one size, so it needs no padding.
        even = self._recipe.config.partition.name in ("iid", "shards")
        self._padded = self._trainer.padded(self._sizes, even=even)

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        plan, network = self._recipe.plan, self._recipe.network
        request, diagnostics = strategy.open_round.request, Diagnostics()
        if client_budget(plan):
            present = [client for client in present if self._pays(client, strategy, disks)]
        if not present:
            return diagnostics
        network.load(strategy.arrays, training=True)
        mechanism = CohortMechanism(plan, network.trainable, request.clipping_norm, diagnostics)
        for chunk, size in self._chunks(present):
            weights = (
                self._sizes[chunk]
                if self._recipe.algorithm.weights_by_size
                else np.ones_like(chunk)
            )
            mechanism.add(self._updates(chunk, size, request.round), weights)
        total = mechanism.release(present, request.round)
        strategy.receive_sum(present, total.cpu(), mechanism.weight, mechanism.within_bound)
        return diagnostics

    def _pays(self, client: int, strategy: Aggregator, disks: Disks) -> bool:
        refusal = self._clients.charge(client, strategy.arrays, strategy.open_round.request, disks)
        if refusal is not None:
            strategy.receive(client, refusal)
        return refusal is None

    def _chunks(self, present: list[int]) -> Iterator[tuple[NDArray[np.int64], int]]:
        """Clients that are padded to one size, largest first, with that size.

        Shapes decide how an update is formed, measured and rounded, so a client's must follow
        from its own size, and not from those of its neighbours in a chunk.
        """
        clients = np.array(present)
        clients = clients[np.argsort(-self._sizes[clients], kind="stable")]
        padded = self._padded[clients]
        room = _CHUNK_VALUES[self._recipe.network.device.type]
        # An L1 norm, or the norm of the weights themselves, needs each update formed.
        plan = self._recipe.plan
        formed = 2 * sum(plan.clipper.sizes) if CohortMechanism.forms_updates(plan) else 0
        for size in np.unique(padded)[::-1].tolist():
            alike = clients[padded == size]
            most = max(1, room // (self._trainer.values_held(max(1, size)) + formed))
            for chunk in np.array_split(alike, -(-len(alike) // most)):
                yield chunk, size

    def _updates(
        self, chunk: NDArray[np.int64], size: int, round_number: int
    ) -> list[Contributions]:
        if not size:
            weights = self._recipe.network.trainable
            return [Dense(w.detach().new_zeros(len(chunk), *w.shape)) for w in weights]
        orders = [self._order(client, round_number) for client in chunk.tolist()]
        try:
            with torch.enable_grad():
                return self._trainer.updates(orders, size)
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
