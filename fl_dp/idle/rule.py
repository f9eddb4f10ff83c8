"""The one rule for a key that has no effect.

If the user set it, a warning names it. It passes in silence if a built-in preset set it, or if it
has an effect in another job of the sweep. Where a run without it has another privacy than the one
asked for, it stays in the config, and the check of that key refuses the run.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from typing import Any

from fl_dp.config.asking import Asked
from fl_dp.config.compose import Overrides, load_config, override_list
from fl_dp.config.schema import DEFAULTS, GROUP_KEYS, Config, flattened
from fl_dp.idle.causes import CAUSES, CAUSES_IN_DATA, Cause, Facts, Known
from fl_dp.notes import Note
from fl_dp.privacy.combinations import samples_by_poisson

_GROUPS = {key: group for group, key in GROUP_KEYS.items()}


def settled(config: Config, asked: Asked) -> tuple[Config, dict[str, Note]]:
    """`config` as it can be run, and the warning for each key that needs one."""
    values, notes, cleared = _values(config, asked), {}, config
    for key, cause in _idle(values, CAUSES, config, asked):
        is_asked = _is_set(key, config, values, asked) and not _serves_another_job(key, asked)
        if is_asked and cause.then == "refuse":
            continue
        if is_asked:
            notes[key] = _note(key, values[key], cause.reason.format(c=config))
        if cause.then != "keep":
            cleared = _cleared(cleared, key.split("."), DEFAULTS.get(key))
    if samples_by_poisson(cleared) != samples_by_poisson(config):
        # A baseline has the cohorts of the run that it is compared with.
        cleared = replace(cleared, clients=replace(cleared.clients, sampling="cyclic"))
    return cleared, notes


def idle_in_data(config: Config, asked: Asked, facts: Facts) -> dict[str, Note]:
    """The further warnings for a settled `config`."""
    values = _values(config, asked)
    causes = [Cause[Facts](key, lambda c, f: True, why) for key, why in facts.unread.items()]
    notes = {
        key: _note(key, values[key], cause.reason.format(c=config, k=facts))
        for key, cause in _idle(values, [*causes, *CAUSES_IN_DATA], config, facts)
        if _is_set(key, config, values, asked)
    }
    if "algorithm.trim" in notes:
        notes.pop("algorithm.name", None)
    return notes


def heeded(config: Config, asked: Asked, warn: Callable[[str], object]) -> Config:
    """For a caller that reads no data."""
    config, notes = settled(config, asked)
    count, cohort = config.clients.count, config.clients.cohort
    facts = Facts(cohort or (count and max(1, count // 4)))
    for note in (idle_in_data(config, asked, facts) | notes).values():
        warn(note)
    return config


def config_of_objects(overrides: Overrides) -> Config:
    """For a `from_overrides`, whose caller hears of idle keys by Python's warnings."""
    asked = Asked(override_list(overrides), "objects", frozenset({"model", "train_data"}))
    return heeded(load_config(overrides), asked, partial(warnings.warn, stacklevel=4))


def _values(config: Config, asked: Asked) -> dict[str, Any]:
    hydras = {key: value for key, value in asked.named.items() if key.startswith("hydra.")}
    return flattened(asdict(config)) | hydras


def _idle(
    values: Mapping[str, Any], causes: Iterable[Cause[Known]], config: Config, known: Known
) -> Iterator[tuple[str, Cause[Known]]]:
    causes = list(causes)
    for key in (key for key, value in values.items() if not _asks_for_nothing(key, value)):
        if cause := next((c for c in causes if c.covers(key) and c.applies(config, known)), None):
            yield key, cause


def _asks_for_nothing(key: str, value: Any) -> bool:
    is_off = not value or value in ("constant", "shared") or (key, value) == ("dp.bands", 1)
    return value in ("auto", "none", None) or (is_off and value == DEFAULTS.get(key))


def _is_set(key: str, config: Config, values: Mapping[str, Any], asked: Asked) -> bool:
    # A resumed run has had its warnings.
    return key in asked.named if config.resume else asked.sets(key, values[key])


def _serves_another_job(key: str, asked: Asked) -> bool:
    return any(
        (values := _values(job, asked)).get(key) is not None
        and not _asks_for_nothing(key, values[key])
        and not any(_idle({key: values[key]}, CAUSES, job, asked))
        for job in asked.jobs_beside(key)
    )


def setting_text(key: str, value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
    return f"{_GROUPS.get(key, key)}={text}"


def _note(key: str, value: Any, reason: str) -> Note:
    return Note("idle", key=key, setting=setting_text(key, value), reason=reason)


def _cleared(section: Any, path: list[str], default: Any) -> Any:
    if not is_dataclass(section):
        return {name: value for name, value in section.items() if name != path[0]}
    value = _cleared(getattr(section, path[0]), path[1:], default) if path[1:] else default
    return replace(section, **{path[0]: value})  # type: ignore[type-var]
