"""The workload on Flower's stock simulation, with its server-side DP wrapper and a node a client.

`peer_flower.py THREADS` starts Ray, so run it only through `compare.py`, which sets the guard.
"""

import os
import sys
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import workload
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

training_set = cache(workload.training_set)


class StockClient(NumPyClient):
    def __init__(self, index: int) -> None:
        self.examples = training_set()[index * workload.EXAMPLES : (index + 1) * workload.EXAMPLES]

    def fit(self, parameters: NDArrays, config: object) -> tuple[NDArrays, int, dict[str, int]]:
        model = workload.network("mlp")
        model.load_state_dict(
            dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True))
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=workload.LEARNING_RATE)
        for rows in torch.randperm(len(self.examples)).split(workload.BATCH):
            batch = self.examples[rows]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets).backward()
            optimizer.step()
        return [tensor.numpy() for tensor in model.state_dict().values()], len(self.examples), {}


def make_client(context: Context) -> Client:
    return StockClient(int(context.node_config["partition-id"])).to_client()


def rounds(threads: int) -> list[float]:
    times: list[float] = []
    weights = [tensor.numpy() for tensor in workload.network("mlp").state_dict().values()]
    plain = FedAvg(
        fraction_fit=0.0,
        min_fit_clients=workload.cohort("mlp"),
        min_available_clients=workload.clients("mlp"),
        fraction_evaluate=0.0,
        evaluate_fn=lambda *_: times.append(time.perf_counter()),
        initial_parameters=ndarrays_to_parameters(weights),
    )
    private = DifferentialPrivacyServerSideFixedClipping(
        plain, workload.NOISE, workload.CLIP, workload.cohort("mlp")
    )
    components = ServerAppComponents(strategy=private, config=ServerConfig(num_rounds=4))
    run_simulation(
        ServerApp(server_fn=lambda context: components),
        ClientApp(client_fn=make_client),
        workload.clients("mlp"),
        backend_config={"client_resources": {"num_cpus": threads, "num_gpus": 0}},
    )
    return [end - start for start, end in pairwise(times)]


if __name__ == "__main__":
    if not Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists():
        sys.exit("Run this through compare.py: without its guard, Ray contacts outside addresses.")
    # By its real name, so that Ray's workers import it and load the data once.
    import peer_flower

    threads = int(sys.argv[1])
    workload.report(
        {"seconds": workload.median_round(peer_flower.rounds(threads)), "threads": threads}
    )
