"""Train your own model on your own Dataset, and log each round to TensorBoard.

    pip install tensorboard
    python examples/tensorboard_logging.py [OVERRIDES]
    tensorboard --logdir outputs/tensorboard

The logs hold the diagnostics of metrics.csv too, which lie outside the guarantee.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter

import fl_dp


def main(overrides: list[str], log_folder: Path) -> Any:
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))

    with SummaryWriter(log_folder) as writer:

        def log(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if name != "round" and value is not None:
                    writer.add_scalar(name, value, row["round"])

        return fl_dp.run(
            ["rounds=20", *overrides],
            model=model,
            train_data=digits,
            loss=nn.CrossEntropyLoss(label_smoothing=0.1),
            on_round=log,
        )


if __name__ == "__main__":
    print(main(sys.argv[1:], Path("outputs/tensorboard", time.strftime("%Y-%m-%d-%H-%M-%S"))))
