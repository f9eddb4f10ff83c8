"""A comparison, as the terminal shows it."""

import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fl_dp.errors import warn
from fl_dp.notes import as_note
from fl_dp.results.report.answer import answer
from fl_dp.results.report.comparison import Comparison
from fl_dp.results.report.reading import StoredRun
from fl_dp.results.report.tables import main_table
from fl_dp.terminal import printable

# In a brief account, of each kind of line. The report has them all.
_FEW = 5


def show(comparison: Comparison, report: Path | None = None, *, brief: bool = False) -> None:
    """The table and then the answer on standard output, and what is amiss on standard error.

    The jobs of a `brief` one printed nothing, so it has their warnings too.
    """

    def some(lines: list[str]) -> list[str]:
        more = [f"And {len(lines) - _FEW} more, in the report."]
        return lines[:_FEW] + more if brief and len(lines) > _FEW + 1 else lines

    ((first, *header), *rows), footnotes = main_table(comparison)
    if rows:
        figures = (Column(Text(name), justify="right", no_wrap=True) for name in header)
        drawn = Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE, pad_edge=False)
        for row in rows:
            drawn.add_row(*map(Text, row))
        Console(width=None if sys.stdout.isatty() else 250).print(drawn)
    footnotes += _about_scores(comparison)
    for line in [*footnotes, *some([f"Note: {caveat}" for caveat in comparison.noted("caveats")])]:
        print(line, flush=True)
    # The table has each run's ε, so how a target set its noise is no news.
    known = [note for note in comparison.noted("notes") if as_note(note).code == "calibrated"]
    unseen = [w for w in comparison.noted("warnings") if brief and w not in known]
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
    sets = sorted({str(g.record["evaluated_on"]) for g in comparison.groups if g.record["scores"]})
    spread = any(group.runs[1:] for group in comparison.groups)
    deviation = ", and the table's ± is their standard deviation over seeds" * spread
    return [f"Scores are on the {' or the '.join(sets)} set{deviation}."] if sets else []


def _runs_with(warning: str, comparison: Comparison) -> str:
    groups = [g for g in comparison.groups if any(warning in r.record["warnings"] for r in g.runs)]
    return f"With {comparison.name(groups[0])}" if len(groups) == 1 else "In some runs"


def _ending(run: StoredRun, comparison: Comparison) -> str:
    name = f" ({text})" if (text := comparison.other_name(run)) else ""
    cause = f": {run.error}" if run.error else ""
    return f"{run.status.capitalize()}: {run.folder}{name}{cause}"
