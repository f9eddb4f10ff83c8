"""Run the canaries through the real engine and strategy, and note what the adversary sees."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.config.schema import ServerConfig
from fl_dp.base.errors import RunError
from fl_dp.experiments.audit.game import Game, broadcast
from fl_dp.federation.engines.base import Disks, Engine, SimulatedClients
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.strategy import Aggregator
from fl_dp.privacy.randomness import Floats

# An optimiser only post-processes the round's mean, so an attacker can undo it.
_PLAIN_AVERAGING = ServerConfig(lr=1.0, momentum=0.0)


@dataclass(frozen=True)
class Sightings:
    """One run as the adversary knows it, by round and canary. It holds no coin and no sample."""

    # The sign of a canary that may have taken part, else 0.
    signs: Floats
    # The noised sum at the canary's place, in units of C. The last axis is for tensors.
    values: Floats


class _CuriousServer(Aggregator):
    """The real strategy, which also looks at each client's release as it arrives."""

    def __init__(self, recipe: Recipe, game: Game, earlier_rounds: int) -> None:
        network = recipe.network
        super().__init__(recipe.plan, _PLAIN_AVERAGING, network.layout, network.initial)
        self.start_after(earlier_rounds)
        self._game = game
        self._releases = np.zeros((game.tensors, game.width))

    def receive_sum(
        self, clients: Sequence[int], total: Tensor, weight: float, within_bound: float = 0
    ) -> None:
        game = self._game
        if game.sees_releases and len(clients) > 1:
            raise RunError("The engine summed the releases that the audit must see one by one.")
        if game.sees_releases and clients:
            own = game.holders == clients[0]
            self._releases[:, own] = self._by_place(total / weight)[:, own] * self._batch(
                clients[0]
            )
        super().receive_sum(clients, total, weight, within_bound)

    def seen(self, replies: int) -> Floats:
        """The last round's noised sums, by tensor and canary."""
        if self._game.sees_releases:
            return self._releases
        divisor = self.plan.sampler.per_round if self.plan.server_adds_noise else replies
        return self._by_place(self.layout.flatten(self.arrays)) * divisor

    def _by_place(self, vector: Tensor) -> Floats:
        return vector.double().cpu().numpy().reshape(-1, self._game.width)[: self._game.tensors]

    def _batch(self, client: int) -> float:
        """What the client divided its sums by."""
        if not self.plan.mechanism.clips_examples:
            return 1.0
        examples = int(self.plan.client_sizes[client])
        return self.plan.example_sampling(examples)[0] * examples


def play(game: Game, clients: SimulatedClients) -> Iterator[Sightings]:
    with open_engine(clients) as engine:
        for run, flipping in enumerate(game.flipping.reshape(game.runs, game.width)):
            yield _one_run(game, clients.recipe, engine, run, flipping)


def _one_run(
    game: Game, recipe: Recipe, engine: Engine, run: int, flipping: NDArray[np.bool_]
) -> Sightings:
    plan, earlier_rounds = game.plan, run * _stride(game)
    server = _CuriousServer(recipe, game, earlier_rounds)
    disks = Disks()
    holders = set(game.holders.tolist())
    signs = np.ones(game.width, np.int64)
    shape = (plan.rounds, game.width)
    seen = Sightings(np.zeros(shape), np.zeros((*shape, game.tensors if plan.pure else 1)))
    for index in range(plan.rounds):
        server.set_model(broadcast(recipe.network, run, signs))
        current = server.begin_round(earlier_rounds + index + 1)
        if current is None:
            break
        present = _present(game, holders, current.cohort)
        # Asked together, such an engine's clients would arrive as one sum.
        singly = game.sees_releases and recipe.config.engine_may_sum
        for group in [[client] for client in present] if singly else [present]:
            engine.run_round(server, group, disks)
        server.finish_round()
        if current.aborted and not game.sees_releases:
            continue
        # A cyclic cohort is public, and a Poisson one is not.
        took_part = np.isin(game.holders, current.replied) | plan.sampler.poisson
        values = server.seen(len(current.replied)).T / (current.request.clipping_norm or 1)
        if not plan.pure:
            values = values.sum(axis=1, keepdims=True) / math.sqrt(game.tensors)
        seen.signs[index], seen.values[index] = signs * took_part, values
        signs[flipping & took_part] *= -1
    return seen


def _stride(game: Game) -> int:
    """Runs share one engine. Starting this many rounds apart, they differ only in their draws."""
    plan = game.plan
    cycle = math.lcm(plan.sampler.population, plan.budget.period_rounds or 1)
    return math.ceil(plan.rounds / cycle) * cycle


def _present(game: Game, holders: set[int], cohort: list[int]) -> list[int]:
    """The worst case for the claim: canaries always reply, and others only as it counts on them."""
    present = [client for client in cohort if client in holders]
    if not game.needs_cohort:
        return present
    others = [client for client in cohort if client not in holders]
    return sorted(present + others[: game.plan.planned_replies - len(present)])
