"""A comparison as a table: for a page, a terminal, a spreadsheet and a paper."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fl_dp.base.errors import warn
from fl_dp.base.terminal import printable
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.folder import spreadsheet_text
from fl_dp.results.report.comparison import (
    PERSONAL,
    Comparison,
    Group,
    answer,
    settings_of,
    terms,
    value_text,
)
from fl_dp.results.report.grid import grid_of
from fl_dp.results.report.latex import latex_table
from fl_dp.results.report.reading import ADVERSARIES, StoredRun
from fl_dp.results.scores import STANDING_SCORES, score_title

_TERMS = ("epsilon", "delta", "unit", "relation")
_RISKS = ("true_positive_rate", "advantage")
_PROJECTED = "ε projected is the deployment's, against the public. The others are the simulation's."
# The most lines of each kind in a brief account. The report has them all.
_FEW = 5
# It has no room for these, unless one is the headline.
_NOT_IN_A_TERMINAL = ("average_precision", "brier")


def main_table(
    comparison: Comparison, *, narrow: bool = False
) -> tuple[list[list[str]], list[str]]:
    """Return the rows, header first, and the footnotes that say what each ε is about."""
    groups, scores = comparison.groups, comparison.scores
    if narrow:
        scores = scores[:1] + [name for name in scores[1:] if name not in _NOT_IN_A_TERMINAL]
    if all(str(g.score("accuracy")) == str(g.score("balanced_accuracy")) for g in groups):
        scores = [name for name in scores if name != "balanced_accuracy"]
    kinds = list(dict.fromkeys(kind for group in groups if (kind := _kind(group))))
    projected = ["ε projected"] * any(group.population for group in groups)
    rows = [["Setting", *projected, "ε public", "ε server", *map(score_title, scores), "Seeds"]]
    personal = {group.is_personal for group in groups}
    for group in groups:
        remarks = ["personal models"] * (group.is_personal and False in personal) + group.marks
        mark = f" [{kinds.index(_kind(group)) + 1}]" if kinds[1:] and _kind(group) else ""
        rows.append(
            [
                ", ".join(filter(None, [comparison.name(group), *remarks])) + mark,
                *(_projected_epsilon(group) for _ in projected),
                *(epsilon_text(group.stated(name)["epsilon"]) for name in ADVERSARIES),
                *(str(group.score(name) or "none") for name in scores),
                str(len(group.runs)),
            ]
        )
    footnotes = [f"[{n}] {kind}" for n, kind in enumerate(kinds, 1)] if kinds[1:] else kinds
    return rows, footnotes + [_PROJECTED] * len(projected) + [PERSONAL] * (personal == {True})


def _projected_epsilon(group: Group) -> str:
    return epsilon_text(group.aimed_at("public")["epsilon"]) if group.population else ""


def _kind(group: Group) -> str:
    return " ".join(
        f"ε {adversary}: {terms(stated)}."
        for adversary in ADVERSARIES
        if (stated := group.stated(adversary))["epsilon"] is not None
    )


def summary_latex(comparison: Comparison) -> str:
    """Write the settings against ε or, where the runs form no such table, a row for each group."""
    count = len(comparison.others)
    left_out = [f"Left out as failed or not finished: {count} of the runs."] * bool(count)
    remark = "Scores are the mean and standard deviation over seeds."
    if grid := grid_of(comparison):
        return latex_table(grid.header, grid.rows, grid.notes + left_out, remark, "c")
    (header, *rows), footnotes = main_table(comparison)
    return latex_table(header, rows, footnotes + left_out, remark)


def summary_csv(comparison: Comparison) -> str:
    """Write a row for each group, then one for each run that counts in none."""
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
        *("scores_of", "remarks"),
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
    row["runs"], row["remarks"] = len(group.runs), ", ".join(group.marks)
    row["scores_of"] = "personal models" if group.is_personal else "global model"
    row["seeds"] = " ".join(str(run.record["config"]["seed"]) for run in group.runs)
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


def show(comparison: Comparison, report: Path | None = None, *, brief: bool = False) -> None:
    """Print the table and the answer, and on standard error what is amiss.

    The jobs of a `brief` one printed nothing, so it has their warnings too.
    """

    def some(lines: list[str]) -> list[str]:
        more = [f"And {len(lines) - _FEW} more, in the report."]
        return lines[:_FEW] + more if brief and len(lines) > _FEW + 1 else lines

    ((first, *header), *rows), footnotes = main_table(comparison, narrow=True)
    footnotes += _about_scores(comparison)
    if brief and (grid := grid_of(comparison)) and grid.rows[1:]:
        (first, *header), footnotes = grid.header, grid.notes
        rows = [[*map(str, row)] for row in grid.rows]
    if rows:
        figures = (Column(Text(name), justify="right", no_wrap=True) for name in header)
        drawn = Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE, pad_edge=False)
        for row in rows:
            drawn.add_row(*map(Text, row))
        Console(width=None if sys.stdout.isatty() else 250).print(drawn)
    for line in [*footnotes, *some([f"Note: {caveat}" for caveat in comparison.noted("caveats")])]:
        print(printable(line), flush=True)
    unseen = comparison.noted("warnings") if brief else []
    for warning in some([f"{_runs_with(w, comparison)}: {w}" for w in unseen]):
        warn(warning)
    for correction, runs in comparison.corrections().items():
        warn(f"{', '.join(str(run.folder) for run in runs)}: {correction}")
    for line in some([_ending(run, comparison) for run in comparison.others]):
        print(line, file=sys.stderr)
    if report is not None:
        print(f"Report: {report}", flush=True)
    if found := answer(comparison):
        print(printable(found), flush=True)


def _about_scores(comparison: Comparison) -> list[str]:
    spread = any(group.runs[1:] for group in comparison.groups)
    deviation = ", and the table's ± is their standard deviation over seeds" * spread
    return [f"Scores are on the {comparison.held_out} set{deviation}."] * bool(comparison.held_out)


def _runs_with(warning: str, comparison: Comparison) -> str:
    groups = [g for g in comparison.groups if any(warning in r.record["warnings"] for r in g.runs)]
    return f"With {comparison.name(groups[0])}" if len(groups) == 1 else "In some runs"


def _ending(run: StoredRun, comparison: Comparison) -> str:
    name = f" ({text})" if (text := comparison.other_name(run)) else ""
    cause = f": {run.error}" if run.error else ""
    return f"{run.status.capitalize()}: {run.folder}{name}{cause}"
