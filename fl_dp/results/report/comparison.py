"""Which runs may be averaged, which averages may share a curve, and what they show."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fl_dp.base.config.schema import DEFAULTS, RULED_KEYS, flattened
from fl_dp.base.notes import Note, codes
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.reading import ADVERSARIES, COMPLETE, StoredRun
from fl_dp.results.scores import headline_first, judged_by, score_label, score_names, score_text

NO_DP, CLIPPING_ONLY, DEFAULT_NOISE = "No DP", "Clipping only", "default noise"
PERSONAL = (
    "Scores are those of the clients' personal models, on their own held-out rows. An ε covers "
    "only what the clients share."
)
_TARGETS = ("dp.target_epsilon", "dp.client_epsilon")
# What moves a run along a curve of a score against ε.
NOISE_KEYS = ("dp.noise_multiplier", "dp.laplace_scale", "dp.target_adversary", *_TARGETS)
_REPLACED_BY_GIVEN = {"train_data": "data."} | {
    group: f"{group}." for group in ("model", "task", "algorithm", "noise")
}
_HEEDED_BY_GIVEN = (
    *("data.validation", "data.test_fraction", "data.split", "data.stratify", "data.classes"),
    *("data.lazy", "data.text", "data.max_length"),
    *("model.pretrained", "model.revision", "model.batch_norm"),
)
# For each part of a result's `identity`, the settings that would explain a difference in it.
_DESCRIBED_BY = {
    "data": ("data.", "given.train_data", "given.test_data", "task.name"),
    "model": ("model.", "given.model", "finetune.lora."),
    **{role: (f"{role}.", f"given.{role}") for role in ("loss", "task", "algorithm", "noise")},
    "sampler": ("given.sampler",),
}
_BASELINES = {NO_DP: "no DP", CLIPPING_ONLY: "clipping alone"}
# The answer is about the run whose ε is nearest to this.
_USUAL_EPSILON = 3
# An ε may be shown as a larger one down to this share of it, as calibration leaves it just below.
NEAR = 0.98
# Heavy noise raises a loss too, but not to so many times that of the untrained model.
_BLOWN_UP = 100

Settings = dict[str, Any]


def settings_of(run: StoredRun) -> Settings:
    """Return all that shaped a run but its seed, without what the user's own objects replaced."""
    record = run.record
    replaced = tuple(_REPLACED_BY_GIVEN[r] for r in record["given"] if r in _REPLACED_BY_GIVEN)
    configured = {
        key: value
        for key, value in flattened(record["config"]).items()
        if key not in ("seed", "resume", "report", "compare_sites", "objective", "left_open")
        and (key in _HEEDED_BY_GIVEN or not key.startswith(replaced))
    }
    variants = {f"{role}.variant": number for role, number in run.variants.items()}
    return configured | flattened({name: record[name] for name in ("given", "versions")}) | variants


