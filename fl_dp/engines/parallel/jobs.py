"""What a process does for one client, and the trial that shows whether two processes agree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from fl_dp.algorithms.base import trains_plainly
from fl_dp.algorithms.buffers import weights_first
from fl_dp.core.client import Client
from fl_dp.core.protocol import Reply, Request
from fl_dp.core.simulated import Disks, SimulatedClients
from fl_dp.data.examples import Examples
from fl_dp.engines.summing import Asked
from fl_dp.learning.quick_layers import QuickLayers
from fl_dp.learning.training import examples_used, train
from fl_dp.privacy.cohort_mechanism import ClippedSum, clip_one
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.randomness import training_generator

_TRIAL_EXAMPLES = 4


@dataclass(frozen=True)
class Updates:
    """A client trains and is clipped. Its noise is drawn later, with that of the others."""

    clients: SimulatedClients
    quick: QuickLayers

    def divided(self, present: list[int]) -> list[int]:
        """Largest first, so that no core is left with a long one at the end."""
        return sorted(present, key=lambda client: -len(self.clients.partition[client]))

    def __call__(self, asked: Asked, client: int) -> ClippedSum:
        (arrays, request), recipe = asked, self.clients.recipe
        config, network, rows = recipe.config, recipe.network, self.clients.partition[client]

        network.in_round(request.round)

        def trained() -> torch.Tensor:
            generator = training_generator(config.seed, client, request.round)
            examples, secret = self.clients.examples[rows], recipe.draws_in_secret
            return train(network, arrays, examples, config.train, generator, secret=secret)

        with self.clients.blaming(client, request.round):
            weights = self.quick.run(trained)
        size = examples_used(len(rows), config.train) if recipe.algorithm.weights_by_size else 1
        start = network.layout.flatten(arrays)
        weights = weights_first(recipe.plan, network.layout, start, weights, request.clipping_norm)
        return clip_one(recipe.plan, start, weights, int(size), request.clipping_norm)


@dataclass(frozen=True)
class Replies:
    """A real client pays, trains, clips and adds its own noise."""

    clients: SimulatedClients
    quick: QuickLayers

    def __call__(self, asked: Asked, job: tuple[int, Disks]) -> tuple[Reply, Disks, Diagnostics]:
        client, before = job

        def answered() -> tuple[Reply, Disks, Diagnostics]:
            # A copy, so that a job which is done again finds the ledger as it was.
            disks, diagnostics = before.of([client]), Diagnostics()
            return self.clients.fit(client, *asked, disks, diagnostics), disks, diagnostics

        return self.quick.run(answered)


@dataclass(frozen=True)
class ClientWork:
    clients: SimulatedClients
    job: Callable[[Asked, Any], Any]

    @property
    def is_built_in(self) -> bool:
        recipe, examples = self.clients.recipe, self.clients.examples
        is_plain = trains_plainly(recipe.algorithm) and recipe.plan.own_noise is None
        return is_plain and recipe.network.is_stock and isinstance(examples, Examples)

    @property
    def given(self) -> list[Any]:
        recipe, task = self.clients.recipe, self.clients.recipe.network.given_task
        is_ours = type(task).__module__.startswith("fl_dp.")
        loss = getattr(task, "loss_function", None) if is_ours else task
        return [loss, recipe.algorithm, recipe.plan.own_noise]

    def __call__(self, asked: Asked, job: Any) -> Any:
        return self.job(asked, job)

    def sample(self) -> str:
        """Of a reply on a few examples, which goes nowhere. It decides only who does the jobs."""
        recipe, partition = self.clients.recipe, self.clients.partition
        client = int(np.argmax(partition.sizes()))
        examples = self.clients.examples[partition[client][:_TRIAL_EXAMPLES]]
        seeded = replace(recipe.plan, dp=replace(recipe.plan.dp, secure_rng=False))
        diagnostics = Diagnostics()
        recipe.network.in_round(None)
        device = Client(replace(recipe, plan=seeded), examples, client, diagnostics=diagnostics)
        try:
            reply = device.answer(recipe.network.initial, Request(1))
        except Exception as error:
            return type(error).__name__
        checksum = xxh3_128(repr(diagnostics.norms).encode())
        for array in reply.arrays:
            checksum.update(array.tobytes())
        return checksum.hexdigest()
