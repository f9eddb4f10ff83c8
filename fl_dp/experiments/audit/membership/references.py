"""Reference models, and how well a model fits each candidate's rows."""

from dataclasses import replace

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.data.examples import AnyExamples, opened
from fl_dp.data.splits import Mask
from fl_dp.experiments.audit.membership.candidates import Candidates
from fl_dp.experiments.unsaved import trained_model
from fl_dp.training.layout import Arrays
from fl_dp.training.network import Network
from fl_dp.training.outputs import outcome_of, scored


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
    if config.engine == "flower":
        config = replace(config, engine="inprocess")
    recipe = replace(setup.recipe, config=config, plan=plan)
    return trained_model(replace(setup, recipe=recipe), rounds)


def fit_of(network: Network, model: Arrays, examples: AnyExamples) -> NDArray[np.float64]:
    """Return a figure for each example that rises as `model` fits it better, or NaN.

    It is the logit of the true class's chance (Carlini et al. 2022). For any other task it is the
    normal score of the loss's rank, which suits a loss of any scale or skew.
    """
    network.in_round(None)
    if outcome_of(network) in ("two_classes", "classes"):
        return _margins(network, model, examples)
    losses = _losses(network, model, examples)
    ranks = scipy.stats.rankdata(-losses, nan_policy="omit")
    return np.asarray(scipy.special.ndtri(ranks / (np.isfinite(ranks).sum() + 1)))


def _margins(network: Network, model: Arrays, examples: AnyExamples) -> NDArray[np.float64]:
    found = scored(network, model, examples)
    logits, labels = found.inputs, found.targets.reshape(len(found), -1)
    # A label may be a chance for each class.
    true = (labels.argmax(dim=1) if labels.shape[1] > 1 else labels[:, 0].long())[:, None]
    others = logits.scatter(1, true, -torch.inf).logsumexp(dim=1)
    return np.asarray((logits.gather(1, true)[:, 0] - others).numpy())


@torch.no_grad()
def _losses(network: Network, model: Arrays, examples: AnyExamples) -> NDArray[np.float64]:
    """Take each example alone, so that no neighbour in a batch has a say."""
    network.load(model, training=network.loss_needs_training)
    network.expect(1)
    readable, losses = opened(examples), np.empty(len(examples))
    try:
        with network.seeded(0):
            for row in range(len(examples)):
                losses[row] = float(network.loss(network.batch(readable[row : row + 1])))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The attack needs each example's own loss, and a batch of one failed with "
            f"{cause_of(error)}"
        ) from error
    return losses
