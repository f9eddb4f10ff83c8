"""What a simulated Flower node does with a message.

Beside the releases they carry what only a simulation may: clients' states and diagnostics.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MessageType, RecordDict

from fl_dp.base.errors import cause_of
from fl_dp.federation.engines.base import ClientStates, SimulatedClients
from fl_dp.federation.flower_api import parameters_to_ndarrays, recorddict_to_fitins
from fl_dp.federation.protocol import Reply, Request
from fl_dp.federation.secure_sum import (
    ABSENT,
    FAILED,
    Masking,
    NoShare,
    check_message_type,
    masked_reply,
    share_records,
    uses_secure_sum,
)
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.training.layout import Arrays


@dataclass(frozen=True)
class Work:
    clients: list[int]
    arrays: Arrays
    request: Request
    client_states: ClientStates

    def as_records(self) -> RecordDict:
        return RecordDict(
            {
                "clients": ConfigRecord({"ids": self.clients}),
                "model": ArrayRecord(self.arrays),
                "request": ConfigRecord(dict(self.request.as_config())),
                "client_states": states_record(self.client_states.of(self.clients)),
            }
        )

    @classmethod
    def from_records(cls, records: RecordDict) -> "Work":
        return cls(
            _values(records, "clients")["ids"],
            records.array_records["model"].to_numpy_ndarrays(),
            Request.from_config(_values(records, "request")),
            states_in(_values(records, "client_states")),
        )


@dataclass
class Answer:
    replies: dict[int, Reply] = field(default_factory=dict)
    client_states: ClientStates = field(default_factory=ClientStates)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)

    def as_records(self) -> RecordDict:
        signal = self.diagnostics.signal
        records = RecordDict(
            {
                "weights": ConfigRecord({str(c): r.weight for c, r in self.replies.items()}),
                "client_states": states_record(self.client_states),
                "diagnostics": diagnostics_record(self.diagnostics),
                "signal": ArrayRecord([] if signal is None else [signal.cpu().numpy()]),
            }
        )
        for client, reply in self.replies.items():
            records[f"arrays/{client}"] = ArrayRecord(reply.arrays)
            records[f"metrics/{client}"] = ConfigRecord(dict(reply.metrics))
        return records

    @classmethod
    def from_records(cls, records: RecordDict) -> "Answer":
        replies = {
            int(client): Reply(
                records.array_records[f"arrays/{client}"].to_numpy_ndarrays(),
                weight,
                _values(records, f"metrics/{client}"),
            )
            for client, weight in _values(records, "weights").items()
        }
        diagnostics = diagnostics_in(records)
        for signal in records.array_records["signal"].to_numpy_ndarrays():
            diagnostics.add_signal(torch.from_numpy(signal))
        return cls(replies, states_in(_values(records, "client_states")), diagnostics)


def states_record(client_states: ClientStates) -> ConfigRecord:
    shelves = vars(client_states).items()
    return ConfigRecord(
        {f"{name}/{c}": kept for name, shelf in shelves for c, kept in shelf.items()}
    )


def states_in(record: Mapping[str, Any]) -> ClientStates:
    """Read a `states_record`, which may have other keys beside its own."""
    client_states = ClientStates()
    for key, kept in record.items():
        name, _, client = key.partition("/")
        if client:
            getattr(client_states, name)[int(client)] = kept
    return client_states


def diagnostics_record(diagnostics: Diagnostics) -> ConfigRecord:
    """Norms and counts, without the signal: that is an update before noise."""
    return ConfigRecord({key: value for key, value in vars(diagnostics).items() if key != "signal"})


def diagnostics_in(records: RecordDict) -> Diagnostics:
    return Diagnostics(**_values(records, "diagnostics"))


def _values(records: RecordDict, name: str) -> dict[str, Any]:
    return cast(dict[str, Any], dict(records.config_records[name]))


def answer(message: Message, context: Context, load: Callable[[], SimulatedClients]) -> Message:
    """Answer one message. In a simulation a failure goes back with its cause, and ends the run."""
    try:
        check_message_type(message, MessageType.TRAIN)
        clients = load()
        if uses_secure_sum(clients.recipe.plan):
            return _answer_masked(message, context, clients)
        work = Work.from_records(message.content)
        result = Answer(client_states=work.client_states)
        for client in work.clients:
            result.replies[client] = clients.fit(
                client, work.arrays, work.request, result.client_states, result.diagnostics
            )
        return Message(result.as_records(), reply_to=message)
    except Exception as error:
        return Message(Error(FAILED, cause_of(error)), reply_to=message)


def _answer_masked(message: Message, context: Context, clients: SimulatedClients) -> Message:
    """One stage of SecAgg+, on a node that plays one client for this round, or an absent one."""

    def share(masking: Masking) -> RecordDict:
        asked = recorddict_to_fitins(message.content, keep_input=True)
        config: dict[str, Any] = dict(asked.config)
        if "client" not in config:
            raise NoShare(ABSENT, "dropped out")
        client, arrays = config["client"], parameters_to_ndarrays(asked.parameters)
        spec = clients.recipe.spec(Request.from_config(config), arrays)
        masking.check_carries(spec)
        client_states, diagnostics = states_in(config), Diagnostics()
        reply = clients.fit(client, arrays, spec.request, client_states, diagnostics)
        records = share_records(spec, reply)
        records["client_states"] = states_record(client_states)
        records["diagnostics"] = diagnostics_record(diagnostics)
        return records

    try:
        return masked_reply(message, context, share, beside=("client_states", "diagnostics"))
    except NoShare as silence:
        return Message(silence.error, reply_to=message)
