"""A round of distributed trust under Flower's SecAgg+, where the server sees only the sum."""

import logging
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fl_dp.errors import RunError
from fl_dp.federation.aggregator import Aggregator
from fl_dp.federation.protocol import DECLINED, Reply, Request, declined
from fl_dp.federation.records import ledger_record, ledgers_in
from fl_dp.federation.simulated import Ledgers, SimulatedClients
from fl_dp.learning.layout import Arrays, Layout
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.plan import PrivacyPlan

# Codes of error replies. To SecAgg+ each is a dropout, the only way to send no share.
FAILED, ABSENT, DECLINES = 100, 101, 102

_MODULUS = 2**32
# Flower quantises to int32.
_MOST_LEVELS = 2**30


class NoShare(Exception):
    def __init__(self, code: int, reason: str) -> None:
        self.error = Error(code, reason)


def uses_secure_sum(plan: PrivacyPlan) -> bool:
    return plan.dp.trust == "distributed" and plan.private


def share_records(plan: PrivacyPlan, layout: Layout, start: Arrays, reply: Reply) -> RecordDict:
    """A reply as SecAgg+ should mask it: the noised update alone, whose range the plan knows."""
    if DECLINED in reply.metrics:
        raise NoShare(DECLINES, str(reply.metrics[DECLINED]))
    released, before = layout.flatten(reply.arrays), layout.flatten(start)
    share = released.double() - before
    if not share.abs().max() <= plan.share_range:
        raise RunError(
            "A share lies outside the range of SecAgg+, which would clip it silently. The weights "
            "are too large beside dp.clipping_norm for their precision: set precision=float64."
        )
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([share.numpy()]), 1, {})
    return compat.fitres_to_recorddict(result, keep_input=False)


def answer_masked(message: Message, context: Context, clients: SimulatedClients) -> Message:
    """One stage of the protocol, on a simulated node that plays one client for this round."""

    def share(message: Message, _: Context) -> Message:
        asked = compat.recorddict_to_fitins(message.content, keep_input=True)
        config: dict[str, Any] = dict(asked.config)
        if config["absent"]:
            raise NoShare(ABSENT, "dropped out")
        client, arrays = config["client"], parameters_to_ndarrays(asked.parameters)
        ledgers = {client: config["ledger"]} if config["ledger"] else {}
        reply = clients.fit(client, arrays, Request.from_config(config), ledgers, Diagnostics())
        records = share_records(clients.recipe.plan, clients.recipe.network.layout, arrays, reply)
        records["ledgers"] = ledger_record(ledgers)
        return Message(records, reply_to=message)

    try:
        return secaggplus_mod(message, context, share)
    except NoShare as silence:
        return Message(silence.error, reply_to=message)


def secure_round(
    grid: Grid,
    strategy: Aggregator,
    configs: dict[int, dict[str, Any]],
    clients_by_node: dict[int, int],
    timeout: float | None = None,
) -> list[Message]:
    """Run the protocol with each node's `configs`, and return all replies, masked or refused.

    The strategy gets the sum alone. With too few survivors nothing is unmasked, and it gets none.
    """
    plan, watched = strategy.plan, _WatchedGrid(grid)
    if len(configs) < max(plan.min_replies, 2):
        return []
    context = LegacyContext(
        Context(0, 0, {}, RecordDict(), {}), strategy=_SumTaker(strategy, configs, clients_by_node)
    )
    number = strategy.open_round.request.round
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: number})
    context.state[MAIN_PARAMS_RECORD] = ArrayRecord(strategy.arrays)
    workflow = SecAggPlusWorkflow(
        # Every client is every other's neighbour, so the threshold counts all survivors.
        num_shares=1.0,
        reconstruction_threshold=max(plan.min_replies, 2),
        max_weight=1,
        clipping_range=plan.share_range,
        quantization_range=min(_MOST_LEVELS, _MODULUS // (len(configs) + 1)),
        modulus_range=_MODULUS,
        timeout=timeout,
    )
    # Its log of each stage would bury the progress, and counts each dropout twice.
    flower_log = logging.getLogger("flwr")
    level = flower_log.level
    flower_log.setLevel(logging.CRITICAL)
    try:
        workflow(cast(Grid, watched), context)
    finally:
        flower_log.setLevel(level)
    for reply in watched.replies:
        if reply.has_error() and reply.error.code == DECLINES:
            strategy.receive(
                clients_by_node[reply.metadata.src_node_id], declined(reply.error.reason or "")
            )
    return watched.replies


def simulated_secure_round(
    grid: Grid, nodes: list[int], strategy: Aggregator, present: list[int], ledgers: Ledgers
) -> None:
    """Clients that are not `present` agree on keys and then drop out, as real ones would."""
    current = strategy.open_round
    clients_by_node = dict(zip(nodes, current.cohort, strict=False))
    configs = {
        node: {
            **current.request.as_config(),
            "client": client,
            "absent": client not in present,
            "ledger": ledgers.get(client, b""),
        }
        for node, client in clients_by_node.items()
    }
    for reply in secure_round(grid, strategy, configs, clients_by_node):
        if reply.has_error() and reply.error.code not in (ABSENT, DECLINES):
            raise RunError(reply.error.reason)
        if reply.has_content() and "ledgers" in reply.content:
            ledgers.update(ledgers_in(reply.content))


class _WatchedGrid:
    """The workflow forgets who refused and why, so keep the replies."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.replies: list[Message] = []

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        self.replies += replies
        return replies


class _SumTaker(FedAvg):
    """Stands between the workflow and the strategy, which takes a sum and not a list of copies."""

    def __init__(
        self, strategy: Aggregator, configs: dict[int, dict[str, Any]], clients: dict[int, int]
    ) -> None:
        super().__init__()
        self._strategy, self._configs, self._clients = strategy, configs, clients

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> list[Any]:
        return [
            (GridClientProxy(node, cast(Grid, None), 0), FitIns(parameters, config))
            for node, config in self._configs.items()
        ]

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        survivors = sorted(self._clients[proxy.node_id] for proxy, _ in results)
        (mean,) = parameters_to_ndarrays(results[0][1].parameters)
        total = torch.from_numpy(np.asarray(mean, np.float64) * len(survivors))
        self._strategy.receive_sum(survivors, total, len(survivors))
        return None, {}
