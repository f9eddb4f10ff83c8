"""Ditto (Li et al. 2021): each client also trains a model of its own, held near the global one.

The global model w is FedAvg's, and has the ε. A client's own model v minimises its loss plus
λ/2·‖v − w‖². It never leaves the client, so it needs no noise, and no ε covers it or its scores.
Run it with `python examples/ditto.py`.
"""

import sys

import fl_dp

# Each client has mostly a few of the digits, and is scored on held-out rows like its own.
SETTINGS = "partition=dirichlet partition.alpha=0.2 clients.count=200 model=linear rounds=20"
SETTINGS += " dp.trust=central dp.target_epsilon=3 eval_every=20 report=false"


class Ditto(fl_dp.Algorithm):
    """`pull` is λ. At 0 each client learns alone, from the global model of its first turn."""

    def __init__(self, pull=1.0, lr=0.02, steps=5):
        self.pull, self.lr, self.steps = pull, lr, steps

    def train(self, client):
        update = client.train()
        own = client.state.get("own", client.start)
        # These gradients go beyond the round's, which `dp=dp_sgd` would refuse.
        for _ in range(self.steps):
            own = own - self.lr * (client.gradient(own) + self.pull * (own - client.start))
        client.state["own"] = own
        return update

    def personal(self, weights, state):
        # A client that never had a turn has only the global model.
        return state.get("own", weights)


if __name__ == "__main__":
    results = {
        pull: fl_dp.run([*SETTINGS.split(), *sys.argv[1:]], algorithm=Ditto(pull))
        for pull in (0, 0.3, 3)
    }
    for pull, result in results.items():
        own, shared = result.personal_scores["accuracy"], result.scores["accuracy"]
        epsilon = result.privacy["public"]["epsilon"]
        print(f"λ = {pull}: personal accuracy {own:.3f}, global {shared:.3f}, ε {epsilon:.2f}")
