"""The tables of a run's page for its predictions, and each client, site and group, as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.privacy.query import NORMAL_REACH
from fl_dp.results.findings import (
    DROWNED,
    coefficient_kind,
    coefficient_rows,
    score_cells,
    with_interval,
)
from fl_dp.results.scores import (
    DIRECTIONS,
    first_known,
    score_label,
    score_names,
    score_text,
    score_title,
)
from fl_dp.results.wording import CLIENT_FACTS, UNCLEAR, verdict

_MOST_CLIENTS_SHOWN = 1000
_SITE_MODELS = {"federated": "Federated", "alone": "Alone", "pooled": "Pooled"}
_INTERVALS = (
    "Under each figure is its 95% interval, which allows for the choice of held-out examples and "
    "not for the noise or the seed. A score is undefined where the examples lack a class."
)

Entry = Mapping[str, Any]
# A figure, and what stands under it.
Cell = tuple[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]


@dataclass(frozen=True)
class Section:
    """The first table is shown, and the others are folded away."""

    heading: str
    finding: str
    notes: list[str]
    tables: list[Table]
    # The name of any plot that goes above its tables.
    plot: str = ""


def sections(record: Mapping[str, Any]) -> list[Section]:
    found = [_coefficients(record)] if record["coefficients"] else []
    found += [_private_scores(record["private_scores"])] if record["private_scores"] else []
    found += [_personal(record)] if record["personal_scores"] else []
    found += [_trivial(record)] if record["trivial_scores"] else []
    found += [_calibration(record["calibration"])] if record["calibration"] else []
    found += [_sites(record)] if record["site_comparison"] else []
    found += [_clients(record["per_client"])] if record["per_client"] else []
    return found + [_groups(name, groups, record) for name, groups in record["per_group"].items()]


def _coefficients(record: Entry) -> Section:
    kind = coefficient_kind(record)
    rows = [[(name, ""), with_interval(*rest)] for name, *rest in coefficient_rows(record)]  # type: ignore[arg-type]
    notes = [
        "A number's figure is for one unit of its column. The 95% intervals allow for the noise "
        f"and for the sampling of units, and the ε covers them. What is {DROWNED} was drowned."
    ]
    return Section(f"{kind}s", "", notes, [Table("", ["Term", kind], rows)], plot="forest")


def _private_scores(scores: Entry) -> Section:
    def count(entry: Entry) -> Cell:
        return DROWNED if entry["examples"] is None else f"{entry['examples']:,}", ""

    sites = [("All sites", scores), *scores["sites"].items()]
    rows = [[(name, ""), count(own), *score_cells(own).values()] for name, own in sites]
    tables = [Table("", ["", "Held out", *map(score_title, scores["intervals"])], rows)]
    bins = [
        [
            (score_text(each["mean_prediction"]), ""),
            count(each),
            with_interval(each["mean_outcome"], each["interval"]),
        ]
        for each in scores["calibration"]
    ]
    tables += [Table("Calibration", ["Predicted risk", "Held out", "Observed"], bins)] * bool(bins)
    notes = [
        "These figures have noise, and the ε covers them. The 95% intervals allow for it, and for "
        f"which rows were held out. What is {DROWNED} was drowned by the noise."
    ]
    if largest := scores.get("largest_error"):
        notes.append(f"An error above {score_text(largest)} counts as that much.")
    return Section("On the sites' own held-out rows", "", notes, tables)


def _personal(record: Entry) -> Section:
    personal = record["personal_scores"]
    rows = [
        [(model, ""), *((score_text(own.get(name)), "") for name in personal)]
        for model, own in (("Personal models", personal), ("Global model", record["scores"]))
    ]
    notes = [
        "Each client's model predicts its own held-out rows, and the global model all of them."
    ]
    return Section(
        "Personal models", "", notes, [Table("", ["", *map(score_title, personal)], rows)]
    )


def _trivial(record: Mapping[str, Any]) -> Section:
    trivial, scores, classes = record["trivial_scores"], record["scores"], record["per_class"]
    rows = [
        [(model, ""), *((score_text(own.get(name)), "") for name in trivial)]
        for model, own in (("This model", scores), ("Trivial predictor", trivial))
    ]
    given = "the mean of the held-out outcomes"
    if classes:
        commonest = max(classes, key=lambda entry: entry["examples"])["label"]
        given = f"the held-out share of each class as its chance, and so always says {commonest}"
    notes = [f"The trivial predictor gives every example {given}."]
    if "average_precision" in trivial and classes[1:]:
        notes.append(f"Average precision takes {classes[1]['label']} for the positive class.")
    table = Table("", ["", *map(score_title, trivial)], rows)
    return Section("Beside the trivial predictor", "", notes, [table])


def _calibration(calibration: Entry) -> Section:
    outcomes = calibration["outcomes"]
    header = ["Outcome", "Examples", "Mean prediction", "Mean outcome", "Prediction less outcome"]

    def row(label: str, means: Entry, like: float) -> list[Cell]:
        predicted, observed = means["mean_prediction"], means["mean_outcome"]
        gap, reach = predicted - observed, NORMAL_REACH * means["standard_error"]
        figures = (
            label,
            f"{means['examples']:,}",
            *(score_text(v, like) for v in (predicted, observed)),
        )
        bounds = [gap - reach, gap + reach] if reach else None
        difference = "+" * (gap > 0) + score_text(gap, like), _interval(bounds, like)
        return [*((text, "") for text in figures), difference]

    def size(outcome: Entry) -> float:
        return max(abs(outcome["mean_outcome"]), outcome["outcome_deviation"])

    whole = [row(each["label"], each, size(each)) for each in outcomes]
    bins = [row(each["label"], part, size(each)) for each in outcomes for part in each["bins"]]
    notes = [
        "Each point is a bin of held-out examples with like predictions, and lies on the diagonal "
        "if those are right on average. Intervals are at 95%, and allow for the choice of examples."
    ]
    tables = [Table("", header, whole), Table("Each bin", header, bins)]
    return Section("Calibration", "", notes, tables, plot="calibration")


def _sites(record: Mapping[str, Any]) -> Section:
    comparison = record["site_comparison"]

    def table(score: str) -> Table:
        decides = score == comparison["score"]
        header = ["Site", "ε", "Held out", *_SITE_MODELS.values()]
        rows = [
            [
                (name, ""),
                _epsilon(record["per_client"].get(name, {}), record["privacy"]["server"]),
                (f"{site['examples']:,}", ""),
                *(_score(site.get(model), score) for model in _SITE_MODELS),
                *(_difference(site) if decides else ()),
            ]
            for name, site in comparison["sites"].items()
        ]
        last = ["Federated less alone", "Federated is"] if decides else []
        return Table(score_title(score), header + last, rows)

    notes = [
        "These scores are outside the guarantee. Alone is the same model trained on that site's "
        "examples only, and pooled on those of all sites together, both without noise. A site "
        "with one class is always right alone, by a model that knows no other.",
        _INTERVALS,
    ]
    if not comparison["own_rows"]:
        notes.append("The held-out examples belong to no site, so each is scored on all of them.")
    tables = [table(score) for score in _ordered(record)]
    return Section("Each site, beside training alone", verdict(comparison), notes, tables)


def _clients(per_client: Mapping[str, Entry]) -> Section:
    shown = dict(islice(per_client.items(), _MOST_CLIENTS_SHOWN))
    private = any("noise_multiplier" in entry for entry in shown.values())
    facts = CLIENT_FACTS if private else ("examples",)
    scores = [name for name in score_names(shown.values()) if name not in facts]

    def row(name: str, entry: Entry) -> list[Cell]:
        cells = [name]
        if private and "noise_multiplier" in entry:
            cells += [epsilon_text(entry.get("epsilon")), f"{entry['noise_multiplier']:g}"]
            cells.append(f"{entry.get('training_examples') or 0:,.0f}")
        elif private:
            cells += ["none"] * 3
        cells += [str(entry["examples"])] if scores or not private else []
        cells += [score_text(entry[score]) if score in entry else "none" for score in scores]
        return [(cell, "") for cell in cells]

    header = ["Client", *(["ε", "Noise multiplier", "Trained on"] if private else [])]
    header += ["Examples", *map(score_title, scores)] if scores or not private else []
    notes = ["Each ε is what that client spent, for one of its examples."] if private else []
    if scores:
        notes.append(
            "The scores are outside the guarantee: each comes from one client's held-out "
            "examples, without noise."
        )
    if len(shown) < len(per_client):
        notes.append(
            f"These are the first {len(shown):,}. result.json has all {len(per_client):,}."
        )
    return Section("By client", "", notes, [Table("", header, [row(*c) for c in shown.items()])])


def _groups(column: str, groups: Mapping[str, Entry], record: Mapping[str, Any]) -> Section:
    compared = any(group["pooled"] for group in groups.values())
    deciding = _deciding(record)

    def table(score: str) -> Table:
        decides = compared and score == deciding
        header = [column, "Held out", "Federated", *(["Pooled"] if compared else [])]
        rows = [
            [
                (value, ""),
                (f"{group['examples']:,}", ""),
                _score(group, score),
                *([_score(group.get("pooled"), score)] if compared else []),
                *(_difference(group) if decides else ()),
            ]
            for value, group in groups.items()
        ]
        last = ["Federated less pooled", "Federated is"] if decides else []
        return Table(score_title(score), header + last, rows)

    notes = [
        "These scores are outside the guarantee. "
        + (
            "Pooled is the same model trained on all examples together without noise, so the "
            "difference is what privacy and federation cost that group."
            if compared
            else "Set compare_sites=true to see them beside a model trained without noise."
        ),
        _INTERVALS,
    ]
    tables = [table(score) for score in _ordered(record)]
    return Section(f"By {column}", _most_hurt(column, groups, deciding), notes, tables)


def _most_hurt(column: str, groups: Mapping[str, Entry], score: str) -> str:
    costs = {
        value: -DIRECTIONS[score] * group["difference"]
        for value, group in groups.items()
        if group.get("difference") is not None
    }
    if not costs:
        return ""
    worst = max(costs, key=lambda value: costs[value])
    if costs[worst] <= 0:
        return f"By {score_label(score)}, no group does worse than under the pooled model."
    doubt = ", which may be chance" if groups[worst].get("verdict") == UNCLEAR else ""
    return (
        f"By {score_label(score)}, the group that loses most against the pooled model is "
        f"{column} = {worst}, by {score_text(costs[worst], groups[worst].get(score))}{doubt}."
    )


def _deciding(record: Mapping[str, Any]) -> str:
    comparison = record["site_comparison"]
    return comparison["score"] if comparison else first_known(record["scores"])


def _ordered(record: Mapping[str, Any]) -> list[str]:
    return sorted(record["scores"], key=lambda name: name != _deciding(record))


def _epsilon(own: Entry, worst: Entry) -> Cell:
    """State a client's own ε, or else the run's, which holds for it too."""
    return epsilon_text((own if "noise_multiplier" in own else worst).get("epsilon")), ""


def _score(model: Entry | None, name: str) -> Cell:
    if model is None:
        return "none", ""
    value = model.get(name)
    if value is None:
        return "undefined", ""
    return score_text(value), _interval(model["intervals"].get(name), value)


def _difference(entry: Entry) -> list[Cell]:
    value = entry.get("difference")
    if value is None:
        return [("none", ""), (UNCLEAR, "")]
    interval = entry.get("difference_interval")
    # A small difference has the digits of the scores that it lies between.
    like = max(abs(figure) for figure in (value, 0.01, *(interval or ())))
    text = "+" * (value > 0) + score_text(value, like)
    return [(text, _interval(interval, like)), (entry["verdict"], "")]


def _interval(bounds: list[float] | None, like: float) -> str:
    return " to ".join(score_text(bound, like) for bound in bounds) if bounds else "no interval"
