"""`engine=inprocess`: the clients take turns in this process."""

import math
from dataclasses import dataclass

import torch

from fl_dp.federation.aggregator import Aggregator
from fl_dp.federation.simulated import Ledgers, SimulatedClients
from fl_dp.privacy.diagnostics import Diagnostics

# Examples times weights.
_TINY_STEP = 2**22


@dataclass
class InProcessEngine:
    clients: SimulatedClients
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], ledgers: Ledgers) -> Diagnostics:
        diagnostics, request = Diagnostics(), strategy.open_round.request
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if self._steps_are_tiny() else threads)
        try:
            for client in present:
                reply = self.clients.fit(client, strategy.arrays, request, ledgers, diagnostics)
                strategy.receive(client, reply)
        finally:
            torch.set_num_threads(threads)
        return diagnostics

    def _steps_are_tiny(self) -> bool:
        """Then threads cost more than they save, and on a busy machine many times more."""
        recipe = self.clients.recipe
        batch = min(
            recipe.config.train.batch_size, len(self.clients.examples) / len(self.clients.partition)
        )
        return batch * sum(map(math.prod, recipe.network.layout.shapes)) < _TINY_STEP
