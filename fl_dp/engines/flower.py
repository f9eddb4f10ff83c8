"""`engine=flower`: the clients run on Flower's Ray simulation.

The simulation lives in a child process, because Ray must start with another HOME. The strategy
stays here, beside the user's callback, and reaches the child's grid through a pipe.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import cloudpickle
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fl_dp.engines.grid import GridEngine
from fl_dp.engines.guard import log_tail, quiet_environment, supervised
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.federation.secure_sum import uses_secure_sum
from fl_dp.federation.simulated import SimulatedClients


class _PipedGrid:
    """Calls the methods of the grid in the child."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._pipe.send((method, arguments, keywords))
            return self._pipe.recv()

        return call


@contextmanager
def flower_engine(clients: SimulatedClients) -> Iterator[GridEngine]:
    plan = clients.recipe.plan
    try:
        pickled_clients = cloudpickle.dumps(clients)
    except Exception as error:
        raise InputError(
            f"engine=flower cannot send the model or loss to its workers: {cause_of(error)}. "
            "Use engine=inprocess."
        ) from error
    settings = {
        # Secure aggregation needs a node for each client of a round. Otherwise, one a worker.
        "nodes": plan.schedule.per_round if uses_secure_sum(plan) else None,
        "on_gpu": clients.recipe.network.device.type == "cuda",
    }
    pipe, childs_end = Pipe()
    with quiet_environment() as environment, pipe:
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        log = Path(environment["HOME"], "flower.log")
        command = [sys.executable, "-m", "fl_dp.engines.flower_host", str(childs_end.fileno())]
        with supervised(command, log, env=environment, pass_fds=[childs_end.fileno()]):
            childs_end.close()
            try:
                pipe.send((settings, pickled_clients))
                del pickled_clients
                # Flower stamps each new message with these.
                TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = pipe.recv()
                yield GridEngine(cast(Grid, _PipedGrid(pipe)))
            except (EOFError, ConnectionError) as error:
                raise RunError(f"Flower's simulation ended early:\n{log_tail(log)}") from error
