"""The workload on fl-dp, as a user runs it: `ours.py MODEL ROUNDS_A_TURN [OVERRIDES]`.

The time is the wall clock from one round to the next, so it includes the checkpoint.
"""

import sys
import tempfile

import psutil
import workload
from torch.utils.data import TensorDataset
from turns import Turns

import fl_dp
from fl_dp.training.models import BUILT_IN

WORKLOAD = [
    f"train.batch_size={workload.BATCH}",
    "train.optimizer=sgd",
    f"train.lr={workload.LEARNING_RATE}",
    # The peers keep no running average.
    "server.lr=0.3",
    "server.momentum=0.7",
    f"dp.clipping_norm={workload.CLIP}",
    f"dp.noise_multiplier={workload.NOISE}",
    # As the peers' noise is.
    "dp.secure_rng=false",
    # Every round then has the same number of clients, as the peers' do.
    "clients.sampling=cyclic",
    "eval_every=1000",
    "report=false",
]


def main(name: str, rounds_a_turn: str, *overrides: str) -> None:
    settings = [f"clients.count={workload.clients(name)}"]
    settings += [f"clients.per_round={workload.cohort(name)}"]
    given, by_example = {}, "dp=dp_sgd" in overrides
    if by_example:
        settings = ["clients.count=1", "clients.per_round=1", "dp.noise_multiplier=1"]
        settings += [f"train.batch_size={workload.SGD[name][1]}"]
    if name in BUILT_IN and not by_example:
        settings += ["data=fashion_mnist", f"model={name}"]
    else:
        examples = (workload.sgd_examples if by_example else workload.training_set)(name)
        given = {
            "model": workload.network(name),
            "train_data": TensorDataset(examples.inputs, examples.targets),
            "test_data": TensorDataset(examples.inputs[:100], examples.targets[:100]),
        }
    turns = Turns([name] * int(rounds_a_turn))
    clock, workers_mb = iter(turns), [0.0]
    settings += [f"rounds={len(turns) + 2}"]

    def on_round(row: dict) -> None:
        next(clock, None)
        # The last round, which is not timed since it evaluates.
        if row["loss"] is not None:
            workers = psutil.Process().children()
            workers_mb[0] = sum(worker.memory_info().rss for worker in workers) / 2**20

    with tempfile.TemporaryDirectory() as folder:
        arguments = [*WORKLOAD, *settings, *overrides, f"hydra.run.dir={folder}"]
        result = fl_dp.run(arguments, on_round=on_round, **given)
    seconds, _ = turns.fastest()
    workload.report({"seconds": seconds, "engine": result.config["engine"]}, *workers_mb)


if __name__ == "__main__":
    main(*sys.argv[1:])
