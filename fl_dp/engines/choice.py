"""From the `engine` key to an engine."""

from contextlib import AbstractContextManager, nullcontext

from fl_dp.core.simulated import SimulatedClients
from fl_dp.engines.base import Engine
from fl_dp.engines.batched.engine import BatchedEngine
from fl_dp.engines.inprocess import InProcessEngine
from fl_dp.errors import InputError


def open_engine(clients: SimulatedClients) -> AbstractContextManager[Engine]:
    """Refuses at once what the engine cannot run. Nothing starts until it is entered."""
    asked = clients.recipe.config.engine
    name = fastest_engine(clients) if asked == "auto" else asked
    if name == "flower":
        from fl_dp.flower.engine import flower_engine

        return flower_engine(clients)
    return nullcontext(_batched(clients) if name == "batched" else InProcessEngine(clients))


def fastest_engine(clients: SimulatedClients) -> str:
    """`batched`, unless it would refuse the model. No client's data has a say in it."""
    if clients.recipe.plan.mechanism.clips_examples:
        return "inprocess"
    try:
        BatchedEngine(clients, made_up=True)
    except InputError:
        return "inprocess"
    return "batched"


def _batched(clients: SimulatedClients) -> Engine:
    # DP-SGD is vectorised already, over the examples of each client.
    return (
        InProcessEngine(clients)
        if clients.recipe.plan.mechanism.clips_examples
        else BatchedEngine(clients)
    )
