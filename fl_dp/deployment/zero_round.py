"""The reply of a node whose examples add nothing. It needs no data, and never runs the model."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fl_dp.algorithms.base import ClientRound, fresh_copy, trains_plainly
from fl_dp.algorithms.state import packed, unpacked
from fl_dp.core.protocol import WITHIN_BOUND, Reply, Request, Scalar
from fl_dp.core.recipe import Recipe
from fl_dp.core.standby import contained
from fl_dp.learning.layout import Arrays
from fl_dp.learning.optimizer import LocalOptimizer
from fl_dp.learning.training import Steps
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import noisy_gradient_sum, privatise
from fl_dp.privacy.randomness import Stream


def zero_round(
    recipe: Recipe, arrays: Arrays, request: Request, node: int, examples: int, state: bytes
) -> tuple[Reply, bytes]:
    """The reply, and the algorithm's next state. Only `dp_sgd` uses the number of `examples`."""
    plan, layout, network = recipe.plan, recipe.reply_layout, recipe.network
    unchanged = recipe.unchanged_reply(arrays)
    start = layout.flatten(unchanged).to(network.device, network.dtype)
    stream = plan.stream("noise", node, request.round)
    metrics: dict[str, Scalar] = {}
    if plan.mechanism.clips_examples:
        weights, state = _after_noise_steps(recipe, start, request, examples, state, stream)
    else:
        bound = request.clipping_norm if plan.dp.adaptive.enabled else None
        release = privatise(plan, start, start, stream, bound)
        weights = release.weights
        if plan.dp.adaptive.enabled:
            metrics[WITHIN_BOUND] = bool(release.clipped.within_bound)
    return Reply(layout.with_values(unchanged, weights), 1, metrics), state


def _after_noise_steps(
    recipe: Recipe, start: Tensor, request: Request, examples: int, state: bytes, stream: Stream
) -> tuple[Tensor, bytes]:
    """All of DP-SGD's steps, through the same algorithm and optimiser, with zero gradients."""
    network, settings = recipe.network, recipe.config.train
    size = len(start) - recipe.extra_size
    if not trains_plainly(recipe.algorithm):
        with contained("The algorithm fails on noise alone, so a failed round takes plain steps."):
            # It needs only the weights of a network.
            bare: Any = SimpleNamespace(trainable=network.layout.split(start[:size].clone()))
            states = unpacked(state, start.device), unpacked(request.state, start.device)
            steps = _noise_steps(recipe, examples, stream)
            view = ClientRound(request.round, bare, steps, settings, states, lambda *both: both)
            with network.seeded(int(stream.uniform(1)[0] * 2**32)):
                returned = fresh_copy(recipe.algorithm).train(view)
            parts = returned if isinstance(returned, tuple) else (returned,)
            weights = start + torch.cat(parts).detach().to(start).view_as(start)
            finite = weights.isfinite().all()
            return weights, packed(view.state, even_if_empty=bool(state)) if finite else state
    weights, steps = start.clone(), _noise_steps(recipe, examples, stream)
    optimizer = LocalOptimizer(network.layout.split(weights[:size]), settings, steps.total)
    for gradients in steps.gradients:
        optimizer.step(gradients)
    return weights, state


def _noise_steps(recipe: Recipe, examples: int, stream: Stream) -> Steps:
    plan, network = recipe.plan, recipe.network
    rate, steps = plan.example_sampling(examples)

    def gradients() -> Iterator[Sequence[Tensor]]:
        for _ in range(steps):
            total = noisy_gradient_sum(plan, (), stream, network.device, Diagnostics())
            yield network.layout.gradients_in((total / (rate * examples)).to(network.dtype))

    return Steps(steps, gradients())
