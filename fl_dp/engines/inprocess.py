"""`engine=inprocess`: the clients take turns in this process."""

from dataclasses import dataclass

from fl_dp.federation.aggregator import Aggregator
from fl_dp.federation.simulated import Ledgers, SimulatedClients
from fl_dp.privacy.diagnostics import Diagnostics


@dataclass
class InProcessEngine:
    clients: SimulatedClients
    masks_shares: bool = False

    def run_round(self, strategy: Aggregator, present: list[int], ledgers: Ledgers) -> Diagnostics:
        diagnostics, request = Diagnostics(), strategy.open_round.request
        for client in present:
            reply = self.clients.fit(client, strategy.arrays, request, ledgers, diagnostics)
            strategy.receive(client, reply)
        return diagnostics
