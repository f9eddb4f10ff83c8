"""The floor: forward and backward over a round's examples in batches of 500. `floor.py MODEL`."""

import sys

import torch
import workload

_BATCH = 500


def rounds(name: str) -> list[float]:
    model = workload.network(name).to(memory_format=torch.channels_last)
    examples, weights = workload.training_set(), list(model.parameters())

    def one_round() -> None:
        for start in range(0, workload.COHORT * workload.EXAMPLES, _BATCH):
            batch = examples[start : start + _BATCH]
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
            torch.autograd.grad(loss, weights)

    return workload.timed(one_round, 8)


if __name__ == "__main__":
    workload.report(workload.at_best_threads(lambda: rounds(sys.argv[1])))
