"""The fast engine, behind `engine=batched` and `engine=parallel`.

It trains and clips a cohort part by part, and forms only the noised sum. Where the plan or the
algorithm needs each client's own reply, its processes call `PrivateClient.fit`.
"""

import resource
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from xxhash import xxh3_128

from fl_dp.base.errors import InputError, RunError, cause_of
from fl_dp.base.machine import cores, free_memory, strict_float32, threads
from fl_dp.data.examples import Examples
from fl_dp.federation.client import PrivateClient, flat_start
from fl_dp.federation.engines.base import ClientStates, Results, SimulatedClients
from fl_dp.federation.engines.inprocess import InProcessEngine
from fl_dp.federation.engines.workers import Pool
from fl_dp.federation.protocol import ClientResult, Reply, Request, SummedResult
from fl_dp.federation.release import client_budget, clipped
from fl_dp.federation.round import Round
from fl_dp.federation.updates import LocalRound
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.mechanism import ClippedSum, CohortMechanism, clip_stack, forms_updates
from fl_dp.privacy.randomness import dropout_key, training_generator
from fl_dp.training.algorithms import sums, trains_plainly
from fl_dp.training.kernels import QuickLayers
from fl_dp.training.layout import Arrays
from fl_dp.training.local import epoch_orders, examples_used
from fl_dp.training.stacked.chained import ChainTrainer
from fl_dp.training.stacked.choice import Trainer, chain_trainer, choose_trainer
from fl_dp.training.stacked.vectorised import VectorisedTrainer, is_recurrent

ModelAndRequest = tuple[Arrays, Request]
# Gives the result of each job of a round, in order.
Spread = Callable[[ModelAndRequest, Sequence[Any]], Iterable[Any]]

# Memory stays bounded whatever the cohort. On a CPU, a chunk should also fit the cache.
_CHUNK_VALUES = {"cpu": 12 * 2**20, "cuda": 2**28}

# Clients, and the size that they are padded to.
Chunk = tuple[NDArray[np.int64], int]

_TRIAL_EXAMPLES = 4

_CHUNK_VALUES_FOR_A_CORE = 2**23
# Beyond these, one client fills a core well enough, and stacking only costs memory traffic.
_MOST_CHAINED_VALUES, _MOST_VECTORISED_WEIGHTS = 2**20, 2**15
_SLOW_UNDER_VMAP = nn.modules.conv._ConvNd | nn.MultiheadAttention
# Alone, a recurrent client runs Python at every time step, so larger ones gain too. An LSTM has a
# fused kernel, and gains only up to so many weights times examples in a batch.
_MOST_RECURRENT_VALUES, _MOST_LSTM_STEP = 2**22, 2**20
# One process adds up all results, and each worker takes a few file descriptors.
_MOST_PROCESSES = 64
# More would mostly wait for each other's Python.
_MOST_THREADS = 8


