"""Who is asked in each round: `Cohorts`, and `Sampler` for a rule of the user's own.

Only Poisson cohorts are secret. Any others are fixed before training, so no data can sway them, and
the plan knows each client's turns.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from fl_dp.base.errors import InputError, RunError, cause_of
from fl_dp.privacy.randomness import Stream, seeded_generator

Numbers = NDArray[np.int64]

# Cohorts that are drawn beforehand are all held in memory.
_MOST_ROUNDS, _MOST_TURNS = 100_000, 20_000_000


@dataclass(frozen=True)
class SamplerRound:
    """One round, as `Sampler.cohort` gets it.

    Attributes:
        round: the round's number, from 1.
        clients: how many clients there are. They are numbered from 0.
        size: `clients.per_round`, the most that a cohort may have.
        ids: what the data calls each client, or nothing if they go by their numbers.
        turns: how often each client has been asked so far.
        last: the round in which each was last asked, or 0.
        generator: a NumPy generator, which follows from `seed` and the round.
    """

    round: int
    clients: int
    size: int
    ids: tuple[str, ...]
    turns: Numbers
    last: Numbers
    generator: np.random.Generator


class Sampler(ABC):
    """A rule that chooses each round's clients, such as by their availability.

    Pass an instance as `fl_dp.run(sampler=...)`. A copy of it is asked for all rounds in order,
    before training. The ε is that of the client with the most turns, and earns nothing from
    chance. It holds as long as the choice does not follow from any client's data.
    """

    @abstractmethod
    def cohort(self, draw: SamplerRound) -> Iterable[int]:
        """Choose one round's clients.

        Args:
            draw: the round, the clients and their turns so far.

        Returns:
            The numbers of up to `draw.size` different clients, or of none.
        """


@dataclass(frozen=True, eq=False)
class Drawn:
    """The cohorts of all rounds, each in rising order."""

    cohorts: tuple[Numbers, ...]

    @cached_property
    def gap(self) -> int:
        """The fewest rounds from a client's turn to its next, or all rounds if none has two."""
        clients, sizes = np.concatenate(self.cohorts), [*map(len, self.cohorts)]
        order = np.argsort(clients, kind="stable")
        rounds = np.arange(len(sizes)).repeat(sizes)[order]
        return int(np.diff(rounds)[np.diff(clients[order]) == 0].min(initial=len(sizes)))

    @cached_property
    def smallest(self) -> int:
        """The size of the smallest cohort that is not empty."""
        return min(filter(None, map(len, self.cohorts)), default=1)

    @cached_property
    def digests(self) -> Numbers:
        return np.array([xxh3_64(each.tobytes()).intdigest() >> 1 for each in self.cohorts])

    def turns(self, rounds: int) -> tuple[Numbers, Numbers]:
        """Return the clients that the first `rounds` rounds ask, and how often."""
        if rounds not in self._counted:
            asked = np.concatenate([np.empty(0, np.int64), *self.cohorts[:rounds]])
            self._counted[rounds] = np.unique(asked, return_counts=True)
        return self._counted[rounds]

    @cached_property
    def _counted(self) -> dict[int, tuple[Numbers, Numbers]]:
        return {}


