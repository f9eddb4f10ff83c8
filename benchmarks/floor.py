"""The floor: forward and backward over a round's examples, at the best batch size and threads.

`floor.py MODEL [dp_sgd]`
"""

import sys
from itertools import product

import torch
import workload
from turns import Turns

_BATCHES = (50, 125, 500)


def main(name: str, mechanism: str = "") -> None:
    examples = workload.training_set(name)[: workload.cohort(name) * workload.EXAMPLES]
    sizes = _BATCHES
    if mechanism == "dp_sgd":
        examples, sizes = workload.sgd_examples(name), (*_BATCHES[:-1], workload.SGD[name][1])
    examples = workload.on_device(examples)
    model = workload.network(name).to(workload.DEVICE, memory_format=torch.channels_last)
    weights = list(model.parameters())
    turns = Turns(list(product(workload.thread_counts(), sizes)))
    for threads, size in turns:
        torch.set_num_threads(threads)
        for start in range(0, len(examples), size):
            batch = examples[start : start + size]
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
            torch.autograd.grad(loss, weights)
    seconds, (threads, _) = turns.fastest()
    workload.report({"seconds": seconds, "threads": threads})


if __name__ == "__main__":
    main(*sys.argv[1:])
