"""Run the canaries through the real engine and strategy, and note what the adversary sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.config.schema import ServerConfig
from fl_dp.base.errors import RunError
from fl_dp.experiments.audit.game import Game, broadcast
from fl_dp.federation.engines.base import ClientStates, Engine, Results, SimulatedClients
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.loop import play_rounds
from fl_dp.federation.protocol import ClientResult, Result
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.round import Round
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.diagnostics import Diagnostics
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


class _CuriousServer:
    """It stands between the real engine and the real strategy, and looks at each release."""

    def __init__(self, engine: Engine, recipe: Recipe, game: Game) -> None:
        self.masks_shares = engine.masks_shares
        self._engine, self._game, self.plan = engine, game, recipe.plan
        # Asked together, such an engine's clients would arrive as one sum.
        self._singly = game.sees_releases and recipe.config.engine_may_sum
        self._releases = np.zeros((game.tensors, game.width))

    def results(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        for group in [[client] for client in present] if self._singly else [present]:
            for result in self._engine.results(current, group, client_states, diagnostics):
                if self._game.sees_releases:
                    self._look_at(result, current)
                yield result

    def seen(self, strategy: PrivateFedAvg, replies: int) -> Floats:
        """The last round's noised sums, by tensor and canary."""
        if self._game.sees_releases:
            return self._releases
        return self._by_place(strategy.weights) * self.plan.divisor(replies)

    def _look_at(self, result: Result, current: Round) -> None:
        if isinstance(result, ClientResult):
            client, update = result.client, result.reply and current.update_in(result.reply)
        elif len(result.clients) == 1:
            client, update = result.clients[0], result.total / result.weight
        else:
            raise RunError("The engine summed the releases that the audit must see one by one.")
        if update is not None:
            own = self._game.holders == client
            self._releases[:, own] = self._by_place(update)[:, own] * self._batch(client)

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
    network, server = recipe.network, _CuriousServer(engine, recipe, game)
    strategy = PrivateFedAvg(recipe.plan, _PLAIN_AVERAGING, network.layout, network.initial)
    strategy.start_after(earlier_rounds)
    holders = set(game.holders.tolist())
    signs = np.ones(game.width, np.int64)
    shape = (plan.rounds, game.width)
    seen = Sightings(np.zeros(shape), np.zeros((*shape, game.tensors if plan.pure else 1)))

    def numbers() -> Iterator[int]:
        """Before each round, the model tells the canaries their signs."""
        for number in range(earlier_rounds + 1, earlier_rounds + plan.rounds + 1):
            strategy.set_model(broadcast(network, run, signs))
            yield number

    rounds = play_rounds(
        strategy, server, ClientStates(), numbers(), lambda r: _present(game, holders, r.cohort)
    )
    for index, (current, _) in enumerate(rounds):
        if current.aborted and not game.sees_releases:
            continue
        # A cyclic cohort is public, and a Poisson one is not.
        took_part = np.isin(game.holders, current.replied) | plan.sampler.poisson
        values = server.seen(strategy, len(current.replied)).T / (
            current.request.clipping_norm or 1
        )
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
