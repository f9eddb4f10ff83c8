"""The settings of a comparison, each with a short name and its own baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from fl_dp.results.report.comparison import (
    CLIPPING_ONLY,
    NO_DP,
    NOISE_KEYS,
    Comparison,
    Group,
    Settings,
    value_text,
    varying,
)

_ALGORITHMS = {
    "fedavg": "FedAvg",
    "scaffold": "SCAFFOLD",
    "trimmed_mean": "Trimmed mean",
    "median": "Median",
}
_ROLES = ("algorithm", "model", "features", "task", "noise")
# A name has each of these that differs, in this form. It has another key only where it must.
_CHOICES = {
    **dict.fromkeys(("algorithm", "dp.mechanism", "model", "data.name", "partition.name"), "{}"),
    **{"dp.trust": "{} trust", "features": "features={}", "task": "task={}", "noise": "noise={}"},
}
# In these a baseline may differ from the setting that it is for.
_IDLE_WITHOUT_NOISE = ("dp.", "noise.", "given.noise", "projection.", "budget.", "evaluate.")
_SHAPE_CLIPPING = ("dp.mechanism", "dp.trust", "dp.clip", "dp.adaptive.")


@dataclass
class Line:
    """One setting: its groups with noise, and a baseline of each kind if it has one."""

    # The group whose settings it is known by, which is a baseline if it has no other.
    first: Group
    groups: list[Group] = field(default_factory=list)
    baselines: dict[str, Group] = field(default_factory=dict)
    name: str = ""


# A report's tables, plot and caption all ask.
@lru_cache(maxsize=1)
def lines_of(comparison: Comparison) -> tuple[list[Line], list[str]]:
    """Return the settings, and the keys in which they differ though their names do not show it."""
    by_name: dict[str, Line] = {}
    for group in (group for group in comparison.groups if not group.baseline):
        by_name.setdefault(comparison.line_name(group), Line(group)).groups.append(group)
    lines = list(by_name.values())
    for kind in (CLIPPING_ONLY, NO_DP):
        left = _deal_out([group for group in comparison.groups if group.baseline == kind], lines)
        lines += [Line(group, baselines={kind: group}) for group in left]
    told = [_told(line.first, comparison) for line in lines]
    return lines, _give_names(lines, told)


def _deal_out(baselines: Sequence[Group], lines: Sequence[Line]) -> list[Group]:
    """Give each line its nearest baseline, and one of its own if it can. Return those left over."""
    pairs = sorted(
        (distance, place, number)
        for place, line in enumerate(lines)
        for number, baseline in enumerate(baselines)
        if (distance := _distance(line.first, baseline)) is not None
    )
    taken: set[int] = set()
    for may_share in (False, True):
        for _, place, number in pairs:
            own, kind = lines[place].baselines, str(baselines[number].baseline)
            if kind not in own and (may_share or number not in taken):
                own[kind] = baselines[number]
                taken.add(number)
    return [baseline for number, baseline in enumerate(baselines) if number not in taken]


def _distance(group: Group, baseline: Group) -> int | None:
    """Count the keys in which they differ. None if one of those makes it another's baseline."""
    left_open = [set(each.record["config"]["left_open"]) for each in (group, baseline)]
    excused = {"engine", *set.intersection(*left_open)}
    if baseline.settings["name"] is None:
        excused.add("name")
    if group.settings.get("clients.sampling") == "auto":
        # A baseline is told the cohorts that correlated noise implies.
        excused.add("clients.sampling")
    heeded = _SHAPE_CLIPPING if baseline.baseline == CLIPPING_ONLY else ()
    keys = varying([group.settings, baseline.settings])
    is_own = all(
        key in excused or (key.startswith(_IDLE_WITHOUT_NOISE) and not key.startswith(heeded))
        for key in keys
    )
    return len(keys) if is_own and group.is_personal == baseline.is_personal else None


def _told(group: Group, comparison: Comparison) -> Settings:
    """Return the settings that hold along a line, with one key for each role, however it is set."""
    along = ("projection.population",) if comparison.by_population else NOISE_KEYS
    idle = _IDLE_WITHOUT_NOISE if group.baseline == NO_DP else ()
    told = {k: v for k, v in group.settings.items() if k not in along and not k.startswith(idle)}
    for role in _ROLES:
        factory = str(told.pop(f"{role}._target_", "")).rpartition(".")[2]
        if chosen := told.pop(f"given.{role}", None) or told.pop(f"{role}.name", None) or factory:
            told[role] = _ALGORITHMS.get(chosen, chosen) if role == "algorithm" else chosen
    return told


def _give_names(lines: Sequence[Line], told: Sequence[Settings]) -> list[str]:
    """Name each line by its `name`, and by as few keys as tell it from others with that name."""
    shown = {"name"}
    for name in dict.fromkeys(settings["name"] for settings in told):
        places = [place for place, settings in enumerate(told) if settings["name"] == name]
        alike = [told[place] for place in places]
        keys = [key for key in _CHOICES if key in _differing(alike)]
        for key in (*_differing(alike), *varying(alike)):
            if _kinds(alike, [*keys, key]) > _kinds(alike, keys):
                keys.append(key)
        for place in places:
            own = told[place]
            parts = [
                name,
                *(_part(key, own[key], keys) for key in keys if own.get(key) is not None),
            ]
            lines[place].name = ", ".join(filter(None, parts)) or own.get("algorithm", "")
        shown.update(keys)
    return [key for key in _differing(told) if key not in shown]


def _differing(told: Sequence[Settings]) -> list[str]:
    """List the keys that differ among those who have them at all."""
    return [key for key in varying(told) if _kinds((s for s in told if key in s), [key]) > 1]


def _kinds(told: Iterable[Settings], keys: Sequence[str]) -> int:
    return len({tuple(value_text(settings.get(key)) for key in keys) for settings in told})


def _part(key: str, value: object, keys: Sequence[str]) -> str:
    if key in _CHOICES:
        return _CHOICES[key].format(value)
    last = key.rpartition(".")[2]
    # `proximal_mu` speaks for itself, and `lr` does not.
    is_clear = "_" in last and sum(other.endswith(last) for other in keys) == 1
    return f"{last if is_clear else key}={value_text(value)}"
