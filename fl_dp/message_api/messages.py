"""The records that a mod and a strategy exchange, beside the user's own."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fl_dp.core.protocol import WITHIN_BOUND, Reply, Scalar
from fl_dp.errors import InputError
from fl_dp.message_api.weights import Form

# The config record that is ours, in a message and in a node's state. A handler sees neither.
OWN = "fl-dp"
# In a request: the server's terms, and in a greeting the sizes of the released tensors.
TERMS, SIZES = "terms", "sizes"
# In a reply.
SEAL, CLIENT = "seal", "client"
# The names that Flower's own strategies use.
ARRAYS, METRICS, ROUND, EXAMPLES = "arrays", "metrics", "server-round", "num-examples"


def own_record(content: RecordDict) -> dict[str, Any]:
    return dict(content.config_records.get(OWN, {}))


def model_key(content: RecordDict, expected: str = ARRAYS) -> str:
    """Which record holds the model. Users may rename it."""
    names = list(content.array_records)
    if expected not in names and len(names) != 1:
        raise InputError(
            f"The message has {len(names)} ArrayRecords, and none named {expected!r}. Send the "
            "model as its only one, or under that name."
        )
    return expected if expected in names else names[0]


def stated_round(content: RecordDict) -> int:
    for record in content.config_records.values():
        if type(number := record.get(ROUND)) is int and number > 0:
            return number
    raise InputError(f"The message has no {ROUND!r} in a ConfigRecord. Add it, counting from 1.")


def handlers_copy(message: Message) -> Message:
    """One that shares nothing changeable with `message`, so a handler may do as it likes."""
    own = copy.copy(message)
    own.content = RecordDict()
    own = copy.deepcopy(own)
    for name, record in message.content.items():
        if isinstance(record, ArrayRecord):
            arrays = {k: Array(a.dtype, tuple(a.shape), a.stype, a.data) for k, a in record.items()}
            own.content[name] = ArrayRecord(arrays)
        elif name != OWN:
            own.content[name] = copy.deepcopy(record)
    return own


def release_records(reply: Reply, form: Form, key: str, seal: str) -> RecordDict:
    """All that leaves a node. Flower's own strategies read the first two."""
    own: dict[str, Any] = {SEAL: seal, **reply.metrics}
    return RecordDict(
        {
            key: form.record(reply.arrays),
            METRICS: MetricRecord({EXAMPLES: reply.weight}),
            OWN: ConfigRecord(own),
        }
    )


def release_in(content: RecordDict, form: Form, key: str, seal: str) -> Reply:
    """The reverse of `release_records`. The error says how `content` is anything else."""
    own = own_record(content)
    if own.pop(SEAL, None) != seal:
        raise InputError("it did not pass through a PrivacyMod with this plan, in this round.")
    metrics: Mapping[str, Any] = content.metric_records.get(METRICS, {})
    weight = metrics.get(EXAMPLES)
    if (
        set(content) != {key, METRICS, OWN}
        or key not in content.array_records
        or set(metrics) != {EXAMPLES}
        or type(weight) is not int
        or own.keys() - {WITHIN_BOUND}
    ):
        raise InputError("it was changed after PrivacyMod, which must be the first of the mods.")
    return Reply(form.exactly(content.array_records[key]), weight, cast(dict[str, Scalar], own))
