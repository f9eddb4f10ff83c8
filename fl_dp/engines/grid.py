"""Rounds on the nodes of a Flower simulation, with many clients to a node."""

import math
import time
from collections import deque
from dataclasses import dataclass

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fl_dp.errors import RunError
from fl_dp.federation.aggregator import Aggregator
from fl_dp.federation.records import Answer, Work
from fl_dp.federation.secure_sum import simulated_secure_round, uses_secure_sum
from fl_dp.federation.simulated import Ledgers
from fl_dp.privacy.diagnostics import Diagnostics

# A message holds about this much of replies, and a node has two in flight at most.
_MESSAGE_BYTES = 2**24
_POLL_SECONDS = 0.01
_REGISTRATION_SECONDS = 60


@dataclass
class GridEngine:
    grid: Grid
    masks_shares: bool = True

    def run_round(self, strategy: Aggregator, present: list[int], ledgers: Ledgers) -> Diagnostics:
        diagnostics = Diagnostics()
        if uses_secure_sum(strategy.plan):
            nodes = self._nodes(at_least=strategy.plan.schedule.per_round)
            simulated_secure_round(self.grid, nodes, strategy, present, ledgers)
            return diagnostics

        def take(message_id: str) -> None:
            answer = self._answer_to(message_id)
            for client in sorted(answer.replies):
                strategy.receive(client, answer.replies[client])
            ledgers.update(answer.ledgers)
            diagnostics.merge(answer.diagnostics)

        nodes = self._nodes(at_least=1)
        most = max(1, _MESSAGE_BYTES // sum(array.nbytes for array in strategy.arrays))
        waves = math.ceil(len(present) / (most * len(nodes))) or 1
        size = math.ceil(len(present) / (waves * len(nodes))) or 1
        in_flight: deque[str] = deque()
        for turn, start in enumerate(range(0, len(present), size)):
            if len(in_flight) == 2 * len(nodes):
                take(in_flight.popleft())
            work = Work(
                present[start : start + size], strategy.arrays, strategy.open_round.request, ledgers
            )
            message = Message(work.as_records(), nodes[turn % len(nodes)], MessageType.TRAIN)
            (message_id,) = self.grid.push_messages([message])
            in_flight.append(message_id)
        # In the order sent, whatever the order of arrival, so that the sum is reproducible.
        for message_id in in_flight:
            take(message_id)
        return diagnostics

    def _answer_to(self, message_id: str) -> Answer:
        while not (replies := list(self.grid.pull_messages([message_id]))):
            time.sleep(_POLL_SECONDS)
        if replies[0].has_error():
            raise RunError(replies[0].error.reason)
        return Answer.from_records(replies[0].content)

    def _nodes(self, at_least: int) -> list[int]:
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while len(nodes := sorted(self.grid.get_node_ids())) < at_least:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Flower has {len(nodes)} nodes, and this run needs {at_least}. Under "
                    f"flwr run, add --federation-config num-supernodes={at_least}."
                )
            time.sleep(10 * _POLL_SECONDS)
        return nodes