@dataclass(frozen=True)
class Cohorts:
    """Gives each round's clients.

    With `poisson`, each is included independently and in secret, which amplifies privacy. Unless
    they were `drawn`, one public permutation is walked `per_round` at a time, which gives each the
    fewest turns.
    """

    population: int
    per_round: int
    poisson: bool
    seed: int
    drawn: Drawn | None = field(default=None, repr=False)

    @property
    def rate(self) -> float:
        return self.per_round / self.population

    @property
    def gap(self) -> int:
        """The least number of rounds from one of a client's turns to its next."""
        if self.drawn:
            return self.drawn.gap
        return 1 if self.poisson else max(1, self.population // self.per_round)

    @property
    def smallest(self) -> int:
        """The fewest clients that a round is planned to ask, unless it asks none."""
        return self.drawn.smallest if self.drawn else self.per_round

    def cohort(self, round_number: int, stream: Stream) -> list[int]:
        """Return a round's clients in rising order. Rounds count from 1."""
        if self.poisson:
            return stream.poisson_sample(self.population, self.rate).tolist()
        if self.drawn:
            if round_number > len(self.drawn.cohorts):
                raise RunError(
                    f"The cohorts were drawn for rounds={len(self.drawn.cohorts)}, and this is "
                    f"round {round_number}. Set rounds to the server's number of rounds."
                )
            return self.drawn.cohorts[round_number - 1].tolist()
        first = (round_number - 1) * self.per_round
        places = np.arange(first, first + self.per_round) % self.population
        return np.sort(self._order[places]).tolist()

    def turns(self, rounds: int) -> Numbers:
        """Count how often each client is asked, unless by Poisson sampling."""
        if self.drawn:
            turns, (clients, counts) = np.zeros(self.population, np.int64), self.drawn.turns(rounds)
            turns[clients] = counts
            return turns
        laps, remainder = divmod(rounds * self.per_round, self.population)
        turns = np.full(self.population, laps)
        turns[self._order[:remainder]] += 1
        return turns

    def most_turns(self, rounds: int) -> int:
        if self.drawn:
            return int(self.drawn.turns(rounds)[1].max(initial=0))
        return -(-rounds * self.per_round // self.population)

    @cached_property
    def _order(self) -> Numbers:
        return seeded_generator(self.seed, "schedule").permutation(self.population)


def drawn_uniformly(cohorts: Cohorts, rounds: int) -> Drawn:
    def choose(number: int, generator: np.random.Generator) -> Numbers:
        return generator.choice(cohorts.population, cohorts.per_round, replace=False)

    return _drawn(cohorts, rounds, choose)


def drawn_by(sampler: Sampler, cohorts: Cohorts, rounds: int, ids: Sequence[str]) -> Drawn:
    turns, last = np.zeros((2, cohorts.population), np.int64)
    name, ids = type(sampler).__name__, tuple(ids)

    def choose(number: int, generator: np.random.Generator) -> Numbers:
        so_far = turns.copy(), last.copy()
        draw = SamplerRound(number, len(turns), cohorts.per_round, ids, *so_far, generator)
        try:
            chosen = np.array([*own.cohort(draw)])
        except Exception as error:
            cause = cause_of(error)
            raise InputError(f"sampler: {name} failed in round {number}: {cause}") from error
        if fault := _fault_in(chosen, cohorts):
            raise InputError(f"sampler: in round {number}, {name} returned {fault}.")
        chosen = chosen.astype(np.int64)
        turns[chosen] += 1
        last[chosen] = number
        return chosen

    try:
        own = copy.deepcopy(sampler)
    except Exception as error:
        raise InputError(f"sampler: {name} cannot be copied: {cause_of(error)}") from error
    drawn = _drawn(cohorts, rounds, choose)
    if rounds and not turns.any():
        raise InputError(f"sampler: {name} chose no client in any round.")
    return drawn


def _drawn(
    cohorts: Cohorts, rounds: int, choose: Callable[[int, np.random.Generator], Numbers]
) -> Drawn:
    if rounds > _MOST_ROUNDS or rounds * cohorts.per_round > _MOST_TURNS:
        raise InputError(
            f"These cohorts are drawn before training, for at most {_MOST_ROUNDS:,} rounds and "
            f"{_MOST_TURNS:,} turns in all. Lower rounds or clients.per_round, or use "
            "clients.sampling=cyclic."
        )
    # Noise is calibrated for one round at the least.
    numbers = range(1, max(rounds, 1) + 1)
    chosen = (choose(n, seeded_generator(cohorts.seed, "cohorts", 0, n)) for n in numbers)
    return Drawn(tuple(map(np.sort, chosen)))


def _fault_in(chosen: NDArray[np.generic], cohorts: Cohorts) -> str | None:
    if not chosen.size:
        return None if chosen.ndim == 1 else "nested lists. Return the clients' numbers"
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
        return f"{chosen[:3].tolist()}, which are not numbers of clients. Return whole numbers"
    numbers = chosen.tolist()
    if outside := [number for number in numbers if not 0 <= number < cohorts.population]:
        return f"client {outside[0]}, and they are numbered from 0 to {cohorts.population - 1}"
    if len(set(numbers)) < len(numbers):
        return "a client twice. Draw without replacement"
    if len(numbers) > cohorts.per_round:
        return f"{len(numbers)} clients, and clients.per_round={cohorts.per_round}. Raise that"
    return None
