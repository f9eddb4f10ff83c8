"""A result's coefficients and private scores as rows of text, for a terminal and for a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from fl_dp.results.scores import score_label, score_text, scores_text

DROWNED = "left out"

Entry = Mapping[str, Any]


def coefficient_kind(record: Entry) -> str:
    coefficients = record["coefficients"]
    if "(intercept)" not in coefficients:
        return "Hazard ratio"
    return "Coefficient" if record["target_names"] else "Odds ratio"


def coefficient_rows(record: Entry) -> list[tuple[str, float | None, Sequence[float] | None]]:
    """List each term with its figure and interval. Of ratios, an intercept is none."""
    is_ratio = coefficient_kind(record) != "Coefficient"
    value, interval = ("ratio", "ratio_interval") if is_ratio else ("estimate", "interval")
    return [
        (
            name + (f" (against {each['reference']})" if each.get("reference") is not None else ""),
            each.get(value),
            each.get(interval),
        )
        for name, each in record["coefficients"].items()
        if not (is_ratio and name == "(intercept)")
    ]


def with_interval(value: float | None, interval: Sequence[float] | None) -> tuple[str, str]:
    """Write a figure, and its interval, to two digits of that interval's width."""
    if value is None or interval is None:
        return DROWNED, ""
    width = interval[1] - interval[0]
    places = next((n for n in range(12) if width * 10**n >= 10), 0 if not width else 12)
    texts = [f"{v:,.{places}f}" if abs(v) < 1e12 else f"{v:.3g}" for v in (value, *interval)]
    return texts[0], " to ".join(texts[1:])


def score_cells(scores: Entry) -> dict[str, tuple[str, str]]:
    return {
        name: (DROWNED, "")
        if ends is None
        else (score_text(scores[name]), " to ".join(score_text(e, scores[name]) for e in ends))
        for name, ends in scores["intervals"].items()
    }


def scores_line(scores: Entry) -> str:
    cells = score_cells(scores).items()
    return ", ".join(f"{score_label(name)} {in_line(*cell)}" for name, cell in cells)


def in_line(figure: str, interval: str) -> str:
    return f"{figure} ({interval})" if interval else figure


def finding_lines(record: Entry) -> list[str]:
    lines = []
    if record.get("coefficients"):
        rows = [(name, with_interval(*figures)) for name, *figures in coefficient_rows(record)]  # type: ignore[arg-type]
        width = max((len(name) for name, _ in rows), default=0)
        lines += [f"{coefficient_kind(record)}s, with 95% intervals that include the noise:"]
        lines += [f"  {name:{width}}  {in_line(*cell)}" for name, cell in rows]
    if personal := record.get("personal_scores"):
        lines += [f"The personal models, each on its client's own rows: {scores_text(personal)}"]
    if scores := record.get("private_scores"):
        lines += [f"On the sites' held-out rows, with noise: {scores_line(scores)}"]
        lines += [f"  {site}: {scores_line(own)}" for site, own in scores["sites"].items()]
    if any(DROWNED in line for line in lines):
        lines.append(f"What is {DROWNED} was drowned by the noise, or rests on too few rows.")
    return lines