def _with_variants(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Number the runs that are described alike and differ in a digest, which pages never show."""
    runs = list(runs)
    for role, prefixes in _DESCRIBED_BY.items():
        alike = defaultdict(list)
        for place, run in enumerate(runs):
            if run.record:
                told = {k: v for k, v in settings_of(run).items() if k.startswith(prefixes)}
                alike[_frozen(told)].append((place, run.record["identity"].get(role)))
        for members in alike.values():
            digests = list(dict.fromkeys(digest for _, digest in members))
            for place, digest in members if digests[1:] else ():
                variants = runs[place].variants | {role: digests.index(digest) + 1}
                runs[place] = replace(runs[place], variants=variants)
    return runs


def _without_what_rules_varied(runs: Sequence[StoredRun]) -> list[Settings]:
    """Return each run's settings. What the rules chose differently for them sets none apart."""
    found = [settings_of(run) if run.record else {} for run in runs]
    left_open: list[Any] = [run.record["config"]["left_open"] if run.record else [] for run in runs]
    # The cohort follows the number of clients alone, which is a setting.
    for key in set(RULED_KEYS) - {"clients.per_round"}:
        ruled = [each for each, keys in zip(found, left_open, strict=True) if key in keys]
        for settings in ruled if len({_frozen(each[key]) for each in ruled}) > 1 else ():
            settings[key] = "auto"
    return found


def varying(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({_frozen(s.get(key)) for s in all_settings}) > 1]


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def described(settings: Settings, keys: Iterable[str]) -> list[str]:
    return [f"{key}={value_text(settings[key])}" for key in keys if settings.get(key) is not None]


def terms(stated: Mapping[str, Any]) -> str:
    """Say what an ε is about. Two that differ in this do not compare."""
    return f"δ = {stated['delta']:g}, one {stated['unit']}, {stated['relation'].replace('_', '-')}"


def _has_diverged(run: StoredRun) -> bool:
    notes = {note.code: note.values for note in run.record["notes"]}
    worse = notes.get("ended_worse")
    has_blown_up = worse and float(worse["ended"]) > _BLOWN_UP * abs(float(worse["began"]))
    has_no_loss = judged_by(run.record).get("loss", 0) is None
    return bool(has_blown_up or has_no_loss or notes.keys() & {"all_failed", "not_finite"})


def _shares_state(run: StoredRun) -> bool:
    return "shared_state" in codes(run.record["notes"])


def _stopped_early(run: StoredRun) -> bool:
    is_short = run.record["rounds_completed"] < run.record["config"]["rounds"]
    return run.status == "finished" and is_short


@dataclass(frozen=True)
class Score:
    mean: float
    # The sample standard deviation, which one run does not have.
    deviation: float | None

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {score_text(self.deviation, self.mean)}"
        return score_text(self.mean) + spread


@dataclass(frozen=True)
class Group:
    """Complete runs that differ in their seed alone."""

    settings: Settings
    runs: list[StoredRun]
    # How many more runs with these settings failed or were interrupted.
    lost: int = 0

    @property
    def record(self) -> dict[str, Any]:
        return self.runs[0].record

    @property
    def baseline(self) -> str | None:
        if self.record["noise_multiplier"] is None and self.record["laplace_scale"] is None:
            return NO_DP
        noisy = self.record["noise_multiplier"] or self.record["laplace_scale"]
        return None if noisy else CLIPPING_ONLY

    @property
    def marks(self) -> list[str]:
        """What a reader must know of these runs, wherever their score is shown."""
        count = len(self.runs)
        marks = {
            "stopped by its budget": count * (self.record["status"] == "budget_exhausted"),
            "stopped early": sum(map(_stopped_early, self.runs)),
            "diverged": sum(map(_has_diverged, self.runs)),
            "guarantee overstated": count * bool(self.runs[0].corrections),
            "guarantee in doubt": sum(map(_shares_state, self.runs)),
        }
        return [
            *(mark + f" in {n} of {count} runs" * (n < count) for mark, n in marks.items() if n),
            *[f"{self.lost} of {count + self.lost} runs did not finish"] * bool(self.lost),
        ]

    @property
    def is_personal(self) -> bool:
        return bool(self.record["personal_scores"])

    def score(self, name: str) -> Score | None:
        """Average over seeds. None if any lacks it: leaving out those that diverged flatters."""
        values: list[Any] = [judged_by(run.record).get(name) for run in self.runs]
        if None in values:
            return None
        return Score(statistics.mean(values), statistics.stdev(values) if values[1:] else None)

    @property
    def population(self) -> int | None:
        """The number of clients in the deployment, if these runs project one."""
        return (self.record["projection"] or {}).get("population")

    def aimed_at(self, adversary: str) -> dict[str, Any]:
        """Return the guarantee that the scores paid for: any projected one, or else their own."""
        return self.stated(adversary, "projected_privacy" if self.population else "privacy")

    def target_met(self, adversary: str) -> float | None:
        """Return the target, if the ε against `adversary` is within it and hardly below it."""
        target, epsilon = (
            self.settings.get("dp.target_epsilon"),
            self.aimed_at(adversary)["epsilon"],
        )
        # The last digits are the accountant's, as in `epsilon_text`.
        is_met = target and epsilon and NEAR * target <= float(f"{epsilon:.10g}") <= target
        return target if is_met else None

    def shown_epsilon(self, adversary: str) -> float | None:
        """Return the ε under which the scores stand, which is never below what they paid."""
        return self.target_met(adversary) or self.aimed_at(adversary)["epsilon"]

    @property
    def holds_alike(self) -> bool:
        """Whether the guarantee against the server reads as that against the public does."""
        both = map(self.aimed_at, ADVERSARIES)
        return len({(epsilon_text(stated["epsilon"]), terms(stated)) for stated in both}) == 1

    def stated(self, adversary: str, key: str = "privacy") -> dict[str, Any]:
        """Return the weakest guarantee among the seeds. An ε is never averaged."""
        stated = [run.record[key][adversary] for run in self.runs]
        return dict(max(stated, key=lambda s: (s["epsilon"] is None, s["epsilon"] or 0)))

    def risk(self, adversary: str) -> dict[str, float] | None:
        risks = [run.record["risk"][adversary] for run in self.runs]
        return None if None in risks else {key: max(r[key] for r in risks) for key in risks[0]}


@dataclass(frozen=True, eq=False)
class Comparison:
    groups: list[Group]
    # Failed, interrupted and unfinished runs, which count in no mean and no plot.
    others: list[StoredRun]
    # The settings that differ among the runs.
    keys: list[str]

    @property
    def score_names(self) -> list[str]:
        """Those of all runs, with the first run's headline first."""
        records = [run.record for group in self.groups for run in group.runs]
        names = score_names(record["scores"] for record in records)
        if not records:
            return names
        return headline_first(names, records[0]["per_class"], records[0]["config"]["objective"])

    @property
    def scores(self) -> list[str]:
        """The names under which some group has a mean."""
        return [name for name in self.score_names if any(g.score(name) for g in self.groups)]

    @property
    def held_out(self) -> str:
        """Name the set that the scores are on."""
        scored = {str(g.record["evaluated_on"]) for g in self.groups if g.record["scores"]}
        return " or the ".join(sorted(scored))

    @cached_property
    def by_population(self) -> bool:
        """Whether curves run along the projected population, and not along ε."""
        private = [group for group in self.groups if not group.baseline]
        populations = {group.population for group in private}
        return None not in populations and len(populations) > 1

    @cached_property
    def _namesakes(self) -> dict[str, "Comparison"]:
        """The groups that share each `name`. It stands for all that they have in common."""
        named = defaultdict(list)
        for group in self.groups:
            if name := group.settings["name"]:
                named[name].append(group)
        return {
            name: Comparison(groups, [], varying([group.settings for group in groups]))
            for name, groups in named.items()
        }

    @cached_property
    def _clipped_keys(self) -> list[str]:
        return varying([group.settings for group in self.groups if group.baseline != NO_DP])

    @cached_property
    def _private_keys(self) -> list[str]:
        return varying([group.settings for group in self.groups if not group.baseline])

    @cached_property
    def _left_at_default(self) -> set[str]:
        """Keys that differ only because an object given in Python replaced them in some runs."""
        return {
            key
            for key in self.keys
            if key in DEFAULTS
            and all(g.settings.get(key, DEFAULTS[key]) == DEFAULTS[key] for g in self.groups)
        }

    def noted(self, kind: str) -> list[str]:
        """List the runs' `caveats` or `warnings`, once each."""
        runs = [*(run for group in self.groups for run in group.runs), *self.others]
        return list(dict.fromkeys(text for run in runs for text in run.record.get(kind, ())))

    def corrections(self) -> dict[Note, list[StoredRun]]:
        """Return each fault in a stated guarantee, with the runs that have it."""
        found = defaultdict(list)
        for run in [*(run for group in self.groups for run in group.runs), *self.others]:
            for correction in run.corrections:
                found[correction].append(run)
        return found

    def name(self, group: Group) -> str:
        among = self._namesakes.get(group.settings["name"])
        if self.by_population and not group.baseline:
            return ", ".join(filter(None, [self.line_name(group), f"{group.population:,} clients"]))
        adversary = {"dp.target_adversary"} & {*self._private_keys}
        if group.baseline or (among and not {*among.keys} & {*NOISE_KEYS}):
            keys = []
        elif any(group.settings.get(key) is not None for key in _TARGETS):
            keys = [*_TARGETS, *adversary]
        else:
            keys = [
                "dp.noise_multiplier" if group.record["noise_multiplier"] else "dp.laplace_scale"
            ]
        noise = described(group.settings, keys)
        if keys and not noise:
            noise = [DEFAULT_NOISE, *described(group.settings, adversary)]
        return ", ".join(filter(None, [self.line_name(group), *noise]))

    def line_name(self, group: Group) -> str:
        """Name what sets this group's line in a plot apart from the others, but for its noise."""
        name = group.settings["name"]
        among = self._namesakes.get(name, self)
        along: tuple[str, ...] = NOISE_KEYS
        if self.by_population and not group.baseline:
            along = ("projection.population", *(k for k in along if k not in among._private_keys))
        keys = [
            key
            for key in among.keys
            if key not in along
            and key not in among._left_at_default
            and (
                not key.startswith("dp.")
                or (key in among._clipped_keys and group.baseline != NO_DP)
            )
        ]
        baseline = group.baseline if among.keys or not name else None
        parts = [name, baseline, *described(group.settings, keys)]
        return ", ".join(filter(None, parts))

    def about(self, group: Group, adversary: str) -> str:
        """Say what the ε is about under which `group` stands. Those of one curve agree in this."""
        stated = group.aimed_at(adversary)
        about = terms(stated) + (", projected" if group.population else "")
        if self.by_population and stated["delta"] and group.settings["dp.delta"] is None:
            # The default δ falls along the curve.
            about = f"δ below 1 in the population, {about.partition(', ')[2]}"
        return about + f", as {stated['claimed_by']} claims" * bool(stated["claimed_by"])

    def curves(
        self, adversary: str, score: str | None = None
    ) -> dict[tuple[str, str], list[Group]]:
        """Gather the groups that differ in noise or population alone, by name and terms.

        Given a `score`, only those that have it.
        """
        found = defaultdict(list)
        for group in self.groups:
            is_scored = score is None or group.score(score)
            if group.aimed_at(adversary)["epsilon"] is not None and is_scored:
                found[self.line_name(group), self.about(group, adversary)].append(group)
        return {
            key: sorted(groups, key=lambda group: self.position(group, adversary))
            for key, groups in found.items()
        }

    def position(self, group: Group, adversary: str) -> float:
        """Return the place of `group` along its curve: its population, or its ε."""
        return float(
            group.population or 0 if self.by_population else group.aimed_at(adversary)["epsilon"]
        )

    def other_name(self, run: StoredRun) -> str:
        if run.overrides or not run.record:
            return " ".join(run.overrides)
        return " ".join(described(settings_of(run) | run.record["config"], [*self.keys, "seed"]))


def compare(runs: Sequence[StoredRun]) -> Comparison:
    """Group the complete runs that differ in their seed alone, and set the others aside."""
    runs = _with_variants(runs)
    groups: dict[tuple[str, int], Group] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    described_runs = list(zip(runs, _without_what_rules_varied(runs), strict=True))
    lost = Counter(_frozen(each) for run, each in described_runs if run.status not in COMPLETE)
    for run, settings in (pair for pair in described_runs if pair[0].status in COMPLETE):
        record = run.record
        guarantees = [terms(record["privacy"][adversary]) for adversary in ADVERSARIES]
        held_out = [(entry["label"], entry["examples"]) for entry in record["per_class"]]
        ending = [run.status, run.corrections]
        scored = [record["evaluated_on"], held_out, bool(record["personal_scores"])]
        kind = _frozen([settings, ending, guarantees, scored])
        # A seed seen before is a copy or a rerun, and would shrink the deviation.
        seed = _frozen(record["config"]["seed"])
        repeats[kind, seed] += 1
        new = Group(settings, [], lost[_frozen(settings)])
        groups.setdefault((kind, repeats[kind, seed]), new).runs.append(run)
    others = [run for run in runs if run.status not in COMPLETE]
    keys = varying([settings for run, settings in described_runs if run.record])
    return Comparison(list(groups.values()), others, keys)


def _frozen(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def answer(comparison: Comparison) -> str | None:
    """Say what privacy costs. None unless there is one curve, and at most one of each baseline."""
    if not comparison.scores:
        return None
    name = comparison.scores[0]
    curves = list(comparison.curves("public", name).values())
    baselines = [group for group in comparison.groups if group.baseline and group.score(name)]
    if len(curves) != 1 or not baselines or len({g.baseline for g in baselines}) < len(baselines):
        return None
    (curve,), baselines = curves, sorted(baselines, key=lambda group: group.baseline != NO_DP)
    if comparison.by_population:
        focus, others = curve[-1], curve[:1]
    else:
        focus = min(curve, key=lambda g: abs(math.log(max(_epsilon(g), 1e-9) / _USUAL_EPSILON)))
        others = [curve[0], curve[-1]]
    gaps = [
        f"{_gap(focus, level, name)} {_BASELINES[level.baseline or '']}{_marked(level)}"
        for level in baselines
    ]
    score = "the personal models' " * focus.is_personal + score_label(name)
    sentences = [f"{_where(focus)}, {score} is {_level(focus, name)}: {', and '.join(gaps)}."]
    if ends := [group for group in others if group is not focus]:
        levels = (f"{_level(group, name)} {_place(group, focus)}" for group in ends)
        sentences.append(f"It is {', and '.join(levels)}.")
    seeds = len(focus.runs)
    spread = (
        f"± is the standard error over {seeds} seeds" if seeds > 1 else "One seed shows no spread"
    )
    return " ".join([*sentences, f"({spread}.)"])


def _epsilon(group: Group) -> float:
    return float(group.aimed_at("public")["epsilon"])


def _where(group: Group) -> str:
    kind = "projected public" if group.population else "public"
    clients = f" with {group.population:,} clients" if group.population else ""
    delta = group.aimed_at("public")["delta"]
    return f"At a {kind} ε of {epsilon_text(_epsilon(group))} (δ = {delta:g}){clients}"


def _place(group: Group, focus: Group) -> str:
    """Name what sets `group` apart from `focus`."""
    clients = [f"with {group.population:,} clients"] if group.population != focus.population else []
    epsilon = epsilon_text(_epsilon(group))
    is_same = clients and epsilon == epsilon_text(_epsilon(focus))
    return " ".join(clients if is_same else [f"at ε = {epsilon}", *clients])


def _by_seed(group: Group, name: str) -> dict[int, float]:
    return {run.record["config"]["seed"]: judged_by(run.record)[name] for run in group.runs}


def _standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if values[1:] else None


def _with_error(value: float, error: float | None, like: float) -> str:
    return score_text(value, like) + ("" if error is None else f" ± {score_text(error, like)}")


def _level(group: Group, name: str) -> str:
    values = list(_by_seed(group, name).values())
    level = _with_error(statistics.mean(values), _standard_error(values), statistics.mean(values))
    return level + _marked(group)


def _marked(group: Group) -> str:
    return f" ({', '.join(group.marks)})" * bool(group.marks)


def _gap(group: Group, baseline: Group, name: str) -> str:
    """State the gap to `baseline`, by pairs of one seed, which share clients and first weights."""
    own, others = _by_seed(group, name), _by_seed(baseline, name)
    level = statistics.mean(own.values())
    gap = level - statistics.mean(others.values())
    if own.keys() == others.keys():
        error = _standard_error([own[seed] - others[seed] for seed in own])
    else:
        errors = [_standard_error(list(each.values())) for each in (own, others)]
        error = None if None in errors else math.hypot(*filter(None, errors))
    return f"{_with_error(abs(gap), error, level)} {'below' if gap < 0 else 'above'}"
