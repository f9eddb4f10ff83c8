"""The ServerApp and ClientApp that `flwr run` loads."""

from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fl_dp.config.compose import load_config, override_list, run_folder
from fl_dp.engines.grid import GridEngine
from fl_dp.experiment import execute
from fl_dp.federation.node import answer
from fl_dp.federation.simulated import SimulatedClients
from fl_dp.preparation import prepare
from fl_dp.results.resume import resumed_config

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    overrides = override_list(str(context.run_config["overrides"]))
    folder = str(context.run_config["output-dir"])
    result = execute(
        load_config(overrides),
        overrides,
        Path(folder) if folder else run_folder(overrides),
        engine=lambda _: nullcontext(GridEngine(grid)),
    )
    print(result)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    return answer(message, context, lambda: _clients(str(context.run_config["overrides"])))


@lru_cache(maxsize=1)
def _clients(overrides: str) -> SimulatedClients:
    return prepare(resumed_config(load_config(overrides), override_list(overrides))).clients
