"""The child process of `engine=flower`. Start it only in `guard.quiet_environment`."""

import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from flwr.supercore.task_identity import TaskIdentity

if TYPE_CHECKING:
    from fl_dp.federation.simulated import SimulatedClients


def host(pipe: Connection) -> None:
    settings, pickled_clients = pipe.recv()
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    # Flower pickles the ClientApp for every message, so it holds a reference and not the data.
    clients = ray.put(pickled_clients)
    del pickled_clients
    workers = int(ray.cluster_resources()["CPU"])
    client_app, server_app = ClientApp(), ServerApp()

    @client_app.train()
    def train(message: Message, context: Context) -> Message:
        from fl_dp.federation.node import answer

        return answer(message, context, lambda: _fetched(clients))

    @server_app.main()
    def serve(grid: Grid, context: Context) -> None:
        pipe.send((TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id))
        # The pipe closes however the parent ends, and that ends the simulation.
        with suppress(EOFError, ConnectionError):
            while True:
                method, arguments, keywords = pipe.recv()
                pipe.send(list(getattr(grid, method)(*arguments, **keywords)))

    resources: dict[str, Any] = {
        "num_cpus": 1,
        "num_gpus": 1 / workers if settings["on_gpu"] else 0,
    }
    run_simulation(
        server_app,
        client_app,
        num_supernodes=settings["nodes"] or workers,
        backend_config={"client_resources": resources},
    )


@lru_cache(maxsize=1)
def _fetched(reference: Any) -> "SimulatedClients":
    clients: SimulatedClients = pickle.loads(ray.get(reference))
    return clients


if __name__ == "__main__":
    # By its real name, so that workers import this module and keep its cache between messages.
    from fl_dp.engines import flower_host

    flower_host.host(Connection(int(sys.argv[1])))
