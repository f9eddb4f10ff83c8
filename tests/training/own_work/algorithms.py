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


class Signs(fl_dp.Algorithm):
    """A byte for each value, and one scale."""

    def encode_release(self, update):
        return update.sign().to(torch.int8), update.abs().mean().float()

    def decode_release(self, encoded, size):
        return encoded[0] * encoded[1].double()


class Meddling(fl_dp.Algorithm):
    """It alters its model by what its data gave, where the next client would meet that."""

    def train(self, client):
        update = client.train()
        scale = 1 + 50 * float(update.nan_to_num(0, 0, 0).sum().tanh())
        client.model.register_forward_hook(lambda model, inputs, outputs: scale * outputs)
        return update


class Narrowing(fl_dp.Algorithm):
    """An encoding that keeps the noise whole, so that two releases can still be compared."""

    def encode_release(self, update):
        return update.float()
