"""A random search for the clipping norm and the rates. Only the best trial is kept."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import BudgetConfig, Config
from fl_dp.base.errors import InputError, Overflowed, RunError
from fl_dp.experiments.preparation import Setup, prepare
from fl_dp.experiments.unsaved import trained_model
from fl_dp.federation.recipe import Recipe
from fl_dp.privacy.accounting import Search
from fl_dp.privacy.choices import mechanism_of
from fl_dp.results.scores import DIRECTIONS, first_known, headline_first
from fl_dp.training.evaluation import evaluate

_VALIDATION = 0.2
Settings = dict[str, float]


@dataclass(frozen=True)
class Best:
    settings: Settings
    objective: str
    score: float


def prepare_search(config: Config, asked: Asked | None = None) -> Setup:
    """Divide the data once for all trials, so that a client is the same unit in each."""
    if config.resume is not None:
        raise InputError("A search starts its own runs. Leave resume out.")
    if config.budget != BudgetConfig():
        raise InputError(
            "budget.* would start afresh in each trial, and so cap nothing. Leave it out, and set "
            "dp.target_epsilon for one run."
        )
    if config.is_glm:
        raise InputError("model=glm has no rate or bound to tune. Run it as it is.")
    if not config.rounds:
        raise InputError("With rounds=0 there is nothing to tune. Raise it.")
    validation = config.data.validation or _VALIDATION
    setup = prepare(replace(config, data=replace(config.data, validation=validation)), asked=asked)
    if setup.recipe.has_personal_models:
        raise InputError(
            "A search goes by the global model's score, and personal.* or the algorithm gives "
            "these clients models of their own. Sweep with -m, which goes by those."
        )
    return setup


def validates_on_public_data(setup: Setup) -> bool:
    """Whether no protected unit is scored. Scores have no noise, so only then does an ε hold."""
    config = setup.recipe.config
    within_clients = setup.data.owners is not None and config.data.split == "rows"
    scores_a_client = within_clients and not mechanism_of(config.dp).clips_examples
    return not (config.data.is_users or scores_a_client)


def best_trial(setup: Setup, search: Search, direction: int | None = None) -> Best:
    """Run the trials and return the best. A user's own score needs a `direction`: 1 maximises."""
    config, plan = setup.recipe.config, setup.recipe.plan
    objective = config.objective or _default_objective(setup)
    sign = direction or DIRECTIONS.get(objective)
    if sign is None:
        raise InputError(
            f"Say whether more {objective} is better: --direction maximize or minimize."
        )
    best = None
    for trial in range(search.trials(plan.stream("trials", 0, 0))):
        draws = plan.stream("trial", trial, 0).uniform(5)
        settings, seed = (
            candidate(config, draws[:3]),
            int(draws[3] * 2**32) << 32 | int(draws[4] * 2**32),
        )
        score = _score(setup, _recipe(setup.recipe, settings, seed), objective)
        if score is not None and (best is None or sign * score > sign * best.score):
            best = Best(settings, objective, score)
    if best is None:
        raise RunError(f"No trial ended with a finite {objective}. Try one run, to see why.")
    # A run that is given server.lr would choose these anew, and so differ from the best trial.
    kept = {"server.momentum": config.server.momentum, "server.averaging": config.server.averaging}
    kept = kept if kept.keys() & config.left_open else {}
    return replace(best, settings=best.settings | kept)


def _default_objective(setup: Setup) -> str:
    """Return a run's headline, which follows from the classes of the validation set."""
    network, size = setup.recipe.network, setup.recipe.config.train.batch_size
    untrained = evaluate(network, network.initial, setup.data.held_out, size)
    return first_known(headline_first(untrained.scores, untrained.per_class, None))


def candidate(config: Config, draws: np.ndarray) -> Settings:
    """Turn three uniform draws into settings, in ranges that do not follow `config`'s own rates.

    What is clipped moves a model by the rate times the bound, so that product is what is drawn.
    """
    mechanism, train, server = mechanism_of(config.dp), config.train, config.server
    bound = _within(draws[0], *((1, 100) if mechanism.clips_weights else (0.03, 3)))
    if train.optimizer != "sgd":
        local = _within(draws[1], 1e-4, 3e-2)
    elif mechanism.clips_examples:
        local = _within(draws[1], 0.02, 5) * (1 - train.momentum) / bound
    else:
        local = _within(draws[1], 0.02, 2) * (1 - train.momentum)
    if server.optimizer == "adam":
        central = _within(draws[2], 1e-3, 1e-1)
    elif mechanism.private and not (mechanism.clips_examples or mechanism.clips_weights):
        scale = 1 if config.dp.adaptive.enabled else bound
        central = _within(draws[2], 0.2, 5) * (1 - server.momentum) / scale
    else:
        central = _within(draws[2], 0.3, 2) * (1 - server.momentum)
    found = {"dp.clipping_norm": bound} if mechanism.private else {}
    found |= {"train.lr": local, "server.lr": central}
    return {key: float(f"{value:.2g}") for key, value in found.items()}


def _within(draw: float, low: float, high: float) -> float:
    return low * math.pow(high / low, draw)


def _recipe(recipe: Recipe, settings: Settings, seed: int) -> Recipe:
    config = recipe.config
    bound = settings.get("dp.clipping_norm", config.dp.clipping_norm)
    config = replace(
        config,
        seed=seed,
        dp=replace(config.dp, clipping_norm=bound),
        train=replace(config.train, lr=settings["train.lr"]),
        server=replace(config.server, lr=settings["server.lr"]),
    )
    return replace(recipe, config=config, plan=recipe.plan.for_trial(bound, seed))


def _score(setup: Setup, recipe: Recipe, objective: str) -> float | None:
    """Score one trial, or None if it diverged. A client's failure has no noise, and ends all."""
    config, network = recipe.config, recipe.network
    try:
        model = trained_model(replace(setup, recipe=recipe), config.rounds)
    except Overflowed:
        return None
    held_out, size = setup.data.held_out, config.train.batch_size
    return evaluate(network, model, held_out, size).scores.get(objective)
