"""What a resumed run must keep as it was: its config, its noise, and the bits of a replayed round.

If old noise met a new update, subtracting the two releases would cancel it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import GROUP_KEYS, Config, flattened, validated
from fl_dp.base.errors import InputError
from fl_dp.base.machine import device_name
from fl_dp.federation.unused_keys import setting_text, without_unused_keys
from fl_dp.privacy.combinations import is_calibrated
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import KeptNoise
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.record import versions

_MAY_CHANGE = ("rounds", "eval_every", "report", "resume", "name", "compare_sites", "objective")


def resumed_config(config: Config, overrides: Sequence[str]) -> Config:
    """Return the config of the run that `config.resume` names, or else `config` itself.

    Those of `overrides` that may change a resumed run are applied, and any other is refused.
    """
    if config.resume is None:
        return config
    checkpoint = Checkpoint.load(Path(config.resume))
    original = validated(Config, checkpoint.config)
    stored, asked, defaults = (flattened(asdict(c)) for c in (original, config, _defaults()))
    # A run stores what `auto` and `all` came to.
    if config.partition.name == "auto" and original.partition.name in ("iid", "natural"):
        asked["partition.name"] = original.partition.name
    if config.engine == "auto":
        asked["engine"] = original.engine
    if config.clients.per_round == "all":
        asked["clients.per_round"] = original.clients.count
    named = {override.partition("=")[0].lstrip("+~") for override in overrides}
    named = {GROUP_KEYS.get(key, key) for key in named}
    changes = {
        key: value
        for key, value in asked.items()
        if (key in named or value != defaults.get(key)) and value != stored.get(key)
        # What is left to the rules stays as they chose it.
        if key not in ("left_open", *config.left_open)
    }
    for key in _still_unused(changes.keys() - _MAY_CHANGE, config, Asked(overrides), checkpoint):
        del changes[key]
    # Where the workers run changes no release, and a cluster's address may have moved.
    moved = [key for key in changes if key.startswith("flower.")]
    flower = replace(original.flower, **{k.removeprefix("flower."): changes.pop(k) for k in moved})
    for key in sorted(changes.keys() - _MAY_CHANGE):
        raise InputError(
            f"resume cannot change {key} from {stored.get(key)!r} to {changes[key]!r}: old noise "
            "on new updates would void the guarantee. Only rounds and reporting keys may change."
        )
    left_open = [key for key in original.left_open if key not in changes]
    resumed = replace(original, flower=flower, left_open=left_open, **changes)
    if original.dp.has_target and resumed.rounds != original.rounds:
        key = "dp.target_epsilon" if original.dp.target_epsilon else "dp.client_epsilon"
        raise InputError(
            f"resume cannot change rounds: {key} set the noise for {original.rounds} rounds. "
            "Start a new run."
        )
    if resumed.rounds < len(checkpoint.rows):
        raise InputError(
            f"rounds={resumed.rounds} is fewer than the {len(checkpoint.rows)} that "
            f"{config.resume} has completed. Raise it."
        )
    return resumed


def _still_unused(
    keys: Iterable[str], config: Config, asked: Asked, began: Checkpoint
) -> list[str]:
    """Return the `keys` that had no effect and were not stored: the same command must resume."""
    warned = {note.values["key"]: note for note in began.warnings if note.code == "idle"}
    values, kept = (
        flattened(asdict(each)) for each in (config, without_unused_keys(config, asked)[0])
    )
    stored = flattened(began.config)
    return [
        key
        for key in keys
        if (key in warned and warned[key].values["setting"] == setting_text(key, values[key]))
        or (key not in asked.named and kept.get(key) == stored.get(key) != values[key])
    ]


def kept_noise(config: Config, checkpoint: Checkpoint | None = None) -> KeptNoise:
    """Return the noise that was calibrated when a resumed run began. It is never redone."""
    if config.resume is None or not is_calibrated(config.dp):
        return None
    checkpoint = checkpoint or Checkpoint.load(Path(config.resume))
    if config.dp.per_client:
        return list(checkpoint.strategy["client_noises"].tolist())
    return checkpoint.noise


def kept_strategy(checkpoint: Checkpoint | None) -> list[float]:
    """Return the fitted strategy of correlated noise. A new fit would not cancel the past noise."""
    return [] if checkpoint is None else list(checkpoint.strategy.get("fitted_strategy", []))


def check_same_noise(config: Config, checkpoint: Checkpoint, plan: PrivacyPlan) -> None:
    """Refuse to go on without the noise that was given in Python, which the config lacks."""
    claims = [note for note in checkpoint.warnings if note.code == "own_noise"]
    if claims and (plan.own_noise is None or plan.own_noise.claim not in claims):
        raise InputError(
            f"resume: {config.resume} was trained with a noise of your own, which is not the one "
            "given here. Pass the same one to fl_dp.run(noise=...), or start a new run."
        )


def check_same_cohorts(config: Config, checkpoint: Checkpoint, plan: PrivacyPlan) -> None:
    """Refuse other cohorts than the run began with: its noise was planned for their turns."""
    if not (drawn := plan.sampler.drawn):
        return
    pairs = zip(checkpoint.strategy["cohorts"].tolist(), drawn.digests.tolist(), strict=False)
    if changed := [number for number, (old, new) in enumerate(pairs, 1) if old != new]:
        raise InputError(
            f"resume: the cohort of round {changed[0]} is not the one that {config.resume} was "
            "planned with. Give it the same sampler, which must draw from draw.generator, or start "
            "a new run."
        )


def environment(device: torch.device) -> dict[str, Any]:
    """Return what decides how training rounds its numbers. A replay needs all of it unchanged."""
    return {
        **versions(),
        "device": device_name(device),
        "instructions": str(torch.backends.cpu.get_cpu_capability()),
        "threads": torch.get_num_threads(),
    }


@cache
def _defaults() -> Config:
    return load_config()
