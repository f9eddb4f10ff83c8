"""`engine=inprocess`: the clients take turns in this process."""

import math
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

import torch
from torch import nn

from fl_dp.base.machine import threads
from fl_dp.federation.client import Shortcuts
from fl_dp.federation.engines.base import Disks, SimulatedClients
from fl_dp.federation.strategy import Aggregator
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.randomness import NormalsAhead, Stream
from fl_dp.training.quick_layers import quick_pooling

# Examples times weights.
_TINY_STEP = 2**22
# These use each weight at many places of an example, so theirs count several times.
_REUSING_LAYERS, _REUSES = (nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention), 7


@dataclass
class InProcessEngine:
    clients: SimulatedClients
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        diagnostics, request = Diagnostics(), strategy.open_round.request
        recipe, arrays, available = self.clients.recipe, strategy.arrays, torch.get_num_threads()
        with threads(1), ThreadPoolExecutor(1) as helper, quick_pooling(recipe.network):
            shared = Shortcuts.of(recipe, arrays)
            noises = (
                self._drawn_ahead(client, request.round, helper) if available > 1 else None
                for client in present
            )
            # In pairs, so that the next client's draw is always under way.
            for client, (noise, _) in zip(present, pairwise(chain(noises, [None])), strict=True):
                count = 1 if self._steps_are_tiny(client) else available
                if count != torch.get_num_threads():
                    torch.set_num_threads(count)
                shortcuts = replace(shared, noise=noise)
                reply = self.clients.fit(client, arrays, request, disks, diagnostics, shortcuts)
                strategy.receive(client, reply)
        return diagnostics

    def _drawn_ahead(self, client: int, round_number: int, helper: Executor) -> Stream | None:
        """A small model's noise takes longer than its training, which leaves a core idle."""
        recipe, plan = self.clients.recipe, self.clients.recipe.plan.for_client(client)
        is_one_draw = plan.own_noise is None and plan.distribution.standard_normal
        if plan.mechanism.clips_examples or not (plan.client_noise and is_one_draw):
            return None
        if recipe.network.device.type != "cpu" or not self._steps_are_tiny(client):
            return None
        stream = plan.stream("noise", client, round_number)
        return NormalsAhead(stream, sum(recipe.reply_layout.sizes), helper)

    def _steps_are_tiny(self, client: int) -> bool:
        """Then threads cost more than they save, and on a busy machine many times more.

        Threads change the rounding, so the answer follows from this client's size alone.
        """
        clients = self.clients
        size: float = len(clients.partition[client])
        # But a run of 0.1 keeps its threads, so that a lost round replays to the bit.
        if clients.began_in_0_1:
            size = len(clients.examples) / len(clients.partition)
        return min(clients.recipe.config.train.batch_size, size) * self._weights < _TINY_STEP

    @cached_property
    def _weights(self) -> int:
        network = self.clients.recipe.network
        count = sum(map(math.prod, network.whole_layout.shapes))
        reusing = (m for m in network.module.modules() if isinstance(m, _REUSING_LAYERS))
        reused = sum(weight.numel() for layer in reusing for weight in layer.parameters())
        return count if self.clients.began_in_0_1 else count + _REUSES * reused
