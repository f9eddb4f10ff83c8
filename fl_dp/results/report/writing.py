"""The files of a report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fl_dp.atomic import replacing, write_text
from fl_dp.results.folder import REPORT
from fl_dp.results.report.comparison import Comparison
from fl_dp.results.report.pages import comparison_page, run_page
from fl_dp.results.report.plots import learning_curves, rendered, tradeoff
from fl_dp.results.report.reading import StoredRun
from fl_dp.results.report.tables import summary_csv, summary_latex

PLOT_FORMATS = ("png", "pdf")


def write_run_report(run: StoredRun, folder: Path, formats: Sequence[str] = ()) -> None:
    """The page, and its plot as a file in each of `formats`."""
    svg = _plot(lambda: learning_curves(run), folder / "curves", formats) if run.rows else None
    write_text(folder / REPORT, run_page(run, svg))


def write_tables(comparison: Comparison, folder: Path) -> None:
    write_text(folder / "summary.csv", summary_csv(comparison))
    write_text(folder / "summary.tex", summary_latex(comparison))


def write_comparison(comparison: Comparison, folder: Path) -> None:
    write_tables(comparison, folder)
    svg, stem = None, folder / "tradeoff"
    if comparison.scores:
        svg = _plot(lambda: tradeoff(comparison), stem, PLOT_FORMATS)
    write_text(folder / REPORT, comparison_page(comparison, svg, folder))


def _plot(draw: Callable[[], Figure], stem: Path, formats: Sequence[str]) -> bytes:
    """Writes the figure in `formats`, and returns it as SVG."""
    images = rendered(draw, ["svg", *formats])
    for name in formats:
        with replacing(stem.with_suffix(f".{name}")) as file:
            file.write(images[name])
    return images["svg"]