@dataclass
class FastEngine:
    """`job` says how clients train, and `spread` in which threads or processes."""

    clients: SimulatedClients
    job: "Chunks | Updates | Replies"
    spread: Spread
    # So that a job is rounded alike in every process, on any number of cores.
    one_thread: bool = False
    masks_shares: bool = False

    def results(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        asked = current, present, client_states, diagnostics
        with threads(1) if self.one_thread else nullcontext():
            if current.request.query is not None:
                yield from InProcessEngine(self.clients).results(*asked)
            elif isinstance(self.job, Replies):
                yield from self._replies(*asked)
            else:
                yield from self._summed(self.job, *asked)

    def _replies(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        jobs = [(client, client_states.of([client])) for client in present]
        results = self.spread((current.spec.model, current.request), jobs)
        for client, (reply, kept, noted) in zip(present, results, strict=True):
            client_states.update(kept)
            diagnostics.merge(noted)
            yield ClientResult(client, reply)

    def _summed(
        self,
        job: "Chunks | Updates",
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        plan, request, device = current.plan, current.request, self.clients.recipe.network.device
        refusals = {}
        for client in present if client_budget(plan) else ():
            if (refusal := self.clients.charge(client, current.spec, client_states)) is not None:
                refusals[client] = refusal
        yield from map(ClientResult._make, refusals.items())
        if not (paid := [client for client in present if client not in refusals]):
            return
        mechanism = CohortMechanism(plan, request.clipping_norm, device)
        with strict_float32(device):
            for part in self.spread((current.spec.model, request), job.divided(paid)):
                mechanism.add(part)
        total = mechanism.release(paid, request.round, current.start)
        diagnostics.merge(mechanism.diagnostics)
        yield SummedResult(paid, total, mechanism.weight, mechanism.within_bound)


def batched_engine(clients: SimulatedClients, trainer: Trainer) -> FastEngine:
    """Stacks of clients, in this process."""
    chunks = Chunks(clients, trainer)
    return FastEngine(clients, chunks, lambda asked, jobs: (chunks(asked, job) for job in jobs))


@contextmanager
def parallel_engine(clients: SimulatedClients) -> Iterator[FastEngine]:
    """The fastest way to train for this model, with a thread or a process for each core."""
    available = cores()
    with threads(1):
        job = fastest_job(clients)
    with ExitStack() as ending:
        spread: Spread
        if isinstance(job, Chunks) and job.suits_threads(available):
            # Threads are ready at once, where a process takes seconds to import torch.
            helpers = ThreadPoolExecutor(
                available, initializer=torch.set_num_threads, initargs=(1,)
            )
            spread = partial(_on_threads, job, ending.enter_context(helpers), 2 * available)
        else:
            with threads(1):
                size = partial(_worker_count, clients, available)
                pool = Pool(ClientWork(clients, job), size, clients.recipe.config.rounds)
            spread = ending.enter_context(closing(pool)).results
        yield FastEngine(clients, job, spread, one_thread=True)


def _on_threads(
    chunks: "Chunks", helpers: Executor, ahead: int, asked: ModelAndRequest, parts: Sequence[Chunk]
) -> Iterator[ClippedSum]:
    """Yield each part's sum in order. This thread trains none, since torch's modes are its own."""
    chunks.load(asked)
    begun: deque[Future[ClippedSum]] = deque()
    try:
        for part in parts:
            begun.append(helpers.submit(chunks.clipped, asked[1], part))
            if len(begun) == ahead:
                yield begun[0].result()
                begun.popleft()
        while begun:
            yield begun[0].result()
            begun.popleft()
    finally:
        # None may go on reading the weights once the round is over.
        wait([future for future in begun if not future.cancel()])


# The three kinds of job


class Chunks:
    """Trains and clips stacks of clients, each stack in one set of tensor operations."""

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
        """Divide the clients into chunks that are each padded to one size, largest first.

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

    def suits_threads(self, available: int) -> bool:
        """Whether it runs no code of the user's and draws nothing, and few threads would serve."""
        cohort = list(range(self._recipe.plan.sampler.per_round))
        is_chain = isinstance(self._trainer, ChainTrainer)
        return is_chain and min(available, len(self.divided(cohort))) <= _MOST_THREADS

    def __call__(self, asked: ModelAndRequest, part: Chunk) -> ClippedSum:
        self.load(asked)
        with self._recipe.keeping_clients_apart():
            return self.clipped(asked[1], part)

    def load(self, asked: ModelAndRequest) -> None:
        arrays, request = asked
        self._recipe.network.in_round(request.round)
        self._recipe.network.load(arrays, training=True)

    def clipped(self, request: Request, part: Chunk) -> ClippedSum:
        """Train from the weights that were loaded, which stay as they are."""
        (chunk, size), recipe = part, self._recipe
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
                return trainer.updates(orders, size, self._recipe.rate_share(round_number))
        except Exception as error:
            raise RunError(f"Training failed in round {round_number}: {cause_of(error)}") from error

    def _order(self, client: int, round_number: int) -> NDArray[np.int64]:
        config, rows = self._recipe.config, self._clients.partition[client]
        if (
            self._trainer.ignores_order
            and self._sizes[client] == len(rows) <= config.train.batch_size
        ):
            return rows[None].repeat(config.train.steps or config.train.epochs, axis=0)
        generator = training_generator(config.seed, client, round_number)
        return rows[epoch_orders(len(rows), config.train, generator)]


@dataclass(frozen=True)
class Updates:
    """Trains and clips one client at a time. The noise is drawn later, for the whole cohort."""

    clients: SimulatedClients
    quick: QuickLayers

    def divided(self, present: list[int]) -> list[int]:
        """Largest first, so that no core is left with a long one at the end."""
        return sorted(present, key=lambda client: -len(self.clients.partition[client]))

    def __call__(self, asked: ModelAndRequest, client: int) -> ClippedSum:
        (arrays, request), recipe = asked, self.clients.recipe
        spec, rows = recipe.spec(request, arrays), self.clients.partition[client]
        start = flat_start(recipe, spec)
        local = LocalRound(recipe, spec, start, client)
        with self.clients.blaming(client, request.round):
            update = self.quick.run(lambda: local.train(self.clients.examples[rows]))
        return clipped(spec, start, update)


@dataclass(frozen=True)
class Replies:
    """Calls `PrivateClient.fit`, so that each client pays and adds its own noise."""

    clients: SimulatedClients
    quick: QuickLayers

    def __call__(
        self, asked: ModelAndRequest, job: tuple[int, ClientStates]
    ) -> tuple[Reply, ClientStates, Diagnostics]:
        client, before = job

        def answered() -> tuple[Reply, ClientStates, Diagnostics]:
            # A copy, so that a job which is done again finds the ledger as it was.
            client_states, diagnostics = before.of([client]), Diagnostics()
            return (
                self.clients.fit(client, *asked, client_states, diagnostics),
                client_states,
                diagnostics,
            )

        return self.quick.run(answered)


@dataclass(frozen=True)
class ClientWork:
    """A job as `Pool` takes it, with what shows whether a worker computes the same."""

    clients: SimulatedClients
    job: Callable[[ModelAndRequest, Any], Any]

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

    def __call__(self, asked: ModelAndRequest, job: Any) -> Any:
        return self.job(asked, job)

    def sample(self) -> str:
        """Digest a reply on a few examples. It is never sent, and decides only who does jobs."""
        recipe, partition = self.clients.recipe, self.clients.partition
        client = int(np.argmax(partition.sizes()))
        examples = self.clients.examples[partition[client][:_TRIAL_EXAMPLES]]
        seeded = replace(recipe.plan, dp=replace(recipe.plan.dp, secure_rng=False))
        diagnostics = Diagnostics()
        recipe.network.in_round(None)
        device = PrivateClient(
            replace(recipe, plan=seeded), examples, client, diagnostics=diagnostics
        )
        request = Request(1, step=0 if seeded.shares_steps else None)
        try:
            reply = device.fit(recipe.network.initial, request.as_config())
        except Exception as error:
            return type(error).__name__
        checksum = xxh3_128(repr(diagnostics.norms).encode())
        for array in reply.arrays:
            checksum.update(array.tobytes())
        return checksum.hexdigest()


def fastest_job(clients: SimulatedClients) -> Chunks | Updates | Replies:
    """Choose by the model and the settings alone, and never by any client's data."""
    recipe, plan = clients.recipe, clients.recipe.plan
    is_plain = trains_plainly(recipe.algorithm) and sums(recipe.algorithm)
    if plan.mechanism.clips_examples or plan.adds_skellam or recipe.personal or not is_plain:
        return Replies(clients, QuickLayers(recipe.network))
    if trainer := stacking_trainer(clients):
        return Chunks(clients, trainer, _CHUNK_VALUES_FOR_A_CORE)
    # Any other noise costs about as much as training, so it is best drawn on all cores too.
    if plan.noise_adds_up or not plan.client_noise:
        return Updates(clients, QuickLayers(recipe.network))
    return Replies(clients, QuickLayers(recipe.network))


def stacking_trainer(clients: SimulatedClients) -> Trainer | None:
    """A trainer for stacks, if the model is so small that one client would mostly run Python."""
    network, settings = clients.recipe.network, clients.recipe.config.train
    if not isinstance(clients.examples, Examples):
        return None
    if chained := chain_trainer(network, clients.examples, settings):
        return chained if chained.values_held(settings.batch_size) <= _MOST_CHAINED_VALUES else None
    layers, weights = list(network.module.modules()), _count_weights([network.module])
    is_small = weights <= _MOST_VECTORISED_WEIGHTS
    if recurrent := is_recurrent(network):
        held = VectorisedTrainer(network, clients.examples, settings).values_held(
            settings.batch_size
        )
        fused = _count_weights(layer for layer in layers if isinstance(layer, nn.LSTM))
        is_small = held <= _MOST_RECURRENT_VALUES and fused * settings.batch_size <= _MOST_LSTM_STEP
    if is_small and not any(isinstance(layer, _SLOW_UNDER_VMAP) for layer in layers):
        with suppress(InputError):
            # Its dropout has other masks than a client alone, which is safe where both are secret.
            trainer = choose_trainer(
                network, clients.examples, settings, made_up=True, dropout=recurrent
            )
            # Otherwise its clients would take their steps one at a time.
            if isinstance(trainer, VectorisedTrainer) and trainer.rounds_evenly(
                settings.batch_size
            ):
                return trainer
    return None


def _count_weights(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def _worker_count(clients: SimulatedClients, available: int) -> int:
    """One worker for each further core, as far as the memory lets each grow like this process."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    data = clients.examples.inputs.nbytes if isinstance(clients.examples, Examples) else 0
    affordable = max(0, free_memory() - data) // max(peak - data, 2**28)
    cohort = clients.recipe.plan.sampler.per_round
    return min(min(available, cohort, _MOST_PROCESSES) - 1, affordable)
