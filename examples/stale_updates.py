"""Buffered asynchronous rounds, as in FedBuff (Nguyen et al. 2022).

The server steps whenever a buffer of `clients.per_round` updates is full. A slow client began some
steps ago, so its update is stale and counts for less. Run it with
`python examples/stale_updates.py`.
"""

import sys

import fl_dp


class FedBuff(fl_dp.Algorithm):
    def __init__(self, most_delay=4):
        self.most_delay = most_delay

    def train(self, client):
        # Newest first. Past models are public, so clients may read them.
        models = [client.start, *client.server_state.get("past", [])]
        delay = min(client.id % (self.most_delay + 1), len(models) - 1)
        weights = begun = models[delay].to(client.start)
        for _ in range(client.steps):
            weights = weights - client.lr * client.gradient(weights)
        return (weights - begun) / (1 + delay) ** 0.5

    def step(self, server):
        past = [server.weights.float(), *server.state.get("past", [])]
        server.state["past"] = past[: self.most_delay]
        return server.optimize(server.update)


if __name__ == "__main__":
    settings = "clients.count=1000 clients.per_round=100 clients.sampling=uniform rounds=30"
    settings += " model=linear dp.trust=central dp.target_epsilon=8 eval_every=10 report=false"
    results = {
        delay: fl_dp.run([*settings.split(), *sys.argv[1:]], algorithm=FedBuff(delay))
        for delay in (0, 8)
    }
    for delay, result in results.items():
        print(f"Delays of up to {delay} rounds: accuracy {result.scores['accuracy']:.3f}")
