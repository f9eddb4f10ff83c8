"""What a comparison shows, in a sentence or two."""

import math
import statistics

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.comparison import CLIPPING_ONLY, NO_DP, Comparison, Group
from fl_dp.results.scores import score_label, score_text

_BASELINES = {NO_DP: "no DP", CLIPPING_ONLY: "clipping alone"}
# The sentence is about the run whose ε is nearest to this.
_USUAL_EPSILON = 3


def answer(comparison: Comparison) -> str | None:
    """None unless it has one curve, and one of each baseline at most."""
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
    gaps = [f"{_gap(focus, level, name)} {_BASELINES[level.baseline or '']}" for level in baselines]
    sentences = [
        f"{_where(focus)}, {score_label(name)} is {_level(focus, name)}: {', and '.join(gaps)}."
    ]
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
    """What sets it apart from `focus`."""
    clients = [f"with {group.population:,} clients"] if group.population != focus.population else []
    epsilon = epsilon_text(_epsilon(group))
    is_same = clients and epsilon == epsilon_text(_epsilon(focus))
    return " ".join(clients if is_same else [f"at ε = {epsilon}", *clients])


def _by_seed(group: Group, name: str) -> dict[int, float]:
    return {run.record["config"].get("seed"): run.record["scores"][name] for run in group.runs}


def _standard_error(values: list[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if values[1:] else None


def _with_error(value: float, error: float | None, like: float) -> str:
    return score_text(value, like) + ("" if error is None else f" ± {score_text(error, like)}")


def _level(group: Group, name: str) -> str:
    values = list(_by_seed(group, name).values())
    return _with_error(statistics.mean(values), _standard_error(values), statistics.mean(values))


def _gap(group: Group, baseline: Group, name: str) -> str:
    """Runs of one seed share their clients and first weights, so they are compared in pairs."""
    own, others = _by_seed(group, name), _by_seed(baseline, name)
    level = statistics.mean(own.values())
    gap = level - statistics.mean(others.values())
    if own.keys() == others.keys():
        error = _standard_error([own[seed] - others[seed] for seed in own])
    else:
        errors = [_standard_error(list(each.values())) for each in (own, others)]
        error = None if None in errors else math.hypot(*filter(None, errors))
    return f"{_with_error(abs(gap), error, level)} {'below' if gap < 0 else 'above'}"
