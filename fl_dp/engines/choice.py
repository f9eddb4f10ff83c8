"""From the `engine` key to an engine."""

from contextlib import AbstractContextManager, nullcontext

from fl_dp.engines.base import Engine
from fl_dp.federation.simulated import SimulatedClients


def open_engine(clients: SimulatedClients) -> AbstractContextManager[Engine]:
    """Refuses at once what the engine cannot run. Nothing starts until it is entered."""
    name = clients.recipe.config.engine
    if name == "flower":
        from fl_dp.engines.flower import flower_engine

        return flower_engine(clients)
    from fl_dp.engines.inprocess import InProcessEngine

    return nullcontext(InProcessEngine(clients))
