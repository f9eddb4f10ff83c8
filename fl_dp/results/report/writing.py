"""Make the files of a report: its page, its plots and its tables.

A page is one file, with its plots inside it, that asks for nothing from the network.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matplotlib.figure import Figure

from fl_dp.results.folder import COMPARISON_PLOT, OUTCOMES, PLOT_FORMATS, REPORT, TABLES
from fl_dp.results.report.breakdown import sections
from fl_dp.results.report.comparison import (
    Comparison,
    Settings,
    answer,
    described,
    settings_of,
)
from fl_dp.results.report.grid import grid_of
from fl_dp.results.report.plots import (
    calibration_curves,
    forest,
    learning_curves,
    rendered,
)
from fl_dp.results.report.reading import ADVERSARIES, StoredRun
from fl_dp.results.report.tables import main_table, summary_csv, summary_latex
from fl_dp.results.report.templates import COMPARISON, RUN, embedded, template
from fl_dp.results.report.tradeoff import caption, tradeoff
from fl_dp.results.wording import collusion_lines, headline, meaning, projection_lines

_ENDINGS = {
    "finished": "",
    "budget_exhausted": "This run stopped early, with its privacy budget spent.",
    "interrupted": "This run was interrupted, so its scores are not final.",
    "failed": "This run failed, so its scores are not final.",
}
_MAIN_KEYS = (
    "name",
    *("given.train_data", "data.name", "data.path", "given.model", "model.name", "model._target_"),
    *("given.task", "given.algorithm", "given.noise", "given.sampler"),
    *("clients.count", "clients.per_round", "rounds", "dp.mechanism", "dp.trust", "seed"),
)

Files = dict[str, str | bytes]


def run_files(run: StoredRun, formats: Sequence[str] = ()) -> Files:
    """Return a run's page, and its plot in each of `formats`, by file name."""
    svg, plots = _plot(lambda: learning_curves(run), "curves", formats) if run.rows else (None, {})
    stored = run.record["calibration"]
    calibration = rendered(lambda: calibration_curves(stored), ["svg"])["svg"] if stored else None
    terms = None
    if run.record["coefficients"]:
        terms, files = _plot(lambda: forest(run.record), "forest", formats)
        plots |= files
    return plots | {REPORT: run_page(run, svg, calibration, terms)}


def table_files(comparison: Comparison) -> Files:
    return dict(zip(TABLES, (summary_csv(comparison), summary_latex(comparison)), strict=True))


def comparison_files(comparison: Comparison, folder: Path) -> Files:
    """Return the page, plots and tables of a comparison that will lie in `folder`, by file name."""
    svg, plots = None, Files()
    if comparison.scores:
        svg, plots = _plot(lambda: tradeoff(comparison), COMPARISON_PLOT, PLOT_FORMATS)
    return table_files(comparison) | plots | {REPORT: comparison_page(comparison, svg, folder)}


def run_page(
    run: StoredRun, svg: bytes | None, calibration: bytes | None = None, terms: bytes | None = None
) -> str:
    record = run.record
    settings = {"seed": record["config"]["seed"]} | settings_of(run)
    return template(RUN).render(
        title="Report of a run",
        about=_about(settings),
        run=run,
        record=record,
        ending=_ENDINGS[run.status],
        sections=sections(record),
        pair=[
            guarantee_words(name, record["privacy"][name], record["risk"][name])
            for name in ADVERSARIES
        ],
        collusion=collusion_lines(record),
        projection=projection_lines(record),
        outcomes=OUTCOMES,
        plot=embedded(svg),
        calibration=embedded(calibration),
        forest=embedded(terms),
        settings=settings,
    )


def comparison_page(comparison: Comparison, svg: bytes | None, folder: Path) -> str:
    """Render a page that will lie in `folder`, from where it links to the runs' own."""

    def located(run: StoredRun) -> tuple[str, str | None]:
        path = Path(os.path.relpath(run.folder, folder.resolve()))
        has_page = run.record and (run.folder / REPORT).exists()
        address = quote(os.fsencode((path / REPORT).as_posix())) if has_page else None
        return str(run.folder if ".." in path.parts else path), address

    groups = comparison.groups
    first = groups[0].settings if groups else {}
    shared = {key: value for key, value in first.items() if key not in comparison.keys}
    rows, footnotes = main_table(comparison)
    return template(COMPARISON).render(
        title="What privacy costs",
        about=_about(shared),
        comparison=comparison,
        answer=answer(comparison),
        located=located,
        caption=svg and caption(comparison),
        grid=grid_of(comparison),
        plot=embedded(svg),
        rows=rows,
        footnotes=footnotes,
        given=any(g.record["given"] and not g.record["identity"] for g in groups),
        pairs=[[guarantee_words(a, g.stated(a), g.risk(a)) for a in ADVERSARIES] for g in groups],
        shared=shared,
    )


def _about(settings: Settings) -> str:
    return " · ".join(described(settings, _MAIN_KEYS))


def guarantee_words(
    adversary: str, stated: dict[str, Any], risk: dict[str, float] | None
) -> list[str]:
    return [headline(adversary, stated), meaning(adversary, stated, risk)]


def _plot(draw: Callable[[], Figure], stem: str, formats: Sequence[str]) -> tuple[bytes, Files]:
    """Return the figure as SVG, and as a file in each of `formats`."""
    images = rendered(draw, ["svg", *formats])
    return images["svg"], {f"{stem}.{name}": images[name] for name in formats}
