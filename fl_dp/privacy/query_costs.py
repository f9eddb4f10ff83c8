"""Choosing what a run's queries cost, from public facts and before any of them is asked.

As in planning.py, a mistake here can waste the target, but cannot make the stated ε wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from numpy.typing import ArrayLike

from fl_dp.base.config.schema import AdaptiveConfig, Adversary, BudgetConfig, Config, DataConfig
from fl_dp.privacy.accounting import PrivacyLoss, least_noise
from fl_dp.privacy.choices import mechanism_of, trust_of
from fl_dp.privacy.combinations import draws_cohorts, takes_default_noise
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import DEFAULT_EPSILON, make_plan, target_adversary
from fl_dp.privacy.query import Purpose, Query
from fl_dp.privacy.spending import Accountant

# Up to this ε against the server, a given multiplier is taken to be meant for that.
_MEANINGFUL = 10
_GREATEST_EPSILON = 1000


@dataclass(frozen=True)
class Prices:
    """What a share of a run's μ² buys."""

    # It has the run's unit, trust and budgets, and serves queries before there is a model.
    plan: PrivacyPlan
    # The query that would spend all of it.
    whole: Query
    # The number of units, over the noise on that query's sum.
    signal: float

    @classmethod
    def of(
        cls,
        config: Config,
        client_sizes: ArrayLike,
        *,
        real_server: bool = False,
        summed: bool = True,
    ) -> "Prices":
        dp, trust = config.dp, trust_of(config.dp)
        if draws_cohorts(config):
            # A query asks all clients, whoever trains.
            config = replace(config, clients=replace(config.clients, sampling="cyclic"))
        plain = replace(dp, target_epsilon=None, client_epsilon=None, calibrate="shared")
        plain = replace(plain, noise_multiplier=1.0, adaptive=AdaptiveConfig())
        plain = replace(plain, bands=1, correlation="sqrt", bits=max(dp.bits, 32))
        # Without its model, a run of `model=glm` would be refused for holding no rows out.
        data = replace(config.data, test_fraction=DataConfig.test_fraction)
        bare = replace(config, rounds=1, dp=plain, model={}, data=data)
        plan = make_plan(bare, (1,), client_sizes)
        adversary, epsilon = _relied_on(config, client_sizes, real_server, summed)
        population = least = plan.sampler.population
        if trust.trusts_server or (mechanism_of(dp).clips_examples and trust.releases_stand_alone):
            least = 1
        elif real_server:
            # A simulated client always answers a query, and a real one may not.
            relies_on_others = trust.needs_secure_sum or adversary == "public"
            least = dp.min_replies or (population if relies_on_others else 1)

        alone = least_noise(lambda z: PrivacyLoss.gaussian(z).epsilon(plan.delta), epsilon)
        unit = replace(plan, queries=(Query("preparation", 1.0, least),)).for_query(0)
        cost = getattr(Accountant(unit).of_query(), adversary).loss.mu_squared
        noise = alone * math.sqrt(cost)
        signal = plan.units / (noise * unit.sum_noise_std(population, 1.0))
        return cls(plan, Query("preparation", noise, least), signal)

    def share_for(self, signal: float) -> float:
        """Return the share of μ² at which the number of units is `signal` times the noise."""
        return (signal / self.signal) ** 2

    def signal_of(self, queries: Sequence[Query]) -> float:
        """Return the signal of one query that costs as much as all of these."""
        return self.signal * math.sqrt(self.share_of(queries))

    def share_of(self, queries: Sequence[Query]) -> float:
        return sum((self.whole.noise / each.noise) ** 2 for each in queries)

    def queries(self, purpose: Purpose, share: float, parts: Sequence[float]) -> tuple[Query, ...]:
        """Divide `share` of μ² among queries, in the proportions `parts`."""
        noises = (self.whole.noise / math.sqrt(share * part / sum(parts)) for part in parts)
        return tuple(Query(purpose, float(f"{z:.5g}"), self.whole.min_replies) for z in noises)


def _relied_on(
    config: Config, client_sizes: ArrayLike, real_server: bool, summed: bool
) -> tuple[Adversary, float]:
    """Return the guarantee that the user counts on, and the ε of which queries take a share."""
    dp, cap = config.dp, config.budget.max_epsilon
    if dp.has_target:
        targets = [dp.target_epsilon, *(dp.client_epsilon or {}).values()]
        adversary = target_adversary(dp) if summed else "server"
        epsilon = min(filter(None, targets))
    elif takes_default_noise(dp):
        adversary = dp.target_adversary or ("server" if real_server else "public")
        adversary = adversary if summed and not cap else "server"
        epsilon = DEFAULT_EPSILON
    else:
        training = make_plan(replace(config, budget=BudgetConfig()), (1,), client_sizes).planned()
        is_wary = real_server or cap or not summed or training.server.epsilon <= _MEANINGFUL
        adversary = "server" if is_wary else "public"
        # Where training alone promises little, the queries need not promise more.
        epsilon = min(max(DEFAULT_EPSILON, getattr(training, adversary).epsilon), _GREATEST_EPSILON)
    return "public" if trust_of(dp).trusts_server else adversary, min(epsilon, cap or epsilon)
