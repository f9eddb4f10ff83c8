"""The server's side of one round or one query: it takes results one by one, and keeps their sum."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.errors import RunError
from fl_dp.federation.protocol import (
    DECLINED,
    NO_EXAMPLES,
    SPENT_FOR_GOOD,
    WITHIN_BOUND,
    ClientResult,
    Reply,
    Result,
    SummedResult,
)
from fl_dp.federation.release import ReleaseSpec
from fl_dp.privacy.clipping import clip
from fl_dp.privacy.mechanism import Curator
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.privacy.secure_sum.primitives import Words, packed_bytes
from fl_dp.privacy.spending import SpendingLog
from fl_dp.training.algorithms import Algorithm, combines, encodes
from fl_dp.training.layout import is_finite
from fl_dp.training.server_step import as_received

_log = logging.getLogger(__name__)


class Round:
    """It alone records releases in `log`, from which the spent ε follows."""

    def __init__(
        self,
        spec: ReleaseSpec,
        log: SpendingLog,
        algorithm: Algorithm,
        start: Tensor,
        cohort: list[int],
        scheduled: list[int],
    ) -> None:
        """`start` is `spec.flat_start()` on the server's device, less an algorithm's extra values.

        `cohort` is asked, and `scheduled` also has those that have retired.
        """
        self.spec, self.plan, self.request = spec, spec.plan, spec.request
        self.cohort, self.scheduled, self.awaited = cohort, scheduled, set(cohort)
        self.replied: list[int] = []
        # Those that have declined for good.
        self.retired: set[int] = set()
        self.refusals: dict[int, str] = {}
        # In float64, since arithmetic between two types would convert one for each reply.
        self.start = start.double()
        self.total = self.start.new_zeros(sum(spec.layout.sizes))
        self.weight = self.within_bound = 0.0
        # Each update, only for a rule other than a sum.
        self.updates: list[Tensor] = []
        self.aborted = self.forfeited = False
        # The sum of the shares that came without masks. It wraps as a masked one would.
        self._shares: Words | None = None
        # How often the clients were asked, and what secure aggregation sent beside the vectors.
        self.sums, self.key_bytes = 1, np.zeros(2)
        self._encoded_bytes: list[int] = []
        self.began = time.perf_counter()
        self.log, self._algorithm = log, algorithm
        self._clipper = replace(self.plan.clipper, bound=spec.bound or self.plan.clipper.bound)

    def receive(self, result: Result) -> None:
        """Sums depend on order in their last bits, so give results in the order of the cohort."""
        match result:
            case SummedResult(clients, total, weight, within_bound):
                self._add(clients, total, weight, within_bound)
                self.key_bytes += result.key_bytes
                if exposed := result.exposed:
                    # No smaller sum opens.
                    replies = max(len(exposed), self.plan.min_replies)
                    self.log.record_aggregate(exposed, self.plan.honest(replies))
                    self.log.record_releases(sorted(set(exposed).difference(clients)))
            case ClientResult(client, None):
                self.log.record_releases([client])
            case ClientResult(client, Reply() as reply):
                self._receive_reply(client, reply)
            case _:
                raise TypeError(f"{type(result).__name__} is not the result of a client.")

    def close(self) -> None:
        """Record what the server has seen. With too few replies the round is `aborted`."""
        plan, replies = self.plan, len(self.replied)
        self.log.record_releases(self.replied)
        has_enough = replies >= plan.min_replies and self.weight
        self.aborted = not (plan.server_noises_rounds or has_enough)
        if not self.aborted:
            self.log.record_aggregate(self.replied, plan.honest(replies))
        if self._shares is not None and plan.encoding:
            self.total += torch.from_numpy(plan.encoding.values(self._shares)).to(self.total)

    def noised_total(self) -> Tensor:
        """The sum of a query or a step, once it is closed, with any noise of the server's."""
        if not self.plan.server_adds_noise:
            return self.total
        return Curator(self.plan).noised_sum(self.total, self.request.round)

    def traffic(self) -> tuple[float, float]:
        """The mean bytes from one client and to it: trained tensors or shares, state and keys."""
        plan, spec, size = self.plan, self.spec, len(self.total)
        sent = sum(array.nbytes for array in spec.layout.released_of(spec.unchanged))
        up = size * self.total.itemsize if plan.shares_steps else sent
        up = packed_bytes(size, plan.encoding.bits) if plan.encoding else up
        up = round(np.mean(self._encoded_bytes)) if self._encoded_bytes else up
        extras = sum(array.nbytes for array in spec.unchanged[len(spec.model) :])
        down = sent - extras + len(self.request.state)
        keys_up, keys_down = (self.key_bytes / max(len(self.cohort), 1)).tolist()
        return self.sums * up + keys_up, self.sums * down + keys_down

    def forfeit(self) -> None:
        """Record a round whose outcome is lost, as if the server had seen all it could have."""
        self.forfeited = True
        if self.plan.server_noises_rounds:
            return
        exposed = [*self.replied, *self.awaited]
        self.log.record_releases(exposed)
        if self.plan.trust.needs_secure_sum and len(exposed) >= self.plan.min_replies:
            self.log.record_aggregate(exposed, self.plan.sharers)

    def _receive_reply(self, client: int, reply: Reply) -> None:
        plan = self.plan
        if DECLINED in reply.metrics:
            self._answered([client])
            self.refusals[client] = str(reply.metrics[DECLINED])
            if reply.metrics[DECLINED] in (SPENT_FOR_GOOD, NO_EXAMPLES):
                self.retired.add(client)
            return
        if plan.encoding:
            (share,) = reply.arrays
            self._shares = share.copy() if self._shares is None else self._shares + share
            self._add([client], None, 1, 0)
            return
        update = self.update_in(reply)
        if update is None:
            _log.warning(
                "Client %d sent wrong shapes or non-finite values. It is left out.", client
            )
            self._answered([client])
            self.log.record_releases([client])
            return
        if plan.server_noises_rounds:
            update, _ = clip(self._clipper, update, spare=True)
        if encodes(self._algorithm):
            generator = seeded_generator(plan.sampler.seed, "encoding", client, self.request.round)
            update, count = as_received(self._algorithm, update, int(generator.integers(2**32)))
            self._encoded_bytes.append(count)
        if combines(self._algorithm):
            self.updates.append(update)
        # A private reply's weight is the plan's, whatever a client claims.
        planned = plan.reply_weight(client) if self._algorithm.weights_by_size else 1
        weight = planned if plan.private else max(reply.weight, 0)
        abstains = plan.zero_updates_abstain and not update.any()
        within_bound = 0.5 if abstains else reply.metrics.get(WITHIN_BOUND) is True
        self._add([client], update if weight == 1 else update * weight, weight, within_bound)

    def update_in(self, reply: Reply) -> Tensor | None:
        """What `reply` adds to the start, or None if it has wrong shapes or non-finite values."""
        if not self.spec.layout.fits(reply.arrays):
            return None
        update = self.spec.layout.flatten(reply.arrays, np.float64).to(self.start.device)
        if not is_finite(update):
            return None
        update[: len(self.start)].sub_(self.start)
        return update

    def _add(
        self, clients: Sequence[int], total: Tensor | None, weight: float, within: float
    ) -> None:
        self._answered(clients)
        if total is not None:
            self.total += total.to(self.total.device)
        self.replied += clients
        self.weight += weight
        self.within_bound += within

    def _answered(self, clients: Sequence[int]) -> None:
        if not self.awaited.issuperset(clients):
            raise RunError(f"Clients {list(clients)} were not asked, or have answered already.")
        self.awaited.difference_update(clients)
