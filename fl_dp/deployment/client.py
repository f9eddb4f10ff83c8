"""A node's client. Whatever the operator's code does with the data, the reply has its noise."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fl_dp.core.account import Account
from fl_dp.core.client import Client
from fl_dp.core.protocol import NO_EXAMPLES, Reply, Request, declined
from fl_dp.core.recipe import Recipe
from fl_dp.core.standby import release_or
from fl_dp.data.examples import AnyExamples
from fl_dp.deployment.zero_round import zero_round
from fl_dp.errors import RunError
from fl_dp.learning.layout import Arrays
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.signals import raise_if_stopped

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
