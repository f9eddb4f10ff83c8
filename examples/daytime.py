"""Clients that can be asked only by day, in time zones of unequal size.

Those in a small zone are asked more often than the rest, and the ε is theirs. A limit on each
client's turns then buys less noise at the same ε. Run it with `python examples/daytime.py`.
"""

import sys

import numpy as np

import fl_dp


class Daytime(fl_dp.Sampler):
    """A round is an hour. Who is awake follows from a client's zone, which is public."""

    def __init__(self, most_turns=None):
        self.most_turns = most_turns

    def cohort(self, draw):
        # Seven in ten clients share a zone, and the others live 8 or 16 hours ahead.
        zones = np.digitize(np.arange(draw.clients) % 10, [7, 9])
        hours = (draw.round + 8 * zones) % 24
        able = (hours >= 8) & (hours < 20)
        if self.most_turns is not None:
            able &= draw.turns < self.most_turns
        return draw.generator.permutation(np.flatnonzero(able))[: draw.size]


if __name__ == "__main__":
    settings = "clients.count=1000 clients.per_round=100 rounds=48 eval_every=12 model=linear"
    settings += " dp.trust=central dp.target_epsilon=8 engine=auto report=false"
    results = {
        name: fl_dp.run([*settings.split(), *sys.argv[1:]], sampler=sampler)
        for name, sampler in (("No limit", Daytime()), ("Five turns", Daytime(most_turns=5)))
    }
    for name, result in results.items():
        epsilon, accuracy = result.privacy["public"]["epsilon"], result.scores["accuracy"]
        noise = result.noise_multiplier
        print(f"{name}: noise {noise:.2f}, ε {epsilon:.2f}, accuracy {accuracy:.3f}")
