"""What a server and its nodes send each other. None of it is trusted to be well formed.

A node gives no bytes of a server's to `torch.load`, which unzips and unpickles.
"""

import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid
from torch import Tensor

from fl_dp.base.errors import InputError
from fl_dp.base.terminal import one_line
from fl_dp.federation.flower_api import parameters_to_ndarrays, recorddict_to_fitres
from fl_dp.federation.protocol import (
    NO_EXAMPLES,
    SPENT_FOR_GOOD,
    SPENT_FOR_NOW,
    WITHIN_BOUND,
    Reply,
)
from fl_dp.federation.release import ReleaseSpec
from fl_dp.federation.secure_sum import DECLINES
from fl_dp.flower.nodes.terms import CAP, EXAMPLES
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.algorithms import packed, unpacked
from fl_dp.training.layout import Arrays, Layout
from fl_dp.training.network import Network

# How far a node's clock may run ahead of the server's without shortening a message's life.
CLOCK_SKEW_SECONDS = 30

_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}

# In a query, their digest, and in its answer whether the node has them. In a request's config, the
# digest stands for the tensors.
FROZEN = "frozen"

NOT_READY, EXPIRED = "not_ready", "expired"

# The refusals that are about the node's state. Any other is about the run, and is its own text.
STATES = {
    NOT_READY: "Its policy, ledger or code cannot be used. The cause is in the node's log.",
    EXPIRED: "The message had expired by the node's clock. Check it, or raise reply-timeout.",
    SPENT_FOR_GOOD: "Its budget is spent.",
    SPENT_FOR_NOW: "Its budget for this epoch is spent.",
    NO_EXAMPLES: "It has no examples.",
}


def expire_after(message: Message, seconds: float) -> None:
    message.metadata.created_at = time.time()
    message.metadata.ttl = min(seconds, message.metadata.ttl)


def has_expired(message: Message) -> bool:
    """Whether the server has stopped waiting. A node may stall after it has a message."""
    return (
        not time.time() <= message.metadata.created_at + message.metadata.ttl + CLOCK_SKEW_SECONDS
    )


def expire_with(reply: Message, request: Message) -> None:
    """Date a reply as its request, or Flower would drop a paid one if the node's clock is fast."""
    reply.metadata.created_at = request.metadata.created_at
    reply.metadata.ttl = request.metadata.ttl


def for_nodes(state: bytes) -> bytes:
    """An algorithm's `packed` state as it travels: a line of JSON, then its tensors."""
    tensors: dict[str, Tensor] = {}

    def described(part: Any) -> Any:
        if isinstance(part, Tensor):
            tensors[name := str(len(tensors))] = part.to_dense().contiguous()
            return ["tensor", name]
        if isinstance(part, dict):
            return ["dict", *map(described, part.items())]
        if isinstance(part, list | tuple):
            return [type(part).__name__, *map(described, part)]
        return part

    return json.dumps(described(unpacked(state))).encode() + b"\n" + safetensors.torch.save(tensors)


def from_server(sent: bytes) -> bytes:
    """Undo `for_nodes`. Each tensor serves once, so the state is no larger than what was sent."""
    header, _, rest = sent.partition(b"\n")

    def built(part: Any) -> Any:
        if not isinstance(part, list):
            return part
        kind, *items = part
        return tensors.pop(*items) if kind == "tensor" else _CONTAINERS[kind](map(built, items))

    with suppress(Exception):
        tensors = safetensors.torch.load(rest)
        if isinstance(state := built(json.loads(header)), dict) and not tensors:
            return packed(state)
    raise InputError("The algorithm's state is not as fl-dp writes it. Use one version of fl-dp.")


def frozen_digest(layout: Layout, arrays: Arrays) -> str:
    released = {entry for slot in layout.slots for entry in slot.entries}
    return digest_of(*(torch.from_numpy(a) for n, a in enumerate(arrays) if n not in released))


def has_frozen_part(network: Network, digest: object) -> bool:
    return digest == frozen_digest(network.layout, network.initial)


def with_own_frozen_part(network: Network, released: Arrays, digest: object) -> Arrays:
    if not has_frozen_part(network, digest):
        raise InputError("The model's frozen tensors are not those that this node builds.")
    return network.layout.with_values(network.initial, network.layout.released().flatten(released))


def explained(reason: str | None) -> str:
    """A reason as one line that cannot drive a terminal."""
    return one_line(STATES.get(reason or "", reason or "No reason was given."))


def exchange(grid: Grid, messages: Iterable[Message], timeout: float) -> dict[int, Message | None]:
    """Each node's reply, or None if none came in time."""
    asked = list(messages)
    for message in asked:
        expire_after(message, timeout)
    return by_node(asked, grid.send_and_receive(asked, timeout=timeout) if asked else ())


def by_node(asked: list[Message], replies: Iterable[Message]) -> dict[int, Message | None]:
    """Each node's first reply, in the order asked. A stranger's reply is left out."""
    found: dict[int, Message | None] = {sent.metadata.dst_node_id: None for sent in asked}
    addressees = {sent.metadata.message_id: sent.metadata.dst_node_id for sent in asked}
    for reply in replies:
        node: int | None = reply.metadata.src_node_id
        if node not in found:
            # The SuperLink replies in its own name for a node that is gone.
            node = addressees.get(reply.metadata.reply_to_message_id) if reply.has_error() else None
        if node is not None and found[node] is None:
            found[node] = reply
    return found


def refusal_in(reply: Message | None) -> str | None:
    """The reason, if the node says that it released nothing."""
    if reply is not None and reply.has_error() and reply.error.code == DECLINES:
        return reply.error.reason or ""
    return None


def release_in(reply: Message, spec: ReleaseSpec) -> Reply:
    """A node's release, with the frozen tensors that it leaves out. A malformed one raises."""
    result = recorddict_to_fitres(reply.content, keep_input=False)
    sent, layout = parameters_to_ndarrays(result.parameters), spec.layout
    forms = [(array.shape, array.dtype) for array in layout.released_of(spec.unchanged)]
    if [(array.shape, array.dtype) for array in sent] != forms:
        raise InputError("its arrays have other shapes or types than the model's.")
    arrays = layout.with_values(spec.unchanged, layout.released().flatten(sent))
    return Reply(arrays, 1, {WITHIN_BOUND: result.metrics.get(WITHIN_BOUND) is True})


def cap_in(reply: Message) -> float | None:
    cap = reply.content.config_records.get(EXAMPLES, ConfigRecord()).get(CAP)
    return cap if type(cap) is float and 0 < cap < math.inf else None


def size_in(reply: Message) -> int | None:
    """The node's number of examples, or None if it gave none that makes sense."""
    record = reply.content.config_records.get(EXAMPLES)
    size = record.get(EXAMPLES) if record else None
    return size if type(size) is int and 0 <= size < 2**31 else None
