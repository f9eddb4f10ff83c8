"""The workload on fl-dp, as a user runs it: `ours.py [OVERRIDES]`.

The time is the `seconds` column of metrics.csv, which includes noise and accounting.
"""

import sys
import tempfile

import workload

import fl_dp

WORKLOAD = [
    "data=fashion_mnist",
    f"clients.count={workload.CLIENTS}",
    f"clients.per_round={workload.COHORT}",
    f"train.batch_size={workload.BATCH}",
    f"train.lr={workload.LEARNING_RATE}",
    f"dp.clipping_norm={workload.CLIP}",
    f"dp.noise_multiplier={workload.NOISE}",
    "rounds=6",
    "eval_every=1000",
    "report=false",
    "device=cpu",
]

if __name__ == "__main__":
    overrides, given = sys.argv[1:], {}
    if "dp=dp_sgd" in overrides:
        examples = workload.training_set()[: workload.SGD_EXAMPLES]
        pairs = list(zip(examples.inputs, examples.targets, strict=True))
        given = {"train_data": pairs, "test_data": pairs[:100]}
        overrides += ["clients.count=1", "clients.per_round=1", "dp.noise_multiplier=1"]
        overrides += [f"train.batch_size={workload.SGD_BATCH}"]
    with tempfile.TemporaryDirectory() as folder:
        result = fl_dp.run([*WORKLOAD, *overrides, f"hydra.run.dir={folder}"], **given)
    workload.report({"seconds": workload.median_round([row["seconds"] for row in result.metrics])})
