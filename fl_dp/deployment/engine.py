"""Rounds on real SuperNodes, one client to a node."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import Message, MessageType
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.compat.common import recorddict_compat as compat

from fl_dp.deployment.masked import masked_round
from fl_dp.deployment.replies import refusal_in, release_in
from fl_dp.deployment.roster import Roster
from fl_dp.deployment.terms import EXAMPLES, TERMS, stated_terms
from fl_dp.federation.aggregator import Aggregator
from fl_dp.federation.client import Recipe
from fl_dp.federation.protocol import declined
from fl_dp.federation.secure_sum import uses_secure_sum
from fl_dp.federation.simulated import Ledgers
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.results.folder import Row


class DeployedEngine:
    masks_shares = True

    def __init__(self, roster: Roster, recipe: Recipe) -> None:
        self._roster, self._plan, self._terms = roster, recipe.plan, stated_terms(recipe)
        self._quorum = max(self._plan.min_replies, 1)
        self._began = self._learnt = False

    def run_round(self, strategy: Aggregator, present: list[int], ledgers: Ledgers) -> Diagnostics:
        """The ledgers and the diagnostics stay on the nodes."""
        roster, current = self._roster, strategy.open_round
        clients = {roster.nodes[client]: client for client in present}
        nodes = roster.online(clients.keys() - roster.unwilling, self._quorum)
        self._began = True
        # Too few would spend their budgets on a round that must be aborted.
        if len(nodes) >= self._quorum:
            request = {**current.request.as_config(), TERMS: self._terms}
            sizes = self._plan.client_sizes
            configs = {node: request | {EXAMPLES: int(sizes[clients[node]])} for node in nodes}
            run = masked_round if uses_secure_sum(self._plan) else _plain_round
            run(roster, strategy, configs, clients)
            self._learnt |= current.weight >= self._quorum
        return Diagnostics()

    def check_willing(self, row: Row) -> None:
        """After each round: end a run that no later round could advance."""
        willing = len(self._roster.nodes) - len(self._roster.unwilling)
        if willing < self._quorum and row["round"] < self._plan.rounds:
            raise self._roster.failure(
                f"Too few nodes accept this run: {willing}, and a round needs {self._quorum}."
            )

    @contextmanager
    def opened(self) -> Iterator["DeployedEngine"]:
        yield self
        if self._began and not self._learnt:
            raise self._roster.failure("No round had enough replies, so nothing was learnt.")


def _plain_round(
    roster: Roster,
    strategy: Aggregator,
    configs: dict[int, dict[str, Any]],
    clients: dict[int, int],
) -> None:
    parameters = ndarrays_to_parameters(strategy.arrays)
    replies = roster.ask(
        Message(
            compat.fitins_to_recorddict(FitIns(parameters, config), keep_input=True),
            node,
            MessageType.TRAIN,
            group_id=str(config["round"]),
        )
        for node, config in configs.items()
    )
    for node, reply in replies.items():
        if (reason := refusal_in(reply)) is not None:
            strategy.receive(clients[node], declined(reason))
        elif reply is None or reply.has_error():
            # Its release may have reached the SuperLink, or may yet.
            strategy.log.record_releases([clients[node]])
        else:
            strategy.receive(clients[node], release_in(reply, strategy.arrays))
            if clients[node] not in strategy.open_round.replied:
                roster.note(node, "sent a malformed release.")
