"""From each client's size, turns and target to its own noise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fl_dp.errors import InputError
from fl_dp.notes import Note
from fl_dp.privacy.calibration import least_noise
from fl_dp.privacy.client_noise import ClientNoise, client_targets
from fl_dp.privacy.plan import PrivacyPlan

# What was calibrated when a resumed run began: one noise for all, or a list with each client's.
KeptNoise = float | list[float] | None

# Each takes a search over privacy loss distributions now, and one more of those in every round.
MOST_SAMPLED_KINDS = 100


def calibrated_by_client(plan: PrivacyPlan, names: Sequence[str], kept: KeptNoise) -> PrivacyPlan:
    """`plan` with the least noise for each client at which all of its turns meet its target."""
    population = plan.sampler.population
    targets = client_targets(plan.dp, names, population)
    # As for a shared noise, a budget that would end the run early does not lower it.
    releases = np.maximum(plan.sampler.turns(plan.rounds), 1)
    # Up to one batch, all sizes are charged alike.
    sizes = np.maximum(plan.client_sizes, plan.batch_size)
    kinds, places = np.unique(np.stack([sizes, releases, targets], 1), return_inverse=True, axis=0)
    sampled = np.count_nonzero(kinds[:, 0] > plan.batch_size)
    if sampled > MOST_SAMPLED_KINDS:
        raise InputError(
            f"dp.calibrate=per_client would need {sampled:,} calibrations, one for each size, "
            f"number of turns and target, and the limit is {MOST_SAMPLED_KINDS}. Use "
            "dp.calibrate=shared, or raise train.batch_size: clients that fit in a batch share one."
        )
    if kept is None:
        found = [_least(plan, int(size), int(turns), target) for size, turns, target in kinds]
        noises = np.array(found)[places.reshape(-1)]
    else:
        noises = np.array(kept, ndmin=1)
    if len(noises) != population:
        raise InputError(
            f"resume: the run began with {len(noises):,} clients, and there are {population:,} "
            "now. Give it the same data, or start a new run."
        )
    plan = replace(
        plan, noise=float(noises.max()), by_client=ClientNoise(noises, targets, releases)
    )
    span = " to ".join(f"{noise:g}" for noise in sorted({noises.min(), noises.max()}))
    notes: list[str] = [Note("planning", text=f"Each client's own noise multiplier is {span}.")]
    if kept is not None and any(
        plan.loss_of(client, int(releases[client])).epsilon(plan.delta) > targets[client]
        for client in np.unique(np.stack([places.reshape(-1), noises]), True, axis=1)[1].tolist()
    ):
        notes.append(
            "This run keeps the noise that an earlier version chose for each client. That is too "
            "little for some client's target: see its ε in the result. To meet the targets, start "
            "a new run."
        )
    return replace(plan, notes=(*plan.notes, *notes))


def _least(plan: PrivacyPlan, examples: int, releases: int, target: float) -> float:
    def epsilon_at(noise: float) -> float:
        return replace(plan, noise=noise).client_loss(examples, releases).epsilon(plan.delta)

    return least_noise(epsilon_at, float(target))
