"""The Flower strategy: FedAvg under a privacy plan, with a server optimiser."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fl_dp.algorithms.base import Algorithm, sums
from fl_dp.algorithms.choice import server_side_algorithm
from fl_dp.config.compose import Overrides
from fl_dp.config.schema import ServerConfig
from fl_dp.core.aggregator import Aggregator
from fl_dp.core.protocol import SPENT_FOR_GOOD, Reply, declined
from fl_dp.errors import InputError, RunError
from fl_dp.flower.unstable import (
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
from fl_dp.idle.rule import config_of_objects
from fl_dp.learning.layout import Arrays, Layout
from fl_dp.learning.network import Network
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import make_plan, standalone_config, standalone_population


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
