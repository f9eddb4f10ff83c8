"""Every way in which a client's update can leave it, each for one round of two equal clients.

A door takes a `Trial`, and gives the model's state after the round.
"""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from federation.parts import built, serve
from federation.ray.memory_grid import MemoryGrid
from flower.app.flower_app import Nodes
from flower.nodes.conftest import Network
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import TensorDataset

import fl_dp
import fl_dp.service

CLIENTS, ROWS, WIDTH = 2, 8, 20


class Mixed(nn.Module):
    """It has a tensor of each kind that a door must tell apart."""

    def __init__(self):
        super().__init__()
        self.fixed = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.signs, self.norm = nn.Embedding(2, WIDTH, padding_idx=0), nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, 2)
        self.register_buffer("mask", torch.ones(WIDTH))

    def forward(self, x):
        hidden = self.second(self.first(self.fixed(x)).tanh()) + self.signs((x[:, 0] > 0).long())
        return self.head(self.norm(hidden) * self.mask)


def mixed():
    return built(Mixed)


@dataclass(frozen=True)
class Trial:
    folder: Path
    noise: float
    bound: float
    lr: float
    # Each input is multiplied by it.
    scale: float = 1.0

    @property
    def privacy(self):
        return f"dp.noise_multiplier={self.noise} dp.clipping_norm={self.bound}"

    @property
    def federation(self):
        return f"rounds=1 clients.count={CLIENTS} clients.per_round={CLIENTS} {self.privacy}"

    @property
    def overrides(self):
        return f"{self.federation} {PLAIN} train.lr={self.lr} train.batch_size={ROWS}"

    def data(self, scale=None):
        inputs = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
        return TensorDataset(inputs * (scale or self.scale), torch.arange(ROWS) % 2)

    def given(self):
        clients = dict.fromkeys(range(CLIENTS), self.data())
        return {"model": mixed(), "train_data": clients, "test_data": self.data(1)}


PLAIN = "server.lr=1 server.momentum=0"


def engine(name):
    def door(trial):
        where = f"engine={name} report=false hydra.run.dir='{trial.folder / 'run'}'"
        return fl_dp.run(f"{trial.overrides} {where}", **trial.given()).state_dict

    return door


def flowers_grid(trial):
    return MemoryGrid(1).run(trial.overrides, trial.folder / "run", **trial.given()).state_dict


def client_and_strategy(trial):
    def client(number):
        return lambda: fl_dp.PrivateClient.from_overrides(
            trial.overrides, model=mixed(), data=trial.data(), client_id=number
        )

    strategy = fl_dp.PrivateFedAvg.from_overrides(trial.overrides, model=mixed())
    serve(strategy, [client(number) for number in range(CLIENTS)], 1)
    return dict(zip(mixed().state_dict(), map(torch.tensor, strategy.arrays), strict=True))


def real_nodes(trial):
    entry = {"_target_": "contract.doors.mixed"}
    nodes = Network(trial.folder, CLIENTS, models=[entry], min_noise=1e-7, max_epsilon=1e18)
    inputs, labels = trial.data().tensors
    for node in nodes.nodes:
        np.savez(node.folder / "data.npz", x=inputs.numpy(), y=labels.numpy())
    nodes.run(f"{trial.overrides} model=custom model._target_={entry['_target_']}")
    return torch.load(nodes.output / "model.pt")


def own_app(trial):
    def train(message, context):
        model, (inputs, labels) = mixed(), trial.data().tensors
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        nn.functional.cross_entropy(model(inputs), labels).backward()
        torch.optim.SGD(model.parameters(), trial.lr).step()
        return Message(RecordDict({"arrays": ArrayRecord(model.state_dict())}), reply_to=message)

    overrides = f"{trial.federation} {PLAIN}"
    app = ClientApp(mods=[fl_dp.PrivacyMod(overrides, model=mixed())])
    app.train()(train)
    strategy = fl_dp.PrivateStrategy(overrides, model=mixed())
    result = strategy.start(Nodes([app] * CLIENTS), ArrayRecord(mixed().state_dict()))
    return result.arrays.to_torch_state_dict()


def service(trial):
    parameters = {"noise_multiplier": trial.noise, "clipping_norm": trial.bound}
    dp = {
        "enabled": True,
        "mechanism": "update_gaussian",
        "parameters": parameters | {"clip_scope": "global"},
    }
    (trial.folder / "models").mkdir()
    torch.save(mixed().state_dict(), trial.folder / "models/genesis_model.pth")
    released = []
    for name in map(str, range(CLIENTS)):
        (home := trial.folder / "dataset/clients" / name).mkdir(parents=True)
        torch.save(list(trial.data()), home / "data.pt")
        path = fl_dp.service.train_client_model(
            "genesis",
            name,
            model_base_dir=trial.folder,
            gi=1,
            runtime=SimpleNamespace(get_manifest_key={"dp": dp}.get),
            model_factory=mixed,
            train={"epochs": 1, "optimizer": "sgd", "lr": trial.lr, "batch_size": ROWS},
        )
        released.append(torch.load(path))
    return {name: sum(each[name] for each in released) / CLIENTS for name in released[0]}


DOORS = {
    "inprocess": engine("inprocess"),
    "parallel": engine("parallel"),
    "flower": flowers_grid,
    "client and strategy": client_and_strategy,
    "real nodes": real_nodes,
    "own app": own_app,
    "service": service,
}
