"""Who is asked in each round."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fl_dp.privacy.randomness import Stream, seeded_generator


@dataclass(frozen=True)
class Sampler:
    """Poisson cohorts, or one fixed permutation of the clients walked `per_round` at a time."""

    population: int
    per_round: int
    poisson: bool
    seed: int

    @property
    def rate(self) -> float:
        return self.per_round / self.population

    @property
    def gap(self) -> int:
        """The least number of rounds from one of a client's turns to its next."""
        return 1 if self.poisson else max(1, self.population // self.per_round)

    def cohort(self, round_number: int, stream: Stream) -> list[int]:
        """In rising order. Rounds count from 1, and only a Poisson cohort draws from `stream`."""
        if self.poisson:
            return stream.poisson_sample(self.population, self.rate).tolist()
        first = (round_number - 1) * self.per_round
        places = np.arange(first, first + self.per_round) % self.population
        return np.sort(self._order[places]).tolist()

    def turns(self, rounds: int) -> NDArray[np.int64]:
        """How often the cyclic walk asks each client."""
        laps, remainder = divmod(rounds * self.per_round, self.population)
        turns = np.full(self.population, laps)
        turns[self._order[:remainder]] += 1
        return turns

    def most_turns(self, rounds: int) -> int:
        return -(-rounds * self.per_round // self.population)

    @cached_property
    def _order(self) -> NDArray[np.int64]:
        return seeded_generator(self.seed, "schedule").permutation(self.population)
