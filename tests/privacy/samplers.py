import numpy as np

import fl_dp


class Favouring(fl_dp.Sampler):
    """The lower a client's number, the more often it is asked."""

    def cohort(self, draw):
        chances = 1 / np.arange(1, draw.clients + 1)
        return draw.generator.choice(draw.clients, draw.size, False, chances / chances.sum())


class Listed(fl_dp.Sampler):
    def __init__(self, *cohorts):
        self.cohorts = cohorts

    def cohort(self, draw):
        return self.cohorts[(draw.round - 1) % len(self.cohorts)]


class Resting(fl_dp.Sampler):
    def __init__(self, rounds):
        self.rounds = rounds

    def cohort(self, draw):
        rested = np.flatnonzero((draw.last == 0) | (draw.round - draw.last >= self.rounds))
        return draw.generator.permutation(rested)[: draw.size]
