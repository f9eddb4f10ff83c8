"""The floor: forward and backward over a round's examples, at the best batch size and threads.

`floor.py MODEL`
"""

import sys

import torch
import workload

from fl_dp.learning.models import BUILT_IN

_BATCHES = (50, 125, 500)


def rounds(name: str) -> list[float]:
    model = workload.network(name).to(memory_format=torch.channels_last)
    weights = list(model.parameters())

    def one_round(size: int) -> None:
        for start in range(0, workload.cohort(name) * workload.EXAMPLES, size):
            batch = examples[start : start + size]
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
            torch.autograd.grad(loss, weights)

    count = 8 if name in BUILT_IN else 4
    timings = [workload.timed(lambda size=size: one_round(size), count) for size in _BATCHES]
    return min(timings, key=workload.median_round)


if __name__ == "__main__":
    examples = workload.training_set(sys.argv[1])
    workload.report(workload.at_best_threads(lambda: rounds(sys.argv[1])))
