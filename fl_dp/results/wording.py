"""Guarantees in plain words."""

import math
from collections.abc import Mapping
from typing import Any

from fl_dp.privacy.guarantee import epsilon_text

# Past this, e^ε exceeds 20,000 and the bound rules out next to nothing.
_WEAK_EPSILON = 10

_ADVERSARIES = {
    "server": "The server, which sees what clients send,",
    "public": "Anyone who sees only the global models",
}
_QUESTIONS = {
    "replace_one": "which data one {unit} holds",
    "zero_out": "whether one {unit}'s data or a zero went in",
}


def headline(adversary: str, stated: Mapping[str, Any]) -> str:
    """The figures of one guarantee, as `Guarantee.as_json` states it."""
    if stated["epsilon"] is None:
        return f"Against the {adversary}: no guarantee"
    own = f", as your own {stated['claimed_by']} claims" if stated.get("claimed_by") else ""
    return (
        f"Against the {adversary}: ε = {epsilon_text(stated['epsilon'])} at δ = "
        f"{stated['delta']:g} (one {stated['unit']}, {stated['relation'].replace('_', '-')}){own}"
    )


def meaning(adversary: str, stated: Mapping[str, Any], risk: Mapping[str, float] | None) -> str:
    """What that guarantee means, in plain words."""
    who = _ADVERSARIES[adversary]
    if stated["epsilon"] is None:
        return f"{who} is not held back, because {stated['reason']}."
    question = _QUESTIONS[stated["relation"]].format(unit=stated["unit"])
    if stated["epsilon"] > _WEAK_EPSILON:
        words = f"{who} may be able to tell {question}: an ε this large promises little."
    else:
        words = f"{who} has a limited ability to tell {question}."
    if risk is None:
        return words
    return (
        f"{words} At {risk['false_positive_rate']:.0%} false alarms the best possible attacker "
        f"detects at most {_percent(risk['true_positive_rate'])} of cases, and their advantage "
        f"over guessing is at most {_percent(risk['advantage'])}."
    )


def describe(privacy: Mapping[str, Any], risk: Mapping[str, Any]) -> str:
    """Both guarantees, each with its meaning."""
    return "\n".join(
        f"{headline(name, privacy[name])}\n  {meaning(name, privacy[name], risk.get(name))}"
        for name in _ADVERSARIES
    )


def projection_heading(projection: Mapping[str, Any]) -> str:
    return (
        f"Projected for {projection['population']:,} clients with {projection['per_round']:,} a "
        "round, and not the guarantee of this model"
    )


def projection_lines(record: Mapping[str, Any]) -> list[str]:
    """Those that follow a run's own guarantees, if it is a projection."""
    if not record.get("projection"):
        return []
    stated = (f"  {headline(name, record['projected_privacy'][name])}" for name in _ADVERSARIES)
    return [f"{projection_heading(record['projection'])}:", *stated]


def _percent(fraction: float) -> str:
    return f"{math.ceil(round(fraction * 1000, 6)) / 10:g}%"
