"""A description as a page, a spreadsheet and a table for a paper."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from fl_dp.base.notes import Note
from fl_dp.results.description import FOOTNOTE, Entry, groups_of, value_text, wide_table
from fl_dp.results.findings import DROWNED, in_line
from fl_dp.results.folder import DESCRIPTION_PAGES, spreadsheet_text
from fl_dp.results.report.latex import latex_table
from fl_dp.results.report.plots import histograms, rendered, survival_curves
from fl_dp.results.report.reading import ADVERSARIES
from fl_dp.results.report.templates import DESCRIPTION, embedded, template
from fl_dp.results.report.writing import guarantee_words
from fl_dp.results.wording import collusion_lines, headline

SEEDED = (
    "Its noise is seeded: whoever has or guesses its settings can subtract it. Describe the data "
    "again with dp.secure_rng=true."
)
# The page draws so many histograms. The spreadsheet has all.
_MOST_DRAWN = 30


def description_files(record: Entry) -> dict[str, str]:
    header, rows = wide_table(record)
    numbers = [item for item in record["columns"].items() if "histogram" in item[1]][:_MOST_DRAWN]
    curves = {name: part["survival"] for name, part in groups_of(record) if "survival" in part}
    drawings: dict[str, Any] = {
        "Kaplan–Meier curves": curves and (lambda: survival_curves(curves, record["time"])),
        "Histograms of all rows": numbers and (lambda: histograms(dict(numbers), value_text)),
    }
    page = template(DESCRIPTION).render(
        title="Description of the data",
        about=" · ".join(filter(None, [record["name"], record["date"]])),
        alerts=bars_of(record["seeded_noise"], [*map(Note.from_json, record["notes"])]),
        header=header,
        rows=rows,
        footnote=FOOTNOTE,
        plots={n: embedded(rendered(draw, ["svg"])["svg"]) for n, draw in drawings.items() if draw},
        pair=[guarantee_words(a, record["privacy"][a], record["risk"][a]) for a in ADVERSARIES],
        collusion=collusion_lines(record),
        caveats=record["caveats"],
    )
    cells = [[in_line(*cell) for cell in row] for row in rows]
    notes = [
        *FOOTNOTE.replace(". ", ".\n").splitlines(),
        headline("public", record["privacy"]["public"]),
    ]
    latex = latex_table(header, cells, notes, "Figures have noise, and a 95% interval for it.")
    return dict(zip(DESCRIPTION_PAGES, (page, _spreadsheet(record), latex), strict=True))


def bars_of(seeded: bool, notes: list[Note]) -> list[str]:
    """List the reasons why a description has no guarantee to rely on."""
    return [SEEDED] * seeded + [str(note) for note in notes if note.kind.bar]


def _spreadsheet(record: Entry) -> str:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["group", "column", "figure", "of", "value", "low", "high", "note"])
    for group, part in groups_of(record):
        for *names, value, ends in _figures(part, record["time"]):
            figures = ["", "", "", DROWNED] if value is None else [value, *ends, ""]
            writer.writerow([*(spreadsheet_text(name) for name in (group, *names)), *figures])
    return table.getvalue()


def _figures(part: Entry, time: str) -> Iterator[tuple[Any, ...]]:
    """Yield the column, the kind of figure, what it is of, its value and its interval."""
    yield "", "count", "", part["count"], part["count_interval"]
    for name, column in part["columns"].items():
        for kind in (kind for kind in ("mean", "deviation", "missing") if kind in column):
            yield name, kind, "", column[kind], column[f"{kind}_interval"]
        for kind in (kind for kind in ("quantile", "count", "share") if f"{kind}s" in column):
            values, intervals = column[f"{kind}s"], column[f"{kind}_intervals"]
            absent = (n for n in column["left_out"] if kind != "quantile" or n not in column)
            for key in (*values, *absent):
                yield name, kind, key, values.get(key), intervals.get(key)
        for each in column.get("histogram", ()):
            ends = [(word, each[word]) for word in ("from", "below") if each[word] is not None]
            span = ", ".join(f"{word} {value_text(column, end)}" for word, end in ends)
            yield name, "histogram", span, each["count"], each["count_interval"]
    for at, *figures in zip(*part.get("survival", {}).values(), strict=True):
        yield time, "survival", f"{at:.12g}", *figures
