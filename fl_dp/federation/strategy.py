"""`PrivateFedAvg`, the server of every run: it asks cohorts, averages and keeps the account."""

import copy
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from fl_dp.base.config.compose import Overrides
from fl_dp.base.config.schema import ServerConfig
from fl_dp.base.errors import InputError, Overflowed, RunError, cause_of, warn
from fl_dp.base.machine import threads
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
    SPENT_FOR_GOOD,
    ClientResult,
    Reply,
    Request,
    Result,
    SummedResult,
    declined,
)
from fl_dp.federation.recipe import release_spec
from fl_dp.federation.round import Round
from fl_dp.federation.unused_keys import config_of_objects
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.mechanism import Curator
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population
from fl_dp.privacy.spending import SpendingLog
from fl_dp.training.algorithms import (
    Algorithm,
    reply_layout,
    server_side_algorithm,
    sums,
)
from fl_dp.training.layout import Arrays, Layout, is_finite
from fl_dp.training.preparation import network_without_data
from fl_dp.training.server_step import ServerSide

_SMALL_MODEL = 2**20


class PrivateFedAvg(FedAvg):
    """A Flower strategy: FedAvg under a privacy plan, with a server optimiser.

    It asks the plan's cohorts, weights private replies equally, adds any central noise, and keeps
    the account, which `privacy` gives. Build one with `from_overrides`.

    A round opens with `configure_fit` under Flower's servers, or with `begin_round` under fl-dp's
    engines, and ends with `aggregate_fit`.
    """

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
        # Clients are never asked to evaluate: their results would carry no noise.
        super().__init__(fraction_evaluate=0.0)
        self._client_ids: dict[str, int] = {}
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
        # A digest of each cohort that was drawn beforehand.
        self._cohorts = plan.sampler.drawn.digests if plan.sampler.drawn else ()
        self._last_round = 0
        self._stopped = False
        self.set_model(initial)
        self._average = self.weights.double()

    @classmethod
    def from_overrides(
        cls, overrides: Overrides = (), *, model: nn.Module, client_sizes: Sequence[int] = ()
    ) -> "PrivateFedAvg":
        """Build the strategy for `PrivateClient`s with the same overrides and model.

        Args:
            overrides: Those of the `fl-dp` command, as a list or one string. They must set
                `clients.count`.
            model: Gives the starting weights. It is copied, and not changed.
            client_sizes: How many examples each client holds. Only `dp=dp_sgd` needs them.

        Raises:
            ValueError: A setting is not valid, or its guarantee would not hold here.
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
        network = network_without_data(model, config)
        sizes = client_sizes if needs_sizes else standalone_population(config, 0)
        plan = make_plan(config, network.layout.sizes, sizes, summed=sums(algorithm))
        return cls(plan, config.server, network.layout, network.initial, algorithm)

    @property
    def privacy(self) -> dict[str, dict[str, Any]]:
        """Both guarantees as spent so far, in the form of `result.json`."""
        return self.plan.spent(self.log).as_json()

    def __repr__(self) -> str:
        return f"PrivateFedAvg({self.plan.dp.mechanism}, {self.plan.dp.trust} trust)"

    def set_model(self, arrays: Arrays) -> None:
        self.arrays = arrays
        # The final model as queries corrected it, until training goes on.
        self.recalibrated: Arrays | None = None
        # By purpose, what other queries told of it.
        self.conclusions: dict[str, Any] = {}
        self.weights = self.layout.flatten(arrays).to(self._device)

    def final_model(self) -> Arrays:
        """Return the arrays to evaluate and save: the global model, or its running average."""
        if self.recalibrated or not self._averaging:
            return self.recalibrated or self.arrays
        return self.layout.with_values(self.arrays, self._average.to(self.weights.dtype))

    @property
    def clipping_norm(self) -> float | None:
        return self._curator.clipper.bound if self.plan.private else None

    @property
    def open_round(self) -> Round:
        if self.round is None:
            raise RunError("No round is open: each is aggregated once, after configure_fit.")
        return self.round

    # Rounds

    def begin_round(self, number: int) -> Round | None:
        """Choose the cohort and open its round. None if the budgets or the target allow no more."""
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
        spec = release_spec(plan, request, self.arrays, self.layout, self._reply_layout)
        with self.few_threads():
            self.round = Round(spec, self.log, self._algorithm, self.weights, active, cohort)
        return self.round

    def aggregate_fit(
        self,
        server_round: int,
        results: Iterable[tuple[ClientProxy, FitRes]] | Iterable[Result],
        failures: Sequence[tuple[ClientProxy, FitRes] | BaseException] = (),
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Sum the results of the open round, and take the server's step.

        Args:
            server_round: The number of the open round.
            results: Flower's list of each client's proxy and result, or an engine's iterator. That
                is read one result at a time, so memory does not grow with the cohort.
            failures: Those that Flower met. They add nothing, and the first is warned of.

        Returns:
            The next global model, and no metrics. An engine reads the model from `arrays`, and
            gets None in its place.
        """
        current, flowers = self.open_round, []
        if failures:
            first = failures[0]
            cause = cause_of(first) if isinstance(first, BaseException) else first[1].status.message
            warn(f"{len(failures)} clients failed in round {server_round}. The first: {cause}")
        for result in results:
            if isinstance(result, ClientResult | SummedResult):
                current.receive(result)
            else:
                flowers.append(result)
        for result in self._in_order(flowers):
            current.receive(result)
        self._close().close()
        if not current.aborted:
            with self.few_threads():
                self._step(current)
        return ndarrays_to_parameters(self.arrays) if self._client_ids else None, {}

    def _step(self, ended: Round) -> None:
        plan, number, replies = self.plan, ended.request.round, len(ended.replied)
        if plan.server_noises_rounds:
            mean = self._curator.noised_mean(ended.total, number)
            self._curator.adapt(ended.within_bound, replies, number)
        elif ended.updates:
            mean = self._server.combined(ended.updates)
        else:
            mean = ended.total / ended.weight
        bound = ended.request.clipping_norm or plan.clipper.bound
        noise = plan.mean_noise_std(replies, bound)
        share = plan.divisor(replies) / plan.sampler.population
        weights = self._server.step(self.weights, mean, number, share, bound, noise)
        if not is_finite(weights):
            raise Overflowed(
                f"The global model overflowed in round {number}. Lower the noise or server.lr."
            )
        self.set_model(self.layout.with_values(self.arrays, weights))
        if self._averaging:
            newest = (1 - self._averaging) / (1 - self._averaging**self.log.aggregates)
            self._average = self._average.lerp(weights.double(), newest)

    def forfeit_round(self) -> None:
        """End a round whose outcome is lost, as if the server had seen all that it could have."""
        self._close().forfeit()

    def _close(self) -> Round:
        current, self.round = self.open_round, None
        self._retired |= current.retired
        self._last_round = current.request.round
        return current

    def few_threads(self) -> AbstractContextManager[None]:
        """Use one thread for a small model, since idle ones spin on cores that workers need."""
        return threads(1) if len(self.weights) < _SMALL_MODEL else nullcontext()

    def log_with_open_round(self) -> SpendingLog:
        """Copy the log, and add an open round's releases, which the server may have seen."""
        log = copy.deepcopy(self.log)
        if self.round is not None and not self.plan.server_noises_rounds:
            log.record_releases(self.round.cohort)
            if self.plan.trust.needs_secure_sum:
                log.record_aggregate(self.round.cohort, self.plan.sharers)
        return log

    def start_after(self, rounds: int) -> None:
        """Number the rounds of a new run from `rounds` + 1, so that its draws are other ones."""
        if self._last_round:
            raise RunError("Only a run that has not begun can start at a later round.")
        if self.plan.distribution.stateful:
            # It allows no skipped round. Its state is empty here, so none is.
            self.log.aggregates = rounds

    def charge_queries(self, count: int) -> range:
        """Charge the plan's queries up to `count`, and return the indices of those that are new."""
        indices = range(self.log.queries, count)
        self.log.queries += len(indices)
        return indices

    # Checkpoints

    def state(self) -> dict[str, Any]:
        """Return all that a run needs to go on. It holds secrets: who took part, and past noise."""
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
            "queries": self.log.queries,
            "recalibrated": self.recalibrated and self.layout.state_dict(self.recalibrated),
            "retired": sorted(self._retired),
            **({"conclusions": self.conclusions} if self.conclusions else {}),
            **({"cohorts": torch.tensor(self._cohorts)} if len(self._cohorts) else {}),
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
        releases, shares = state["releases"].numpy(), state["shares"].numpy()
        self.log = SpendingLog(releases, shares, state["aggregates"], state["queries"])
        final = state["recalibrated"]
        self.recalibrated = final and [final[name].numpy() for name in self.layout.names]
        self.conclusions = state.get("conclusions", {})
        # A resume for fewer rounds must not forget the cohort of a round that was cut short.
        if len(state.get("cohorts", ())) > len(self._cohorts):
            self._cohorts = state["cohorts"].numpy()
        self._retired, self._stopped = set(state["retired"]), False

    # Under Flower's own servers

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return ndarrays_to_parameters(self.arrays)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Open a round, and return the request for each client of its cohort that can pay."""
        proxies = self._proxies(client_manager)
        if self.round is not None:
            self.forfeit_round()
        self.set_model(parameters_to_ndarrays(parameters))
        current = self.begin_round(server_round)
        if current is None:
            return []
        if self.plan.calibrated_against and server_round == self.plan.rounds + 1:
            warn(
                f"The default noise was chosen for rounds={self.plan.rounds}, so the ε now grows "
                "past it. Set rounds in the overrides, or dp.target_epsilon to stop here."
            )
        # Flower may rebuild a client for each message, and with it an empty in-memory ledger.
        for client in current.cohort:
            if not self.plan.client_can_afford(self.log, client):
                current.receive(ClientResult(client, declined(SPENT_FOR_GOOD)))
        asked = [client for client in sorted(current.awaited) if client in proxies]
        if not asked and self.plan.server_adds_noise:
            # Flower skips a round with nobody to ask, but an empty one must still add its noise.
            asked = list(proxies)[:1]
        requests = {client: current.request.for_client(self.plan, client) for client in asked}
        return [(proxies[c], FitIns(parameters, requests[c].as_config())) for c in asked]

    def _in_order(self, results: Iterable[tuple[ClientProxy, FitRes]]) -> Iterator[ClientResult]:
        by_client = {self._client_ids[proxy.cid]: result for proxy, result in results}
        for client in self.open_round.cohort if by_client else ():
            if (result := by_client.get(client)) is not None:
                arrays = parameters_to_ndarrays(result.parameters)
                yield ClientResult(client, Reply(arrays, result.num_examples, result.metrics))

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
