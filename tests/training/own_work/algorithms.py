"""Algorithms that a careless user might write."""

from typing import ClassVar

import torch

import fl_dp


class Returning(fl_dp.Algorithm):
    def __init__(self, value):
        self.value = value

    def train(self, client):
        return torch.full_like(client.start, self.value)


class Hoarding(fl_dp.Algorithm):
    """It keeps updates on itself and on its class, where the next client would find them."""

    last = 0
    memory: ClassVar[dict] = {}

    def train(self, client):
        update = client.train() + 50 * (self.last + self.memory.get("last", 0))
        self.last = self.memory["last"] = update
        return update


class Greedy(fl_dp.Algorithm):
    def train(self, client):
        return sum(client.gradient(client.start) for _ in range(client.steps + 1))
