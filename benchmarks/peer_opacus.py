"""A round of DP-SGD in Opacus: `peer_opacus.py MODEL MODE`, where MODE is `hooks` or `ghost`."""

import sys

import torch
import workload
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from turns import Turns


def main(name: str, mode: str) -> None:
    examples, (steps, size) = workload.on_device(workload.sgd_examples(name)), workload.SGD[name]
    # This gives it Opacus's own LSTM.
    model = ModuleValidator.fix(workload.network(name)).to(workload.DEVICE)
    pairs = torch.utils.data.TensorDataset(examples.inputs, examples.targets)
    criterion = torch.nn.CrossEntropyLoss()
    model, optimizer, *wrapped, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(pairs, size),
        noise_multiplier=1.0,
        max_grad_norm=workload.CLIP,
        grad_sample_mode=mode,
    )
    criterion = wrapped[0] if wrapped else criterion

    def one_round() -> None:
        # Sampled here and not by its DataLoader, whose collation would count against it.
        for _ in range(steps):
            batch = examples[torch.rand(len(examples)) < size / len(examples)]
            optimizer.zero_grad()
            criterion(model(batch.inputs), batch.targets).backward()
            optimizer.step()

    turns = Turns(workload.thread_counts())
    for threads in turns:
        torch.set_num_threads(threads)
        one_round()
    seconds, threads = turns.fastest()
    workload.report({"seconds": seconds, "threads": threads})


if __name__ == "__main__":
    main(*sys.argv[1:])
