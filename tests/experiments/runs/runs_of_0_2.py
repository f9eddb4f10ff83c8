"""The runs in tests/fixtures/runs_v0.2, which fl-dp 0.2 made. Never write those again.

Those in `ENDED` finished and were exported. `killed` was killed after round 2, and the others
interrupted there. `seeded/final.pt` has the weights that 0.2 reached without a break.
"""

import numpy as np
import torch
from experiments.runs.released_runs import steady
from torch import nn
from torch.utils.data import Dataset, TensorDataset

SHARED = "report=false clients.count=4 clients.per_round=2 train.batch_size=4 rounds=4"
TABLE = "data=file data.path=train.csv data.label=kind model=linear"
SECRET = "dp.secure_rng=true dp.target_epsilon=3"
PUBLIC = f"{TABLE} data.test_path=test.csv data.schema=schema.yaml {SECRET}"
RUNS = {
    "seeded": f"{TABLE} data.validation=0.25",
    "killed": f"{PUBLIC} budget.max_releases=9",
    "per_client": f"{PUBLIC} dp=dp_sgd dp.calibrate=per_client",
    "adaptive": f"{PUBLIC} dp.trust=central dp.adaptive.enabled=true",
    "sound": f"{PUBLIC} dp=dp_sgd",
    "stratified": f"{TABLE} data.schema=schema.yaml {SECRET}",
    "float64": f"{PUBLIC} precision=float64",
    "generator": SECRET,
    "datasets": SECRET,
    "read_once": SECRET,
    "read_lazily": SECRET,
}
ENDED = ("sound", "stratified", "float64", "generator", "datasets")
# Their Datasets draw from a generator.
AUGMENTED = ("read_once", "read_lazily")


class Jittered(Dataset):
    def __init__(self, pairs):
        self.pairs, self.generator = pairs, np.random.default_rng(0)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, row):
        inputs, label = self.pairs[row]
        return inputs + int(self.generator.integers(4)) / 8, label


class Masking(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.generator = np.random.default_rng(0)

    def forward(self, inputs):
        if self.training:
            inputs = inputs * torch.from_numpy(self.generator.random(inputs.shape) < 0.5)
        return super().forward(inputs)


def given_to(name):
    if name not in ("generator", "datasets", *AUGMENTED):
        return {}
    model = Masking() if name == "generator" else nn.Linear(4, 3)
    for weight in model.parameters():
        weight.data = steady(*weight.shape)
    *sites, test = (TensorDataset(x, x[:, :3].argmax(dim=1)) for x in steady(5, 8, 4))
    train = dict(zip("abcd", map(Jittered, sites) if name in AUGMENTED else sites, strict=True))
    train = Jittered(sites[0]) if name == "read_once" else train
    return {"model": model, "train_data": train, "test_data": test}
