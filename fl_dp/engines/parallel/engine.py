"""Chooses a way to train, by the model and the settings, and spreads it over the cores."""

import resource
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import nn

from fl_dp.algorithms.base import sums, trains_plainly
from fl_dp.core.aggregator import Aggregator
from fl_dp.core.simulated import Disks, SimulatedClients
from fl_dp.data.examples import Examples
from fl_dp.engines.base import Engine
from fl_dp.engines.batched.chunks import Chunks
from fl_dp.engines.batched.trainers import Trainer, chain_trainer, choose_trainer
from fl_dp.engines.parallel.jobs import ClientWork, Replies, Updates
from fl_dp.engines.parallel.pool import Pool
from fl_dp.engines.summing import Parts, Spread, SummingEngine
from fl_dp.errors import InputError
from fl_dp.learning.quick_layers import QuickLayers
from fl_dp.machine import cores, free_memory, threads
from fl_dp.privacy.diagnostics import Diagnostics

_CHUNK_VALUES = 2**23
# Beyond these, one client fills a core well enough, and stacking only costs memory traffic.
_MOST_CHAINED_VALUES, _MOST_VECTORISED_WEIGHTS = 2**20, 2**15
_SLOW_UNDER_VMAP = nn.modules.conv._ConvNd | nn.RNNBase | nn.MultiheadAttention
# One process adds up all results, and each worker takes a few file descriptors.
_MOST_PROCESSES = 64


@contextmanager
def parallel_engine(clients: SimulatedClients) -> Iterator[Engine]:
    available = cores()
    with threads(1):
        parts = _parts(clients)
        job = parts or Replies(clients, QuickLayers(clients.recipe.network))
        pool = Pool(ClientWork(clients, job), lambda: _workers(clients, available))
    with closing(pool):
        if parts is None:
            yield _OneThread(_ReplyingEngine(pool.results))
        else:
            yield _OneThread(SummingEngine(clients, parts, pool.results))


@dataclass
class _OneThread:
    """So a job is rounded alike in every process, on any number of cores."""

    engine: Engine
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        with threads(1):
            return self.engine.run_round(strategy, present, disks)


@dataclass
class _ReplyingEngine:
    spread: Spread
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        diagnostics, jobs = Diagnostics(), [(client, disks.of([client])) for client in present]
        results = self.spread((strategy.arrays, strategy.open_round.request), jobs)
        for client, (reply, kept, noted) in zip(present, results, strict=True):
            disks.update(kept)
            diagnostics.merge(noted)
            strategy.receive(client, reply)
        return diagnostics


def _parts(clients: SimulatedClients) -> Parts | None:
    """None where each client must make its own reply."""
    recipe, plan = clients.recipe, clients.recipe.plan
    is_plain = trains_plainly(recipe.algorithm) and sums(recipe.algorithm)
    if plan.mechanism.clips_examples or not is_plain:
        return None
    if trainer := stacking_trainer(clients):
        return Chunks(clients, trainer, _CHUNK_VALUES)
    # Any other noise costs about as much as training, so it is best drawn on all cores too.
    if plan.noise_adds_up or not plan.client_noise:
        return Updates(clients, QuickLayers(recipe.network))
    return None


def stacking_trainer(clients: SimulatedClients) -> Trainer | None:
    """For a model so small that a client alone would spend its time in Python."""
    network, settings = clients.recipe.network, clients.recipe.config.train
    if not isinstance(clients.examples, Examples):
        return None
    if chained := chain_trainer(network, clients.examples, settings):
        return chained if chained.values_held(settings.batch_size) <= _MOST_CHAINED_VALUES else None
    is_small = sum(map(torch.numel, network.module.parameters())) <= _MOST_VECTORISED_WEIGHTS
    if is_small and not any(isinstance(m, _SLOW_UNDER_VMAP) for m in network.module.modules()):
        with suppress(InputError):
            return choose_trainer(network, clients.examples, settings, made_up=True, dropout=False)
    return None


def _workers(clients: SimulatedClients, available: int) -> int:
    """One for each further core, as far as the memory allows each to grow like this process."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    data = clients.examples.inputs.nbytes if isinstance(clients.examples, Examples) else 0
    affordable = max(0, free_memory() - data) // max(peak - data, 2**28)
    cohort = clients.recipe.plan.sampler.per_round
    return min(min(available, cohort, _MOST_PROCESSES) - 1, affordable)
