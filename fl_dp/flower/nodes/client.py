"""A node's client. Whatever the operator's code does with the data, the reply has its noise."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fl_dp.base.errors import RunError
from fl_dp.base.signals import raise_if_stopped
from fl_dp.data.examples import AnyExamples
from fl_dp.federation.client import Client
from fl_dp.federation.protocol import NO_EXAMPLES, WITHIN_BOUND, Reply, Request, Scalar, declined
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.release import Account, contained, release_or
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import noisy_gradient_sum, privatise
from fl_dp.privacy.randomness import Stream
from fl_dp.training.algorithms.base import ClientRound, fresh_copy, packed, trains_plainly, unpacked
from fl_dp.training.layout import Arrays
from fl_dp.training.local import Steps
from fl_dp.training.optimizer import LocalOptimizer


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


_log = logging.getLogger(__name__)


class NodeClient:
    """It replies with the released tensors and any extra values, and nothing frozen.

    `examples` may be a function that reads them, so that reading too cannot fail in sight.
    """

    def __init__(
        self,
        recipe: Recipe,
        examples: AnyExamples | Callable[[], AnyExamples],
        node: int,
        account: Account | None,
        state: bytes,
    ) -> None:
        self._recipe, self._node, self._account = recipe.for_client(node), node, account
        self._read = examples if callable(examples) else lambda: examples
        # What the algorithm keeps between rounds.
        self.state = state
        recipe.network.containing_faults = _as_exception

    def answer(self, arrays: Arrays, request: Request) -> Reply:
        plan, layout = self._recipe.plan, self._recipe.reply_layout
        count = len(self._read()) if plan.mechanism.sizes_are_public else 0
        if plan.mechanism.sizes_are_public and not count:
            return declined(NO_EXAMPLES)

        def release() -> Reply:
            standby = zero_round(self._recipe, arrays, request, self._node, count, self.state)
            reply, self.state = release_or(
                standby, lambda: self._trained(arrays, request, standby[0])
            )
            return self._released(reply)

        if self._account is None:
            return release()
        reply = self._account.pay_for(release, plan, request, arrays, count)
        # Older ledgers remember the whole model.
        return self._released(reply) if len(reply.arrays) == len(layout.names) else reply

    def _released(self, reply: Reply) -> Reply:
        return reply._replace(arrays=self._recipe.reply_layout.released_of(reply.arrays))

    def _trained(self, arrays: Arrays, request: Request, like: Reply) -> tuple[Reply, bytes]:
        seen = Diagnostics()
        client = Client(self._recipe, self._read(), self._node, diagnostics=seen, state=self.state)
        reply = client.answer(arrays, request)
        if seen.example_error:
            _log.warning("An example's gradient counted as zero: %s", seen.example_error)
        # A layer may have replaced a buffer with one of another precision or size.
        pairs = zip(reply.arrays, like.arrays, strict=True)
        same_form = [a.astype(b.dtype, copy=False).reshape(b.shape) for a, b in pairs]
        return reply._replace(arrays=same_form), client.state


@contextmanager
def _as_exception() -> Iterator[None]:
    """Around one example, so that an exit or a Rust library's panic costs only its gradient."""
    try:
        yield
    except Exception:
        raise
    except BaseException as error:
        raise_if_stopped()
        raise RunError(f"The code raised {error!r}.") from error
