"""A small simulation whose average has the noise of a large deployment's (pfl-research's
`noise_cohort_size`). The simulated model has its own, far larger ε, and not the deployment's.
"""

import math
from dataclasses import replace

from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.sampler import Sampler


def simulation_of(deployment: PrivacyPlan, like: PrivacyPlan) -> PrivacyPlan:
    """The plan for the clients of `like`, with the deployment's noise in each round's average."""
    share = like.sampler.per_round / deployment.sampler.per_round
    dp = like.dp
    if dp.adaptive.enabled:
        dp = replace(dp, adaptive=replace(dp.adaptive, count_std=deployment.count_noise * share))
    plan = replace(
        like,
        dp=dp,
        distribution=deployment.distribution,
        noise=deployment.noise * share,
        projected=deployment,
        notes=deployment.notes,
    )
    if not plan.noise:
        return plan
    plan = replace(plan, noise=plan.noise * (_in_average(deployment) / _in_average(plan)))
    return replace(plan, notes=(*plan.notes, *_doubts(plan.sampler, deployment.sampler)))


def _in_average(plan: PrivacyPlan) -> float:
    cohort = plan.sampler.per_round
    on_clients = plan.client_noise * math.sqrt(cohort)
    return math.hypot(on_clients, plan.server_noise(plan.clipper.bound)) / cohort


def _doubts(simulated: Sampler, deployed: Sampler) -> list[str]:
    if simulated.population <= deployed.population:
        return []
    return [
        f"The simulation has {simulated.population:,} clients and the projection only "
        f"{deployed.population:,}, so its scores may be too good."
    ]
