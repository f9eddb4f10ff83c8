"""What one release costs a node and the server, in CPU time and bytes, without the network.

The estimate for a million clients in docs/deployment.md rests on these figures.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fl_dp.federation.protocol import ClientResult

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "OMP_NUM_THREADS": "1"}

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import fitins_to_recorddict
from flwr.supercore.task_identity import TaskIdentity

from fl_dp.base.config.compose import load_config
from fl_dp.cli.deploy_demo import write_nodes
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.flower.nodes.loopback import POLICY
from fl_dp.flower.nodes.messages import release_in
from fl_dp.flower.nodes.node import answer
from fl_dp.flower.nodes.terms import TERMS, stated_terms
from fl_dp.privacy.planning import make_plan
from fl_dp.training.models import build_model
from fl_dp.training.network import Network

CLIENTS, COHORT, RELEASES = 1_000_000, 1_000, 10


def main():
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    config = load_config(f"device=cpu clients.count={CLIENTS} clients.per_round={COHORT}")
    network = Network(build_model(config.model, (1, 28, 28), 10, 0), config)
    recipe = Recipe(config, make_plan(config, network.layout.sizes, [0] * CLIENTS), network)
    strategy = PrivateFedAvg(recipe.plan, config.server, network.layout, network.initial)
    current = strategy.begin_round(1)
    node_seconds = server_seconds = 0.0
    with tempfile.TemporaryDirectory() as folder:
        node = write_nodes(Path(folder), "max_epsilon = 1e9\nmin_noise = 0.1\n")[0]
        context = Context(1, 2, {"policy": str(node / POLICY)}, RecordDict(), {})
        for client in current.cohort[:RELEASES]:
            # Under one name, the node would repeat its stored release.
            asked = current.request.as_config() | {"run": str(client), TERMS: stated_terms(recipe)}
            instructions = FitIns(ndarrays_to_parameters(strategy.arrays), asked)
            message = Message(fitins_to_recorddict(instructions, False), 2, MessageType.TRAIN)
            started = time.process_time()
            reply = answer(message, context)
            answered = time.process_time()
            size = sum(record.count_bytes() for record in reply.content.array_records.values())
            current.receive(ClientResult(client, release_in(reply, current.spec)))
            node_seconds += answered - started
            server_seconds += time.process_time() - answered
    subprocess.run([sys.executable, "-c", "import fl_dp.flower.apps"], check=True)
    print(f"Node, starting the app for a message  {sum(os.times()[2:4]):.1f} s")
    print(f"Node, one release from 1,334 examples {node_seconds / RELEASES:.2f} s")
    print(f"One release of the default MLP        {size / 1e6:.2f} MB")
    print(f"Server, adding one release            {1e3 * server_seconds / RELEASES:.1f} ms")
    account = strategy.log.releases.nbytes + strategy.log.inverse_replies.nbytes
    print(f"Server, account of {CLIENTS:,} clients  {account / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
