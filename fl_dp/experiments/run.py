"""`fl_dp.run`: config in, result out."""

import logging
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fl_dp.base.config.compose import Overrides, config_and_folder, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, check_working_directory, naming_lack_of_memory
from fl_dp.base.signals import dying_of_sigterm, stoppable
from fl_dp.experiments.conclusions import check_can_evaluate
from fl_dp.experiments.loop import OnRound, Run, check_room
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.engines.base import Engine, SimulatedClients
from fl_dp.federation.engines.choice import advice_on_speed, open_engine
from fl_dp.federation.engines.workers import check_not_in_worker
from fl_dp.privacy.cohorts import Sampler
from fl_dp.privacy.noise import Noise
from fl_dp.results.folder import Row, claimed
from fl_dp.results.outcome import Result
from fl_dp.results.resume import resumed_config
from fl_dp.training.algorithms import Algorithm
from fl_dp.training.tasks.base import Loss, Task


def run(
    overrides: Overrides = (),
    *,
    model: nn.Module | None = None,
    train_data: Any = None,
    test_data: Any = None,
    loss: Loss | None = None,
    task: Task | None = None,
    algorithm: Algorithm | None = None,
    noise: Noise | None = None,
    sampler: Sampler | None = None,
    on_round: OnRound | None = None,
) -> Result:
    """Train one model, write its run folder, and return its result.

    Each object that you give takes the place of its config group. Hydra's state, the global random
    generators, torch's settings and signal handlers are restored afterwards. Unless you handle
    SIGTERM yourself, it ends the process only once the result is written.

    Args:
        overrides: Those of the `fl-dp` command, as a list or one string, such as
            `"rounds=10 dp.target_epsilon=3"`. With `resume=FOLDER`, give the same objects again.
        model: A `torch.nn.Module` with the starting weights. It is copied, and not changed.
        train_data: A `Dataset` to divide among clients, or one for each client, in a list or in a
            mapping from client id.
        test_data: Held-out examples, in any form that `train_data` takes. Without them, a part of
            `train_data` is held out.
        loss: `loss(outputs, labels)` returns a batch's mean, in place of a built-in task's loss.
        task: An instance of your subclass of `Task`, which makes batches, the loss and the scores.
        algorithm: An instance of your subclass of `Algorithm`, for local training and the server's
            step.
        noise: An instance of your subclass of `Noise`. The ε then rests on the loss that it states.
        sampler: An instance of your subclass of `Sampler`, which chooses each round's clients.
        on_round: Called after each round with its row of `metrics.csv`, as a dict.

    Returns:
        A `Result`, with the `folder`, the model's `state_dict`, the `metrics` of each round, and
        each key of `result.json` as an attribute, such as `scores` and `privacy`.

    Raises:
        ValueError: A setting, the data or an object is not valid. Nothing has been trained.
        RuntimeError: The run failed later. Its folder has the result of the last whole round.
    """
    for name, function in (("loss", loss), ("on_round", on_round)):
        if function is not None and not callable(function):
            raise InputError(f"{name}={function!r} is not valid. It must be a function.")
    with isolated():
        check_working_directory()
        overrides = override_list(overrides)
        config, folder = config_and_folder(overrides)
        given = Given(model, train_data, test_data, loss, task, algorithm, noise, sampler)
        with dying_of_sigterm(), stoppable():
            return execute(config, overrides, folder, given, on_round)


@naming_lack_of_memory()
def execute(
    config: Config,
    overrides: Asked | Sequence[str],
    folder: Path,
    given: Given | None = None,
    on_round: OnRound | None = None,
    engine: Callable[[SimulatedClients], AbstractContextManager[Engine]] = open_engine,
) -> Result:
    """Run `config`, which was composed from `overrides`. A resumed run keeps its own folder."""
    check_not_in_worker()
    asked = overrides if isinstance(overrides, Asked) else Asked(overrides)
    config = resumed_config(config, asked.overrides)
    folder = Path(config.resume or folder).absolute()
    setup = prepare(config, given, asked)
    # `Run` checks too, but by then a refusal would leave a folder behind.
    check_room(setup.recipe, folder)
    if setup.recipe.config.evaluate.epsilon:
        check_can_evaluate(setup.recipe.plan, setup.data)
    # The first ε loads libraries. An interruption there would leave them unfit to write a result.
    setup.recipe.plan.planned().as_json()
    unopened_engine = engine(setup.clients)
    advise = advice_on_speed(setup.clients)

    def after_round(row: Row) -> None:
        if engine is open_engine:
            advise(row["seconds"], row["round"])
        if on_round is not None:
            on_round(row)

    if config.engine == "auto":
        print(f"engine=auto chose {setup.recipe.config.engine}.", flush=True)
    with claimed(folder, resuming=config.resume is not None):
        return Run(setup, folder).train(unopened_engine, after_round)


@contextmanager
def isolated() -> Iterator[None]:
    """Turn gradients on, and restore the caller's generators, settings and logging afterwards."""
    # Asking for a GPU's generator would start CUDA for a run that may not need it.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.enter_context(torch.random.fork_rng(devices=gpus))
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        restore.callback(sys.path.__setitem__, slice(None), list(sys.path))
        restore.enter_context(_keeping_logging())
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        yield


@contextmanager
def _keeping_logging() -> Iterator[None]:
    # A library that is first imported inside keeps the level that it gives its own logger.
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
    # dp-accounting logs through absl, which gives the root a handler if it has none.
    handlers = list(logging.root.handlers)
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        for logger, level in levels.items():
            if logger.level != level:
                logger.setLevel(level)
