"""Ditto (Li et al. 2021): each client keeps a model of its own, held near the global one.

The global model w is FedAvg's, and has the ε. A client's own model v minimises its loss plus
λ/2·‖v − w‖², and never leaves it, so it needs no noise and no ε covers it. This solves for w first
and then for each v, so one private run serves every λ. Run it with `python examples/ditto.py`.
"""

import sys

import fl_dp

# Each client has mostly a few of the digits. The seed makes the clients the same in all runs.
CLIENTS = "partition=dirichlet partition.alpha=0.2 clients.count=200 model=linear report=false"
PRIVATE = "dp.trust=central dp.target_epsilon=3 rounds=20 eval_every=20 engine=auto"
# No round is played, so nothing is sent. Each client only fine-tunes, and is then scored.
PERSONAL = "dp=none rounds=0 personal.epochs=20 personal.lr=0.02"


def personal_accuracy(clients, weights, pull):
    """Score each client's own model on held-out rows like its own. `pull` is λ."""
    start = [] if weights is None else [f"finetune.weights={weights}"]
    # FedProx's term pulls towards the weights that training began with, which here are w.
    result = fl_dp.run([*clients, *PERSONAL.split(), *start, f"train.proximal_mu={pull}"])
    return result.personal_scores["accuracy"]


def compare(overrides=(), pulls=(0.1, 1, 10)):
    """Return the private run, and each kind of model's accuracy. `overrides` are for all runs."""
    clients = [*CLIENTS.split(), *overrides]
    shared = fl_dp.run([*clients, *PRIVATE.split()])
    found = {
        "The global model": shared.scores["accuracy"],
        "Each client alone": personal_accuracy(clients, None, 0),
    }
    for pull in pulls:
        found[f"Ditto, λ = {pull}"] = personal_accuracy(clients, shared.folder / "model.pt", pull)
    return shared, found


if __name__ == "__main__":
    shared, found = compare(sys.argv[1:])
    print(f"The global model has ε = {shared.privacy['public']['epsilon']:.2f}.")
    for name, accuracy in found.items():
        print(f"{name}: accuracy {accuracy:.3f}")
