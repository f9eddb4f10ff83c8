"""Before round 1: finding the nodes, checking that each has a matching mod, and numbering them."""

import json
import time
from collections import Counter
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fl_dp.deployment.replies import refusal_in
from fl_dp.deployment.roster import Roster
from fl_dp.errors import RunError
from fl_dp.message_api import messages
from fl_dp.message_api.terms import seal
from fl_dp.privacy.plan import PrivacyPlan

# A simulation's nodes register one by one, within milliseconds of each other.
_SETTLING_SECONDS = 1.0


def connected_count(grid: Grid, timeout: float) -> int:
    """How many nodes there are, once some have connected and no more are coming."""
    deadline, count = time.monotonic() + timeout, len(list(grid.get_node_ids()))
    while True:
        time.sleep(min(_SETTLING_SECONDS, timeout))
        before, count = count, len(list(grid.get_node_ids()))
        if count and count == before:
            return count
        if time.monotonic() > deadline:
            raise RunError(f"The nodes did not connect in {timeout:g} seconds. Set clients.count.")


def greet(roster: Roster, plan: PrivacyPlan, run: str, terms: dict[str, Any]) -> None:
    """Put the roster's nodes in the order of their ids as clients.

    The greeting is a `train` message, as an app may have no other handler. It holds no model, so
    a node that lacks the mod has nothing to train.
    """
    told: dict[str, Any] = {
        "run": run,
        messages.TERMS: json.dumps(terms),
        messages.SIZES: list(plan.clipper.sizes),
    }
    replies = roster.ask(
        Message(RecordDict({messages.OWN: ConfigRecord(told)}), node, MessageType.TRAIN)
        for node in roster.nodes
    )
    stated: dict[int, str] = {}
    for node, reply in replies.items():
        own = messages.own_record(reply.content) if reply and reply.has_content() else {}
        if own.get(messages.SEAL) == seal(plan, run, 0):
            stated |= {node: str(own[messages.CLIENT])} if messages.CLIENT in own else {}
        elif refusal_in(reply) is None:
            raise RunError(
                f"Node {node} did not answer as a matching PrivacyMod does, so nothing was "
                "trained. Put fl_dp.PrivacyMod(overrides) among the mods of its ClientApp or "
                f"train handler. It {roster.troubles.get(node, 'sent something else.')}"
            )
    willing, quorum = len(roster.nodes) - len(roster.unwilling), max(plan.min_replies, 1)
    if willing < quorum:
        raise roster.failure(f"Too few nodes accept this run: {willing}, and it needs {quorum}.")
    roster.nodes = _in_order(roster.nodes, stated)


def _in_order(nodes: list[int], partitions: dict[int, str]) -> list[int]:
    """A node has the place of its `partition-id` if there is such a place, and else a free one."""
    for partition, count in Counter(partitions.values()).items():
        if count > 1:
            raise RunError(
                f"{count} nodes have partition-id={partition!r}, so one client would count as "
                "several. Give each node its own."
            )
    by_partition = {partition: node for node, partition in partitions.items()}
    placed = [by_partition.get(str(place)) for place in range(len(nodes))]
    others = iter(sorted(set(nodes).difference(placed)))
    return [next(others) if node is None else node for node in placed]
