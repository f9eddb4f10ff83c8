"""An app on Flower's older API, and what its client might do, by accident or because of data."""

import sys

import numpy as np
from flower.app.flower_app import context_of
from flower.app.handlers import SECRET
from flwr.app import Message
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.common.recorddict_compat import fitins_to_recorddict, recorddict_to_fitres
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity

import fl_dp


def client_app(overrides, client_fn):
    return ClientApp(client_fn=client_fn, mods=[fl_dp.PrivacyMod(overrides)])


def serve(nodes, rounds, initial=None, **settings):
    """Flower's older server, with its `FedAvg`. Returns the model before and after each round."""
    models = []
    strategy = FedAvg(
        initial_parameters=initial and ndarrays_to_parameters(initial),
        evaluate_fn=lambda number, arrays, config: models.append(arrays),
        **settings,
    )
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
    ServerApp(server_fn=lambda context: components)(nodes, context_of(1))
    return models


def fit_request(arrays, group="1", kind="train", **config):
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    content = fitins_to_recorddict(FitIns(ndarrays_to_parameters(arrays), config), True)
    return Message(content, 900, kind, group_id=group)


def fitted(reply):
    return parameters_to_ndarrays(recorddict_to_fitres(reply.content, True).parameters)


class Fitting(NumPyClient):
    def __init__(self, change, examples=7, metrics=None):
        self.change, self.examples, self.metrics = change, examples, metrics or {}

    def fit(self, parameters, config):
        return self.change(parameters), self.examples, self.metrics


class Failing(Client):
    def fit(self, ins):
        moved = ndarrays_to_parameters([a + 1 for a in parameters_to_ndarrays(ins.parameters)])
        return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, SECRET), moved, 4711, {})


class Idle(NumPyClient):
    pass


def fitting(*given):
    return lambda context: Fitting(*given).to_client()


def adding(amount):
    return fitting(lambda arrays: [array + amount for array in arrays])


def in_place(arrays):
    for array in arrays[:5]:
        array += 1000
    return arrays


def failing(*given):
    raise ValueError(SECRET)


def keeping_state(context):
    context.state.clear()
    context.node_config["partition-id"] = 4711
    return adding(0.001)(context)


def idle_without_data(context):
    rows = []
    return (Fitting(in_place) if rows else Idle()).to_client()


# For the arrays of `handlers.start`. Each of these counts as a zero update.
FAILING_CLIENTS = {
    "fit_raises": fitting(failing),
    "fit_exits": fitting(lambda arrays: sys.exit(SECRET)),
    "client_fn_raises": failing,
    "no_client": lambda context: None,
    "idle_without_data": idle_without_data,
    "failure_status": lambda context: Failing(),
    "nan": adding(np.nan),
    "no_arrays": fitting(lambda arrays: []),
    "reversed": fitting(lambda arrays: in_place(arrays)[::-1]),
    "other_shape": fitting(lambda arrays: [arrays[0][:7] + 1, *arrays[1:]]),
    "unsendable_count": fitting(in_place, np.int64(4711)),
}
CLIENTS = FAILING_CLIENTS | {
    "nothing": adding(0),
    "small": adding(0.001),
    "huge": adding(1e30),
    "huge_downwards": adding(-1e30),
    "in_place": fitting(in_place),
    "float64": fitting(lambda arrays: [a.astype(np.float64) + 1 for a in arrays]),
    "fortran_order": fitting(lambda arrays: [np.asfortranarray(arrays[0] + 1), *arrays[1:]]),
    "fewer_arrays": fitting(lambda arrays: [arrays[0] + 1]),
    "statistics": fitting(lambda arrays: [*arrays[:2], arrays[2] - 4711, arrays[3] + 4711]),
    "more_arrays": fitting(lambda arrays: [*in_place(arrays), np.arange(9.0)]),
    "count_and_metrics": fitting(in_place, 4711, {SECRET: SECRET}),
    "no_examples": fitting(list, 0),
    "changes_the_context": keeping_state,
}
