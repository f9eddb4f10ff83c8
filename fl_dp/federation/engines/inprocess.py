"""`engine=inprocess`: the clients take turns in this process."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise, repeat

import torch

from fl_dp.base.machine import threads
from fl_dp.federation.client import RoundCache
from fl_dp.federation.engines.base import ClientStates, Results, SimulatedClients
from fl_dp.federation.protocol import ClientResult
from fl_dp.federation.round import Round
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.randomness import NormalsAhead, SecureStream, SecureStreamAhead, Stream
from fl_dp.training.kernels import quick_pooling
from fl_dp.training.local import TINY_STEP, weights_used

# Several clients' secret noise is drawn at once, since each draw holds up training for a moment.
_VALUES_AHEAD, _MOST_DRAWS_AHEAD = 2**21, 32


@dataclass
class InProcessEngine:
    clients: SimulatedClients
    masks_shares: bool = False
    # It starts its thread when it is first used.
    _helper: ThreadPoolExecutor = field(init=False, default_factory=lambda: ThreadPoolExecutor(1))

    def close(self) -> None:
        self._helper.shutdown(cancel_futures=True)

    def results(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        request, arrays, available = current.request, current.spec.model, torch.get_num_threads()
        if request.query is not None or request.step is not None:
            with quick_pooling(self.clients.recipe.network):
                for client in present:
                    reply = self.clients.fit(client, arrays, request, client_states, diagnostics)
                    yield ClientResult(client, reply)
            return
        with threads(1), quick_pooling(self.clients.recipe.network):
            shared = RoundCache.of(self.clients.recipe, current)
            noises = self._noises(present, request.round) if available > 1 else repeat(None)
            # In pairs, so that the next client's draw is always under way.
            for client, (noise, _) in zip(present, pairwise(chain(noises, [None])), strict=False):
                count = 1 if self._steps_are_tiny(client) else available
                if count != torch.get_num_threads():
                    torch.set_num_threads(count)
                cache = replace(shared, noise=noise)
                reply = self.clients.fit(client, arrays, request, client_states, diagnostics, cache)
                yield ClientResult(client, reply)

    def _noises(self, present: list[int], number: int) -> Iterator[Stream | None]:
        """Begin to draw each client's noise on an idle core, if its training leaves one."""
        recipe = self.clients.recipe
        size, by_example = sum(recipe.plan.clipper.sizes), recipe.plan.mechanism.clips_examples
        is_normal = recipe.plan.own_noise is None and recipe.plan.distribution.standard_normal
        suits, on_gpu = is_normal and not recipe.plan.skellam, recipe.network.device.type != "cpu"
        for client in present:
            plan = recipe.plan.for_client(client)
            if not (suits and plan.client_noise and (on_gpu or self._steps_are_tiny(client))):
                yield None
            elif isinstance(stream := plan.stream("noise", client, number), SecureStream):
                yield self._secret_noise
            else:
                # DP-SGD's seeded noise follows its batches in one stream, and a GPU draws its own.
                yield None if by_example or on_gpu else NormalsAhead(stream, size, self._helper)

    @cached_property
    def _secret_noise(self) -> SecureStreamAhead:
        """It serves all rounds, so that none waits for its first draw."""
        size = sum(self.clients.recipe.plan.clipper.sizes)
        draws = max(1, min(_VALUES_AHEAD // size, _MOST_DRAWS_AHEAD))
        return SecureStreamAhead(self._helper, draws * size)

    def _steps_are_tiny(self, client: int) -> bool:
        """Whether threads would cost a client more than they save.

        Threads change the rounding, so the answer follows from this client's size alone.
        """
        size, batch = (
            len(self.clients.partition[client]),
            self.clients.recipe.config.train.batch_size,
        )
        return min(batch, size) * self._weights < TINY_STEP

    @cached_property
    def _weights(self) -> int:
        return weights_used(self.clients.recipe.network)
