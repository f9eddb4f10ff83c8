"""A trial for an algorithm that keeps one client's update where the next client's copy finds it."""

from functools import partial

import torch
from torch import Tensor

from fl_dp.algorithms.base import ClientRound, trains_plainly
from fl_dp.copying.surroundings import Surroundings
from fl_dp.copying.template import Template
from fl_dp.core.recipe import Recipe
from fl_dp.learning.passing import are_close, refuse
from fl_dp.learning.training import Steps

_STEPS, _TOLERANCE = 2, 1e-6


def check_algorithm(recipe: Recipe) -> None:
    """On made-up gradients. Under `dp_sgd` it sees only noised ones, and may keep them."""
    plan = recipe.plan
    if trains_plainly(recipe.algorithm) or not plan.private or plan.mechanism.clips_examples:
        return
    before = Surroundings(Template(recipe.algorithm, "The algorithm").code)
    first = _reply(recipe, 1)
    before.rewind()
    for scale in (4, -4):
        _reply(recipe, scale)
    if first is not None and not are_close(first, _reply(recipe, 1), _TOLERANCE):
        finding = "The same gradients gave two updates, so the algorithm"
        refuse(finding, "the algorithm, or in client.state", before, partial(_reply, recipe, 1))
    before.rewind()


def _reply(recipe: Recipe, scale: float) -> list[Tensor] | None:
    network, generator = recipe.network, torch.Generator().manual_seed(0)
    network.load(network.initial, training=True)
    gradients = (
        [scale * torch.randn(w.shape, generator=generator).to(w) for w in network.trainable]
        for _ in range(_STEPS)
    )
    steps, settings = Steps(_STEPS, gradients), recipe.config.train
    view = ClientRound(1, network, steps, settings, ({}, {}), lambda *parts: parts)
    try:
        with network.seeded(0), network.containing_faults():
            found = recipe.fresh_algorithm().train(view)
        return [part.detach().clone() for part in (found if isinstance(found, tuple) else [found])]
    except Exception:
        # A fault that matters shows in training, with its cause.
        return None
