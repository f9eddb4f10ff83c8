"""The records of Flower's older API, which a `NumPyClient` and `flwr.server.strategy` speak.

Either end may be the older one. Its arrays have places, and no names.
"""

from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict

from fl_dp.core.protocol import Request
from fl_dp.errors import InputError
from fl_dp.flower.unstable import (
    Code,
    FitIns,
    FitRes,
    Status,
    arrayrecord_to_parameters,
    fitins_to_recorddict,
    fitres_to_recorddict,
    parameters_to_ndarrays,
    recorddict_to_fitins,
    recorddict_to_fitres,
)
from fl_dp.learning.layout import Arrays

_OK = Status(Code.OK, "Success")
# A longer number is no round, and Flower could not save it in the node's state.
_ROUND_DIGITS = 9


# With an older server


def sent(content: RecordDict) -> Arrays:
    parameters = recorddict_to_fitins(content, keep_input=True).parameters
    if not parameters.tensors:
        raise InputError("The server sent no arrays. Give the strategy initial_parameters.")
    try:
        return parameters_to_ndarrays(parameters)
    except (ValueError, EOFError):
        raise InputError(
            "The server's parameters are not NumPy arrays. Make them with ndarrays_to_parameters."
        ) from None


def request_in(message: Message) -> Request | None:
    """Flower's servers give the round as the message's group, whatever the config holds."""
    group = message.metadata.group_id
    is_round = group.isdecimal() and len(group) <= _ROUND_DIGITS and int(group) > 0
    return Request(int(group)) if is_round else None


def fit_result(release: ArrayRecord, weight: int) -> RecordDict:
    """FedAvg divides by the sum of the weights, which under `dp=none` could otherwise be 0."""
    parameters = arrayrecord_to_parameters(release, keep_input=True)
    return fitres_to_recorddict(FitRes(_OK, parameters, max(weight, 1), {}), keep_input=False)


# With an older client


def add_fit_ins(content: RecordDict, key: str) -> None:
    """For `fit`: the arrays under `key` in their order, and all that the config records hold."""
    config: dict[str, Any] = {}
    for record in content.config_records.values():
        config |= record
    for name, value in config.items():
        if isinstance(value, list):
            raise InputError(
                f"The config's {name!r} is a list, which Flower cannot give to a client's fit. "
                "Send single values."
            )
    parameters = arrayrecord_to_parameters(content.array_records[key], keep_input=True)
    content.update(fitins_to_recorddict(FitIns(parameters, config), keep_input=False))


def fitted(content: RecordDict) -> tuple[Arrays, int]:
    """The arrays and the number of examples that `fit` returned."""
    result = recorddict_to_fitres(content, keep_input=True)
    if result.status.code != Code.OK:
        raise InputError(f"The client replied with a failure: {result.status.message}")
    return parameters_to_ndarrays(result.parameters), result.num_examples
