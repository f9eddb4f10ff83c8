"""The Flower strategy: FedAvg under a privacy plan, with a server optimiser."""

import copy
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_dp.base.config.compose import Overrides
from fl_dp.base.config.schema import ServerConfig
from fl_dp.base.errors import InputError, Overflowed, RunError
from fl_dp.federation.flower_api import (
    ClientManager,
    ClientProxy,
    FedAvg,
    FitIns,
    FitRes,
    GetPropertiesIns,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from fl_dp.federation.protocol import (
    DECLINED,
    NO_EXAMPLES,
    SPENT_FOR_GOOD,
    WITHIN_BOUND,
    Reply,
    Request,
    declined,
)
from fl_dp.federation.unused_keys import config_of_objects
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.mechanism import Curator
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population
from fl_dp.privacy.spending import SpendingLog
from fl_dp.training.algorithms.base import Algorithm, sums
from fl_dp.training.algorithms.builtin import reply_layout, server_side_algorithm
from fl_dp.training.algorithms.server import ServerSide
from fl_dp.training.layout import Arrays, Layout
from fl_dp.training.network import Network

_log = logging.getLogger(__name__)


@dataclass
class Round:
    request: Request
    cohort: list[int]
    # Those of the cohort that have not answered yet.
    awaited: set[int]
    total: Tensor
    replied: list[int] = field(default_factory=list)
    weight: float = 0
    within_bound: float = 0
    aborted: bool = False
    forfeited: bool = False
    # Each update, only for a rule other than a sum.
    updates: list[Tensor] = field(default_factory=list)
    # The cohort, with those that have retired.
    scheduled: list[int] = field(default_factory=list)


class Aggregator:
    """Each round is `begin_round`, any replies, then `finish_round`."""

    def __init__(
        self,
        plan: PrivacyPlan,
        settings: ServerConfig,
        layout: Layout,
        initial: Arrays,
        algorithm: Algorithm | None = None,
        *,
        device: torch.device | None = None,
    ) -> None:
        self.plan = plan
        self.layout = layout
        self.run = uuid.uuid4().hex
        self.log = SpendingLog.empty(plan.sampler.population)
        self.round: Round | None = None
        self._algorithm = algorithm or Algorithm()
        if plan.summed and not sums(self._algorithm):
            raise RunError(
                "The plan's ε is for a sum, and this algorithm combines replies otherwise."
            )
        # The user's own server code is promised tensors on the CPU.
        is_built_in = type(self._algorithm) is Algorithm and plan.own_noise is None
        self._device = device if device and is_built_in else torch.device("cpu")
        self._server = ServerSide(self._algorithm, settings, layout, plan)
        self._reply_layout = reply_layout(self._algorithm, layout)
        self._curator = Curator(plan)
        self._averaging = settings.averaging
        self._retired: set[int] = set()
        self._last_round = 0
        self._stopped = False
        self.set_model(initial)
        self._average = self.weights.double()

    def set_model(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.weights = self.layout.flatten(arrays).to(self._device)
        # Arithmetic between two types would convert one of them for each reply.
        self._wide_weights = self.weights.double()

    def final_model(self) -> Arrays:
        """What is evaluated and saved: the global model, or its running average."""
        if not self._averaging:
            return self.arrays
        return self.layout.with_values(self.arrays, self._average.to(self.weights.dtype))

    @property
    def clipping_norm(self) -> float | None:
        return self._curator.clipper.bound if self.plan.private else None

    @property
    def open_round(self) -> Round:
        if self.round is None:
            raise RunError("No round is open: each is aggregated once, after configure_fit.")
        return self.round

    def begin_round(self, number: int) -> Round | None:
        """None when the budgets, or the target, allow no further round."""
        if number <= self._last_round:
            raise RunError(f"Round {number} was aggregated already, and is released only once.")
        plan = self.plan
        cohort = plan.sampler.cohort(number, plan.stream("cohort", 0, number))
        left = plan.sampler.population - len(self._retired)
        affordable = plan.covers_round(number) and plan.server_can_afford(self.log, cohort)
        # For good: Flower's servers go on to later rounds, which would leave a gap in the schedule.
        self._stopped = self._stopped or left < max(plan.min_replies, 1) or not affordable
        if self._stopped:
            return None
        if plan.distribution.stateful and number != self.log.aggregates + 1:
            raise RunError(
                f"Round {self.log.aggregates + 1} was skipped, which brings one client's rounds "
                "closer than correlated noise, such as that of dp.bands, allows. Aggregate every "
                "round, in order."
            )
        request = Request(number, self.run, plan.digest, self.clipping_norm, self._server.told)
        active = [c for c in cohort if c not in self._retired and plan.covers_release(self.log, c)]
        total = self.weights.new_zeros(sum(self._reply_layout.sizes), dtype=torch.float64)
        self.round = Round(request, active, set(active), total, scheduled=cohort)
        return self.round

    def receive(self, client: int, reply: Reply) -> None:
        """Sums depend on order in their last bits, so give replies in the order of the cohort."""
        if DECLINED in reply.metrics:
            self._answered([client])
            if reply.metrics[DECLINED] in (SPENT_FOR_GOOD, NO_EXAMPLES):
                self._retired.add(client)
            return
        update = self._update_in(reply)
        if update is None:
            _log.warning(
                "Client %d sent wrong shapes or non-finite values. It is left out.", client
            )
            self._answered([client])
            self.log.record_releases([client])
            return
        if self.plan.server_adds_noise:
            update, _ = self._curator.clipper.clip(update, spare=True)
        if not sums(self._algorithm):
            self.open_round.updates.append(update)
        # A private reply's weight is the plan's, whatever a client claims.
        planned = self.plan.reply_weight(client) if self._algorithm.weights_by_size else 1
        weight = planned if self.plan.private else max(reply.weight, 0)
        abstains = self.plan.zero_updates_abstain and not update.any()
        within_bound = 0.5 if abstains else reply.metrics.get(WITHIN_BOUND) is True
        self.receive_sum([client], update if weight == 1 else update * weight, weight, within_bound)

    def receive_sum(
        self, clients: Sequence[int], total: Tensor, weight: float, within_bound: float = 0
    ) -> None:
        """The weighted sum of several clients' updates, already clipped as the plan says."""
        current = self._answered(clients)
        current.total += total.to(self._device)
        current.replied += clients
        current.weight += weight
        current.within_bound += within_bound

    def charge_unanswered(self, client: int) -> None:
        """For a release that did not arrive, but that the server may have seen or may yet see."""
        self.log.record_releases([client])

    def charge_unmasked(self, clients: Sequence[int]) -> None:
        """For a sum that is of no use to the round, but that the server could have opened."""
        self.log.record_aggregate(clients, len(clients))

    def log_with_open_round(self) -> SpendingLog:
        """A copy with the releases of an open round, which the server may have seen already."""
        log = copy.deepcopy(self.log)
        if self.round is not None and not self.plan.server_adds_noise:
            log.record_releases(self.round.cohort)
        return log

    def start_after(self, rounds: int) -> None:
        """Number the rounds of a new run from `rounds` + 1, so that its draws are other ones."""
        if self._last_round:
            raise RunError("Only a run that has not begun can start at a later round.")
        if self.plan.distribution.stateful:
            # It allows no skipped round. Its state is empty here, so none is.
            self.log.aggregates = rounds

    def finish_round(self) -> Round:
        current, plan = self._close(), self.plan
        number, replies = current.request.round, len(current.replied)
        self.log.record_releases(current.replied)
        if plan.server_adds_noise:
            mean = self._curator.noised_mean(current.total, number)
            self._curator.adapt(current.within_bound, replies, number)
        elif replies >= plan.min_replies and current.weight:
            mean = (
                self._server.combined(current.updates)
                if current.updates
                else current.total / current.weight
            )
        else:
            current.aborted = True
            return current
        self.log.record_aggregate(current.replied, replies)
        # Under central trust the number of replies is private.
        counted = plan.sampler.per_round if plan.server_adds_noise else replies
        bound = current.request.clipping_norm or plan.clipper.bound
        noise = (
            0.0 if plan.mechanism.clips_examples else plan.sum_noise_std(replies, bound) / counted
        )
        share = counted / plan.sampler.population
        weights = self._server.step(self.weights, mean, number, share, bound, noise)
        if not weights.isfinite().all():
            raise Overflowed(
                f"The global model overflowed in round {number}. Lower the noise or server.lr."
            )
        self.set_model(self.layout.with_values(self.arrays, weights))
        if self._averaging:
            newest = (1 - self._averaging) / (1 - self._averaging**self.log.aggregates)
            self._average = self._average.lerp(weights.double(), newest)
        return current

    def forfeit_round(self) -> None:
        """End a round whose outcome is lost, as if the server had seen all that it could have."""
        current = self._close()
        current.forfeited = True
        if self.plan.server_adds_noise:
            return
        exposed = [*current.replied, *current.awaited]
        self.log.record_releases(exposed)
        if self.plan.trust.needs_secure_sum and len(exposed) >= self.plan.min_replies:
            self.log.record_aggregate(exposed, self.plan.min_replies)

    def state(self) -> dict[str, Any]:
        """All that a run needs to go on. It holds secrets: who took part, and past noise."""
        fitted = getattr(self.plan.distribution, "fitted", ())
        return {
            "run": self.run,
            "last_round": self._last_round,
            "model": self.layout.state_dict(self.arrays),
            "average": self._average if self._averaging else None,
            **self._server.state(),
            "curator": self._curator.state(),
            "releases": torch.tensor(self.log.releases),
            "shares": torch.tensor(self.log.inverse_replies),
            "aggregates": self.log.aggregates,
            "retired": sorted(self._retired),
            **({"fitted_strategy": list(fitted)} if fitted else {}),
            **({"client_noises": torch.tensor(own.noises)} if (own := self.plan.by_client) else {}),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.run, self._last_round, self.round = state["run"], state["last_round"], None
        self.set_model([state["model"][name].numpy() for name in self.layout.names])
        if self._averaging:
            self._average = state["average"].to(self._device)
        self._server.restore(state)
        self._curator.restore(state["curator"])
        self.log = SpendingLog(
            state["releases"].numpy(), state["shares"].numpy(), state["aggregates"]
        )
        self._retired, self._stopped = set(state["retired"]), False

    def _update_in(self, reply: Reply) -> Tensor | None:
        if not self._reply_layout.fits(reply.arrays):
            return None
        values = self._reply_layout.flatten(reply.arrays)
        if not np.isfinite(values.numpy()).all():
            return None
        update = values.to(self._device).double()
        update[: len(self.weights)].sub_(self._wide_weights)
        return update

    def _answered(self, clients: Sequence[int]) -> Round:
        current = self.open_round
        if not current.awaited.issuperset(clients):
            raise RunError(f"Clients {list(clients)} were not asked, or have answered already.")
        current.awaited.difference_update(clients)
        return current

    def _close(self) -> Round:
        current, self.round = self.open_round, None
        self._last_round = current.request.round
        return current


class PrivateFedAvg(Aggregator, FedAvg):
    """Asks the plan's cohorts, weights private replies equally, and keeps the account.

    Engines feed it reply by reply, as an `Aggregator`. Flower's own servers call the methods
    here, which do the same. Build one with `from_overrides`.
    """

    def __init__(
        self,
        plan: PrivacyPlan,
        settings: ServerConfig,
        layout: Layout,
        initial: Arrays,
        algorithm: Algorithm | None = None,
    ) -> None:
        # Clients are never asked to evaluate: their results would carry no noise.
        FedAvg.__init__(self, fraction_evaluate=0.0)
        Aggregator.__init__(self, plan, settings, layout, initial, algorithm)
        self._client_ids: dict[str, int] = {}

    @classmethod
    def from_overrides(
        cls, overrides: Overrides = (), *, model: nn.Module, client_sizes: Sequence[int] = ()
    ) -> "PrivateFedAvg":
        """A strategy for clients built from the same overrides, which must set `clients.count`.

        `dp_sgd` also needs `client_sizes`: how many examples each client holds.
        """
        config = standalone_config(config_of_objects(overrides))
        count = config.clients.count
        if count is None:
            raise InputError("clients.count is missing. Set it to the number of clients.")
        if trust_of(config.dp).needs_secure_sum:
            raise InputError(
                "dp.trust=distributed holds only under secure aggregation, which a strategy cannot "
                "ensure by itself. Use fl_dp.run with engine=flower."
            )
        needs_sizes = mechanism_of(config.dp).sizes_are_public
        if needs_sizes and len(client_sizes) != count:
            raise InputError(
                f"dp=dp_sgd needs client_sizes, with an entry for all {count} clients."
            )
        algorithm = server_side_algorithm(config, "PrivateFedAvg")
        network = Network(model, config)
        sizes = client_sizes if needs_sizes else standalone_population(config, 0)
        plan = make_plan(config, network.layout.sizes, sizes, summed=sums(algorithm))
        return cls(plan, config.server, network.layout, network.initial, algorithm)

    @property
    def privacy(self) -> dict[str, dict[str, Any]]:
        """Both guarantees as spent so far, in the form of `result.json`."""
        return self.plan.spent(self.log).as_json()

    def __repr__(self) -> str:
        return f"PrivateFedAvg({self.plan.dp.mechanism}, {self.plan.dp.trust} trust)"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters(self.arrays)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        proxies = self._proxies(client_manager)
        if self.round is not None:
            self.forfeit_round()
        self.set_model(parameters_to_ndarrays(parameters))
        current = self.begin_round(server_round)
        if current is None:
            return []
        # Flower may rebuild a client for each message, and with it an empty in-memory ledger.
        for client in current.cohort:
            if not self.plan.client_can_afford(self.log, client):
                self.receive(client, declined(SPENT_FOR_GOOD))
        asked = [client for client in sorted(current.awaited) if client in proxies]
        if not asked and self.plan.server_adds_noise:
            # Flower skips a round with nobody to ask, but an empty one must still add its noise.
            asked = list(proxies)[:1]
        requests = {client: current.request.for_client(self.plan, client) for client in asked}
        return [(proxies[c], FitIns(parameters, requests[c].as_config())) for c in asked]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, dict[str, Scalar]]:
        replies = {self._client_ids[proxy.cid]: result for proxy, result in results}
        for client in self.open_round.cohort:
            if client in replies:
                result = replies[client]
                arrays = parameters_to_ndarrays(result.parameters)
                self.receive(client, Reply(arrays, result.num_examples, result.metrics))
        self.finish_round()
        return ndarrays_to_parameters(self.arrays), {}

    def _proxies(self, client_manager: ClientManager) -> dict[int, ClientProxy]:
        """The connected clients by id. Flower's own ids are random, so each is asked for its."""
        population = self.plan.sampler.population
        if not self._client_ids:
            client_manager.wait_for(population, timeout=86_400)
        proxies: dict[int, ClientProxy] = {}
        for proxy in list(client_manager.all().values()):
            if proxy.cid not in self._client_ids:
                self._client_ids[proxy.cid] = self._identify(proxy)
            if proxies.setdefault(self._client_ids[proxy.cid], proxy) is not proxy:
                raise RunError("Two clients have one client_id, so they would share their noise.")
        return proxies

    def _identify(self, proxy: ClientProxy) -> int:
        stated = proxy.get_properties(GetPropertiesIns({}), timeout=None, group_id=0).properties
        client, sizes = stated.get("client_id"), self.plan.client_sizes
        if not isinstance(client, int) or not 0 <= client < len(sizes):
            raise RunError(f"client_id={client!r} is not between 0 and clients.count - 1.")
        if self.plan.mechanism.sizes_are_public and stated.get("examples") != sizes[client]:
            raise RunError(f"Client {client} does not hold the examples that client_sizes says.")
        return client
