"""The files of a report, by their names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fl_dp.results.folder import COMPARISON_PLOT, PLOT_FORMATS, REPORT, TABLES
from fl_dp.results.report.comparison import Comparison
from fl_dp.results.report.pages import comparison_page, run_page
from fl_dp.results.report.plots import learning_curves, rendered, tradeoff
from fl_dp.results.report.reading import StoredRun
from fl_dp.results.report.tables import summary_csv, summary_latex

Files = dict[str, str | bytes]


def run_files(run: StoredRun, formats: Sequence[str] = ()) -> Files:
    """The page, and its plot in each of `formats`."""
    svg, plots = _plot(lambda: learning_curves(run), "curves", formats) if run.rows else (None, {})
    return plots | {REPORT: run_page(run, svg)}


def table_files(comparison: Comparison) -> Files:
    return dict(zip(TABLES, (summary_csv(comparison), summary_latex(comparison)), strict=True))


def comparison_files(comparison: Comparison, folder: Path) -> Files:
    """The page's links lead from `folder`."""
    svg, plots = None, Files()
    if comparison.scores:
        svg, plots = _plot(lambda: tradeoff(comparison), COMPARISON_PLOT, PLOT_FORMATS)
    return table_files(comparison) | plots | {REPORT: comparison_page(comparison, svg, folder)}


def _plot(draw: Callable[[], Figure], stem: str, formats: Sequence[str]) -> tuple[bytes, Files]:
    """The figure as SVG, and as a file in each of `formats`."""
    images = rendered(draw, ["svg", *formats])
    return images["svg"], {f"{stem}.{name}": images[name] for name in formats}
