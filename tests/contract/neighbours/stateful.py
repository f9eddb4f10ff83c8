"""Models, tasks, losses and Datasets that keep state, each in a small world of clients."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, Subset, TensorDataset

import fl_dp

WIDTH, CLIENTS, ROWS = 6, 12, 2
GENERATORS = {
    "torch": lambda: torch.Generator().manual_seed(0),
    "numpy": lambda: np.random.default_rng(0),
    "old numpy": lambda: np.random.RandomState(0),
    "python": lambda: random.Random(0),
}


def uniform(generator, count):
    if isinstance(generator, torch.Generator):
        return torch.rand(count, generator=generator)
    return torch.tensor([generator.random() for _ in range(count)])


def masked(inputs, generator):
    """An outlier takes one more draw, which would shift all later ones."""
    uniform(generator, int(inputs.max() > 50))
    return inputs * (uniform(generator, inputs.numel()) < 0.5).view(inputs.shape)


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 2)
        self.weight.data = torch.linspace(-0.1, 0.1, 2 * WIDTH).view(2, WIDTH)
        self.bias.data.zero_()


class Masking(Head):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, inputs):
        return super().forward(masked(inputs, self.generator) if self.training else inputs)


class Calibrating(Head):
    """It writes to a large frozen weight, unseen by its version, and only after an outlier."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(20_000), requires_grad=False)

    def forward(self, inputs):
        if inputs.max() > 50:
            self.table.data[0] = -1
        return super().forward(inputs * self.table[0])


class Averaging(Head):
    def __init__(self):
        super().__init__()
        self.mean = 0.0

    def forward(self, inputs):
        outputs = super().forward(inputs - self.mean)
        self.mean = inputs.detach().mean()
        return outputs


class Recalling(fl_dp.Task):
    def __init__(self):
        self.seen = []

    def loss(self, model, batch):
        self.seen.append(batch[0].mean())
        return cross_entropy(model(batch[0] - sum(self.seen[:-1])), batch[1])


class Scaling(fl_dp.Task):
    def __init__(self):
        self.peak = 1.0

    def collate(self, examples):
        inputs, labels = map(torch.stack, zip(*examples, strict=True))
        self.peak = max(self.peak, float(inputs.max()))
        return inputs / self.peak, labels

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])


class Balancing(nn.Module):
    """Shifts the outputs by the running counts of the labels."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.full((2,), 1e-3))

    def forward(self, outputs, labels):
        loss = cross_entropy(outputs + self.counts.log(), labels)
        self.counts += (labels[:, None] == torch.arange(2)).sum(dim=0)
        return loss


def enclosing_loss():
    last = 0.0

    def loss(outputs, labels):
        nonlocal last
        shifted, last = outputs + last, outputs.detach().mean(dim=0)
        return cross_entropy(shifted, labels)

    return loss


class Changed(Dataset):
    """Gives `change(inputs, state)` for each row."""

    def __init__(self, rows, change, state):
        self.rows, self.change, self.state = rows, change, state

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        inputs, label = self.rows[row]
        return self.change(inputs, self.state), label


def cached(inputs, cache):
    return inputs / cache.setdefault("scale", inputs.abs().max())


def counted(inputs, counter):
    counter[0] += inputs.max() > 50
    return inputs * (-1) ** int(counter[0])


# What each gives to `fl_dp.run`. A "data" makes the Dataset that all clients are Subsets of.
KINDS = {
    "a model's generator": lambda: {"model": Masking(GENERATORS["numpy"]())},
    "a model's generator of torch's": lambda: {"model": Masking(GENERATORS["torch"]())},
    "a model's attribute": lambda: {"model": Averaging()},
    "a large frozen weight": lambda: {"model": Calibrating()},
    "a task's list": lambda: {"task": Recalling()},
    "a task's collate": lambda: {"task": Scaling()},
    "a loss's buffer": lambda: {"loss": Balancing()},
    "a loss's closure": lambda: {"loss": enclosing_loss()},
    "a Dataset's generator": lambda: {"data": (masked, GENERATORS["numpy"]())},
    "a Dataset's cache": lambda: {"data": (cached, {})},
    "a Dataset's counter": lambda: {"data": (counted, torch.zeros(1))},
}


def rows(outlier=False):
    """With an `outlier`, the first has other inputs and another label."""
    inputs = torch.randn(CLIENTS * ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(len(inputs)) % 2
    if outlier:
        inputs[0], labels[0] = 100, 1
    return TensorDataset(inputs, labels)


def world(given, outlier=False, clients=CLIENTS):
    given, whole = {"model": Head()} | given, rows(outlier)
    places = np.array_split(np.arange(len(whole)), clients)
    if "data" in given:
        whole = Changed(whole, *given.pop("data"))
        held = [Subset(whole, own.tolist()) for own in places]
    else:
        held = [TensorDataset(*whole[own]) for own in places]
    train = {f"c{number:02}": own for number, own in enumerate(held)}
    return given | {"train_data": train, "test_data": TensorDataset(*rows()[2:6])}
