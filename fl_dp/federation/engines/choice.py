"""From the `engine` key to an engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

import torch

from fl_dp.base.errors import InputError
from fl_dp.base.machine import cores
from fl_dp.data.examples import Examples
from fl_dp.federation.engines.base import Engine, SimulatedClients
from fl_dp.federation.engines.fast import (
    batched_engine,
    parallel_engine,
)
from fl_dp.federation.engines.inprocess import InProcessEngine
from fl_dp.federation.recipe import check_algorithm
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.training.algorithms import sums, trains_plainly
from fl_dp.training.stacked.choice import Trainer, cannot_batch, choose_trainer

# However many threads one client gets, they seldom make it so many times faster.
_MOST_GAIN_FROM_THREADS = 8
_LONG_SECONDS = 5


def open_engine(clients: SimulatedClients) -> AbstractContextManager[Engine]:
    """Make the configured engine, or refuse what it cannot run. It starts when it is entered."""
    recipe = clients.recipe
    check_algorithm(recipe, clients.examples)
    name = fastest_engine(clients) if recipe.config.engine == "auto" else recipe.config.engine
    if name == "flower":
        from fl_dp.federation.engines.ray.engine import flower_engine

        return flower_engine(clients)
    if name == "parallel":
        if recipe.network.device.type != "cpu":
            raise InputError("engine=parallel is for a CPU. Use engine=auto, or device=cpu.")
        return parallel_engine(clients)
    clients = _with_data_on_the_device(clients)
    if name == "inprocess" or _needs_single_clients(recipe.plan):
        return closing(InProcessEngine(clients))
    return nullcontext(batched_engine(clients, _trainer(clients)))


def fastest_engine(clients: SimulatedClients) -> str:
    """Name the engine for `engine=auto`, by the model, the settings and the machine."""
    network = clients.recipe.network
    # A GPU gains from any stack, and texts need the whole cohort in one.
    if (network.device.type != "cpu" or network.fed_task) and _can_batch(clients):
        return "batched"
    return "parallel" if _fills_the_cores(clients) else "inprocess"


def advice_on_speed(clients: SimulatedClients) -> Callable[[float, int], None]:
    """Make a callback for each round, which suggests `engine=auto` once in a long, slow run."""
    config, spent = clients.recipe.config, 0.0
    # It may run no trial: one at a moment that the clock chose could change a seeded run.
    may_gain = _fills_the_cores(clients) and cores() > 1
    has_advice = config.engine == "inprocess" and config.resume is None and may_gain

    def after_round(seconds: float, number: int) -> None:
        nonlocal has_advice, spent
        spent += seconds
        if has_advice and min(spent, spent / number * (config.rounds - number)) >= _LONG_SECONDS:
            has_advice = False
            print("Tip: engine=auto runs this faster, with the same ε.", flush=True)

    return after_round


def _fills_the_cores(clients: SimulatedClients) -> bool:
    """Whether a cohort is large enough to gain from a process for each core."""
    cohort = clients.recipe.plan.sampler.per_round
    is_enough = cohort >= _MOST_GAIN_FROM_THREADS or 2 * cohort > max(cores(), 2)
    return is_enough and clients.recipe.network.device.type == "cpu"


def _with_data_on_the_device(clients: SimulatedClients) -> SimulatedClients:
    """Move the data to the GPU if it fits well. Otherwise it goes there batch by batch."""
    network, examples = clients.recipe.network, clients.examples
    if network.device.type != "cuda" or not isinstance(examples, Examples):
        return clients
    free, _ = torch.cuda.mem_get_info()
    fits = 4 * examples.inputs.numel() * network.dtype.itemsize < free
    return replace(clients, examples=network.on_device(examples)) if fits else clients


def _needs_single_clients(plan: PrivacyPlan) -> bool:
    """DP-SGD is vectorised over a client's examples already, and Skellam rounds each update."""
    return plan.mechanism.clips_examples or plan.adds_skellam


def _can_batch(clients: SimulatedClients) -> bool:
    if _needs_single_clients(clients.recipe.plan):
        return False
    try:
        # Its dropout has other masks than a client alone, which is safe where both are secret.
        _trainer(clients, made_up=True)
    except InputError:
        return False
    return True


def _trainer(clients: SimulatedClients, **options: bool) -> Trainer:
    recipe = clients.recipe
    if recipe.personal:
        raise cannot_batch("each client has personal layers")
    if not trains_plainly(recipe.algorithm) or not sums(recipe.algorithm):
        raise cannot_batch("its algorithm has its own training, or needs each client's reply")
    return choose_trainer(recipe.network, clients.examples, recipe.config.train, **options)
