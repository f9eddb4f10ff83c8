"""Training that leaves no trace, for a search's trials and an audit's reference models."""

from functools import partial

from fl_dp.experiments.conclusions import ask_closing_queries
from fl_dp.experiments.preparation import Setup
from fl_dp.federation.engines.base import ClientStates, attending
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.loop import play_rounds
from fl_dp.federation.steps import for_rounds
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.training.layout import Arrays


def trained_model(setup: Setup, rounds: int) -> Arrays:
    """Play `rounds` and the closing queries. No file is written, and the ledgers are new ones."""
    recipe, clients, states = setup.recipe, setup.clients, ClientStates()
    config, network = recipe.config, recipe.network
    strategy = PrivateFedAvg(
        recipe.plan, config.server, network.layout, network.initial, recipe.algorithm
    )
    numbers, present = range(1, rounds + 1), partial(attending, config)
    with open_engine(clients) as engine:
        strategy.charge_queries(len(setup.preparing.queries))
        for _ in play_rounds(strategy, for_rounds(engine, clients), states, numbers, present):
            pass
        list(ask_closing_queries(setup, strategy, engine, states))
    # No client may have written to what all share.
    network.resident.verify()
    return strategy.final_model()
