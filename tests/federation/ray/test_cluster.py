"""`engine=flower` on a Ray cluster that the test starts on loopback."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from federation.ray.comparison import SMALL, assert_same_run, living, names, wait_until

from fl_dp.base.errors import InputError, RunError
from fl_dp.federation.engines.ray.guard import log_tail, quiet_environment, supervised

CLUSTER = """
import pathlib, sys, time
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**27}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
pathlib.Path(sys.argv[1]).write_text(cluster.address)
time.sleep(3600)
"""


@pytest.fixture
def cluster(tmp_path):
    """The address of a head and a worker with one CPU each, and their Ray processes."""
    address, log = tmp_path / "address", tmp_path / "cluster.log"
    command = [sys.executable, "-c", CLUSTER, str(address)]
    with quiet_environment() as environment, supervised(command, log, env=environment) as process:
        wait_until(lambda: process.poll() is not None or (address.exists() and address.read_text()))
        assert process.poll() is None, log_tail(log)
        children = psutil.Process(process.pid).children()
        yield address.read_text(), [c for c in children if names([c]) <= {"raylet", "gcs_server"}]


@pytest.mark.slow
def test_both_nodes_train_clients_and_the_cluster_outlives_the_run(cluster, run, tmp_path):
    address, servers = cluster
    assert address.startswith("127.0.0.1:") and len(servers) == 3
    overrides, parent = f"{SMALL} rounds=6", os.getpid()
    on_cluster = f"{overrides} engine=flower flower.address={address}"

    def loss(outputs, labels):
        if os.getpid() != parent:
            import ray

            Path(tmp_path, f"node-{ray.get_runtime_context().get_node_id()}").touch()
        return torch.nn.functional.cross_entropy(outputs, labels)

    assert_same_run(run(on_cluster, loss=loss), run(overrides, loss=loss))
    assert len(list(tmp_path.glob("node-*"))) == 2

    # The cluster has two CPUs, but no node has. To say so, it must still be there.
    with pytest.raises(InputError, match=r"No Ray node has flower\.cpus=2 .* 1 CPUs and 0 GPUs"):
        run(f"{on_cluster} flower.cpus=2")
    assert living(servers) == servers


@pytest.mark.slow
def test_a_cluster_that_falls_silent_fails_the_run_with_its_result(cluster, run, tmp_path):
    address, servers = cluster
    frozen = list(servers)

    def freeze(_):
        # As when a machine loses power: no connection closes, so Ray raises nothing.
        frozen.extend(child for server in servers for child in server.children(True))
        for process in living(frozen):
            process.suspend()

    try:
        with pytest.raises(RunError, match=r"^Ray's cluster has died[^\n]*$"):
            run(f"{SMALL} rounds=9 engine=flower flower.address={address}", on_round=freeze)
    finally:
        for process in living(frozen):
            process.kill()
    record = json.loads((tmp_path / "run-0/result.json").read_text())
    assert (record["status"], record["rounds_completed"]) == ("failed", 1)
