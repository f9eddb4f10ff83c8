"""The runs in tests/fixtures/runs_v0.1, which fl-dp 0.1 made. Never write those again.

Each was interrupted after round 2.
"""

import torch
from torch import nn

SHARED = "report=false clients.count=6 clients.per_round=2 train.batch_size=4 rounds=4"
ADAPTIVE = "dp.trust=central clients.sampling=cyclic dp.adaptive.enabled=true"
RUNS = {
    "local": "budget.max_epsilon=500 server.optimizer=adam server.lr=0.05 server.averaging=0.5",
    "batched": "engine=batched dp.trust=central dp.noise_multiplier=1",
    "adaptive": f"{ADAPTIVE} dp.target_epsilon=3",
    "banded": "dp.trust=central dp.bands=3 dp.target_epsilon=20",
    "tiny_delta": "dp.trust=central dp.target_epsilon=8 dp.delta=1e-11",
    "dp_sgd": "dp=dp_sgd partition=dirichlet budget.max_epsilon=50 train.optimizer=adam",
    "laplace": "dp=update_laplace dp.laplace_scale=0.01 dp.clip_scope=per_layer",
    "post_training": "dp=post_training_gaussian dp.clipping_norm=2 dp.noise_multiplier=0.01",
    "distributed": "dp.trust=distributed clients.dropout=0.2 precision=float64",
    "own_loss": "dp=none train.lr=0.05 train.momentum=0.5 train.proximal_mu=0.1",
}


def steady(*shape):
    """Values that are the same on every machine."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 23 - 11).view(shape) / 16


def model_for(name):
    """With frozen and tied tensors, buffers and dropout, wherever the setting allows them."""
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)]
    if name != "batched":
        layers[0].requires_grad_(False)
        layers[3].weight = layers[2].weight
        layers.insert(4, nn.Dropout(0.1))
    if name not in ("batched", "dp_sgd"):
        layers.insert(2, nn.BatchNorm1d(4))
    model = nn.Sequential(*layers)
    for weight in model.parameters():
        weight.data = steady(*weight.shape)
    return model


def smoothed(outputs, labels):
    return nn.functional.cross_entropy(outputs, labels, label_smoothing=0.1)


def given_to(name):
    inputs = steady(70, 4)
    pairs = list(zip(inputs, inputs[:, :3].argmax(dim=1), strict=True))
    loss = smoothed if name == "own_loss" else None
    return {
        "model": model_for(name),
        "train_data": pairs[:54],
        "test_data": pairs[54:],
        "loss": loss,
    }


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.weight.data, self.bias.data = steady(3, 4), steady(3)
        self.register_buffer("mask", torch.ones(4))

    def forward(self, inputs):
        return super().forward(inputs * self.mask)


def masked_with_soft_labels():
    """For tests/fixtures/masked_v0.1, whose mask got noise and whose loss was cross-entropy."""
    inputs = steady(70, 4)
    pairs = list(zip(inputs, (2 * inputs[:, :3]).exp(), strict=True))
    return {"model": Masked(), "train_data": pairs[:54], "test_data": pairs[54:]}
