"""The ServerApp and ClientApp that `flwr run` loads, in simulation and in deployment."""

import sys
from functools import lru_cache, partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fl_dp.base.imports import quick_imports

# A SuperNode starts a process, and imports all this, for each message.
with quick_imports(for_good=True):
    from fl_dp.base.config.compose import load_config, override_list, run_folder
    from fl_dp.base.config.requested import Asked
    from fl_dp.federation.engines.base import SimulatedClients
    from fl_dp.federation.engines.ray import node as simulated_node
    from fl_dp.federation.flower_api import is_simulated
    from fl_dp.flower.nodes import node as deployed_node

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    from fl_dp.experiments.run import execute
    from fl_dp.federation.engines.ray.engine import grid_engine
    from fl_dp.flower.nodes.server import run_deployed

    settings = context.run_config
    overrides = override_list(str(settings["overrides"]))
    config = load_config(overrides)
    folder = Path(str(settings["output-dir"]) or run_folder(overrides))
    if is_simulated(grid):
        print(execute(config, Asked(overrides, "grid"), folder, engine=partial(grid_engine, grid)))
    else:
        print(run_deployed(grid, config, overrides, folder, settings["reply-timeout"]))


@client_app.train()
def train(message: Message, context: Context) -> Message:
    if "policy" in context.node_config or not _in_ray_actor():
        return deployed_node.answer(message, context)
    overrides = str(context.run_config["overrides"])
    return simulated_node.answer(message, context, lambda: _clients(overrides))


@client_app.query()
def query(message: Message, context: Context) -> Message:
    return deployed_node.answer(message, context)


def _in_ray_actor() -> bool:
    """Whether this is a simulated node, which opens and imports whatever the run names.

    This is a fact about the process, so no run config or node config can claim it.
    """
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@lru_cache(maxsize=1)
def _clients(overrides: str) -> SimulatedClients:
    from fl_dp.experiments.preparation import prepare
    from fl_dp.results.resume import resumed_config

    asked = Asked(override_list(overrides), "grid")
    return prepare(resumed_config(load_config(overrides), asked.overrides), asked=asked).clients
