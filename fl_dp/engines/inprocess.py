"""`engine=inprocess`: the clients take turns in this process."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from fl_dp.core.aggregator import Aggregator
from fl_dp.core.client import Shortcuts
from fl_dp.core.simulated import Disks, SimulatedClients
from fl_dp.machine import threads
from fl_dp.privacy.diagnostics import Diagnostics

# Examples times weights.
_TINY_STEP = 2**22


@dataclass
class InProcessEngine:
    clients: SimulatedClients
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        diagnostics, request = Diagnostics(), strategy.open_round.request
        arrays, available = strategy.arrays, torch.get_num_threads()
        with threads(1), ThreadPoolExecutor(1) as helper:
            plain = Shortcuts.of(self.clients.recipe, arrays)
            helped = replace(plain, helper=helper) if available > 1 else plain
            for client in present:
                count, shortcuts = (
                    (1, helped) if self._steps_are_tiny(client) else (available, plain)
                )
                if count != torch.get_num_threads():
                    torch.set_num_threads(count)
                reply = self.clients.fit(client, arrays, request, disks, diagnostics, shortcuts)
                strategy.receive(client, reply)
        return diagnostics

    def _steps_are_tiny(self, client: int) -> bool:
        """Then threads cost more than they save, and on a busy machine many times more.

        Threads change the rounding, so the answer follows from this client's size alone.
        """
        recipe = self.clients.recipe
        batch = min(recipe.config.train.batch_size, len(self.clients.partition[client]))
        return batch * sum(map(math.prod, recipe.network.whole_layout.shapes)) < _TINY_STEP
