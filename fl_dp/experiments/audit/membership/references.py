"""Reference models, and a model's loss on each candidate's rows."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.data.examples import AnyExamples, Examples, opened
from fl_dp.data.splits import Mask
from fl_dp.experiments.audit.membership.candidates import Candidates
from fl_dp.experiments.unsaved import trained_model
from fl_dp.training.layout import Arrays
from fl_dp.training.network import Network
from fl_dp.training.outputs import is_plain
from fl_dp.training.tasks.supervised import Supervised

_BATCH = 500


def inclusions(pairs: int, references: int, generator: np.random.Generator) -> Mask:
    """Say, with a row for each model, which candidates it trains on. Each is in half of them.

    The coins know nothing of who was a member, so the models treat both sides alike.
    """
    halves = np.tile(np.arange(references)[:, None] < references // 2, pairs)
    members = generator.permuted(halves, axis=0)
    return np.hstack([members, ~members])


def reference_model(candidates: Candidates, included: Mask, rounds: int, seed: int) -> Arrays:
    """Train as the run did, from its starting weights, with noise that follows from `seed`."""
    setup = candidates.setup_with(included)
    config, plan = setup.recipe.config, setup.recipe.plan
    # No reference model leaves this process, so its noise need not be secret. It must not be the
    # run's own, which the attack would then cancel.
    plan = replace(
        plan,
        dp=replace(plan.dp, secure_rng=False),
        noise_seed=seed,
        queries=tuple(query for query in plan.queries if query.purpose != "evaluation"),
    )
    # A test set that is read lazily makes the whole pool so.
    is_lazy = not (isinstance(pool := candidates.pool, Examples) or pool.are_listed)
    if config.engine == "flower" or (config.engine == "batched" and is_lazy):
        config = replace(config, engine="inprocess")
    recipe = replace(setup.recipe, config=config, plan=plan)
    return trained_model(replace(setup, recipe=recipe), rounds)


@torch.no_grad()
def losses_of(network: Network, model: Arrays, examples: AnyExamples) -> NDArray[np.float64]:
    """Return each example's own loss, in which no neighbour in a batch has a say."""
    network.in_round(None)
    network.load(model, training=network.loss_needs_training)
    network.expect(1)
    task, readable, losses = network.task, opened(examples), np.empty(len(examples))
    find, size = network.loss, 1
    if is_plain(network) and isinstance(examples, Examples) and isinstance(task, Supervised):
        find, size = partial(task.example_losses, network.module), _BATCH
    try:
        with network.seeded(0), network.arithmetic():
            for start in range(0, len(examples), size):
                rows = slice(start, start + size)
                losses[rows] = find(network.batch(readable[rows])).double().cpu().numpy()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            "The attack needs each example's own loss, and a batch of one failed with "
            f"{cause_of(error)}"
        ) from error
    return losses
