"""A comparison as a table: for a page or a terminal, for a spreadsheet, and for a paper."""

import csv
import io
from typing import Any

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.metrics import spreadsheet_text
from fl_dp.results.report.comparison import (
    Comparison,
    Group,
    settings_of,
    terms,
    value_text,
)
from fl_dp.results.report.reading import ADVERSARIES
from fl_dp.results.scores import STANDING_SCORES, score_title

_TERMS = ("epsilon", "delta", "unit", "relation")
_RISKS = ("true_positive_rate", "advantage")
_PROJECTED = "ε projected is the deployment's, against the public. The others are the simulation's."
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"ε": r"$\varepsilon$", "δ": r"$\delta$", "±": r"$\pm$"}
)


def main_table(comparison: Comparison) -> tuple[list[list[str]], list[str]]:
    """The rows, header first, and the footnotes that say what each ε is about."""
    groups, scores = comparison.groups, comparison.scores
    if all(str(g.score("accuracy")) == str(g.score("balanced_accuracy")) for g in groups):
        scores = [name for name in scores if name != "balanced_accuracy"]
    kinds = list(dict.fromkeys(kind for group in groups if (kind := _kind(group))))
    projected = ["ε projected"] * any(group.population for group in groups)
    rows = [["Setting", *projected, "ε public", "ε server", *map(score_title, scores), "Seeds"]]
    for group in groups:
        mark = f" [{kinds.index(_kind(group)) + 1}]" if kinds[1:] and _kind(group) else ""
        rows.append(
            [
                comparison.name(group) + mark,
                *(_projected_epsilon(group) for _ in projected),
                *(epsilon_text(group.stated(name)["epsilon"]) for name in ADVERSARIES),
                *(str(group.score(name) or "none") for name in scores),
                str(len(group.runs)),
            ]
        )
    footnotes = [f"[{n}] {kind}" for n, kind in enumerate(kinds, 1)] if kinds[1:] else kinds
    return rows, footnotes + [_PROJECTED] * len(projected)


def _projected_epsilon(group: Group) -> str:
    return epsilon_text(group.aimed_at("public")["epsilon"]) if group.population else ""


def _kind(group: Group) -> str:
    return " ".join(
        f"ε {adversary}: {terms(stated)}."
        for adversary in ADVERSARIES
        if (stated := group.stated(adversary))["epsilon"] is not None
    )


def summary_latex(comparison: Comparison) -> str:
    (header, *rows), footnotes = main_table(comparison)
    if comparison.others:
        footnotes.append(
            f"Left out as failed or not finished: {len(comparison.others)} of the runs."
        )

    def line(cells: list[str]) -> str:
        # In braces, so that a leading [ or * is not read as an option of the line break before it.
        return " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs}. Scores are the mean and standard deviation over seeds.",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        *(r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"),
        *(
            rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {_latex(n)}}} \\"
            for n in footnotes
        ),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def summary_csv(comparison: Comparison) -> str:
    """A row for each group, then one for each run that counts in none."""
    own_scores = [name for name in comparison.score_names if name not in STANDING_SCORES]
    columns = [
        *("setting", "status", "runs", "seeds", "evaluated_on"),
        *(f"{name}_{part}" for name in STANDING_SCORES for part in ("mean", "std")),
        *(f"{term}_{adversary}" for adversary in ADVERSARIES for term in (*_TERMS, *_RISKS)),
        *("noise_multiplier", "laplace_scale", *comparison.keys, "error", "folders"),
        *(f"{name}_{part}" for name in own_scores for part in ("mean", "std")),
        *(
            f"projected_epsilon_{a}"
            for a in ADVERSARIES
            if any(g.population for g in comparison.groups)
        ),
    ]
    rows = [_group_row(group) | {"setting": comparison.name(group)} for group in comparison.groups]
    for run in comparison.others:
        row = {"status": run.status, "runs": 1, "error": run.error, "folders": str(run.folder)}
        settings = settings_of(run) if run.record else {}
        rows.append(settings | row | {"setting": comparison.other_name(run)})
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return table.getvalue()


def _group_row(group: Group) -> dict[str, Any]:
    shared = ("status", "evaluated_on", "noise_multiplier", "laplace_scale")
    row = group.settings | {key: group.record[key] for key in shared}
    row["runs"] = len(group.runs)
    row["seeds"] = " ".join(str(run.record["config"].get("seed")) for run in group.runs)
    row["folders"] = " ".join(str(run.folder) for run in group.runs)
    for name in group.record["scores"]:
        if score := group.score(name):
            row |= {f"{name}_mean": score.mean, f"{name}_std": score.deviation}
    for adversary in ADVERSARIES:
        figures = group.stated(adversary) | (group.risk(adversary) or {})
        row |= {f"{key}_{adversary}": value for key, value in figures.items()}
        if group.population:
            row[f"projected_epsilon_{adversary}"] = group.aimed_at(adversary)["epsilon"]
    return row


def _cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    return spreadsheet_text(value_text(value))
