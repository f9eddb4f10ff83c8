"""The figures: their style, and those of one run and of a description."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fl_dp.privacy.query import NORMAL_REACH
from fl_dp.results.findings import DROWNED, coefficient_kind, coefficient_rows
from fl_dp.results.folder import Row
from fl_dp.results.report.reading import StoredRun
from fl_dp.results.scores import score_label, score_title

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MARKERS = "osD^vP*"
DARK = "#222222"
_STYLE = {
    # A $ in a user's text is a dollar.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fl-dp",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "savefig.dpi": 160,
}
_PANELS = {
    "Loss": ("loss",),
    "ε spent": ("epsilon_server", "epsilon_public"),
    "Median norm, and its bound": ("median_update_norm", "clipping_norm"),
    "Fraction clipped": ("clipped_fraction",),
    "Signal-to-noise ratio": ("signal_to_noise",),
}
_LINES = {
    "epsilon_server": "server",
    "epsilon_public": "public",
    "median_update_norm": "median",
    "clipping_norm": "bound",
}
# Each quantity has its own units, and so a panel. The page's table has any others.
_MOST_QUANTITIES = 3
_LONGEST_TITLE = 30


def rendered(draw: Callable[[], Figure], formats: Sequence[str]) -> dict[str, bytes]:
    """Draw the figure in each format, whatever the caller's own matplotlib settings."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, files = draw(), {name: io.BytesIO() for name in formats}
        for name, file in files.items():
            figure.savefig(file, format=name)
            # Laid out now, and doing that again for each format would double the time.
            figure.set_layout_engine(None)
    return {name: file.getvalue() for name, file in files.items()}


def learning_curves(run: StoredRun) -> Figure:
    figure = Figure(figsize=(10.5, 5.8))
    # Fixed margins, because a layout engine would double what each run pays for its report.
    figure.subplots_adjust(0.07, 0.09, 0.985, 0.94, wspace=0.28, hspace=0.42)
    # A run that could not be scored at its end still has the column of accuracy.
    headline = next((name for name in run.record["scores"] if name != "loss"), "accuracy")
    first = textwrap.fill(score_title(headline), 36, max_lines=1, placeholder="…"), (headline,)
    for place, (title, columns) in enumerate([first, *_PANELS.items()], 1):
        axes = figure.add_subplot(2, 3, place, title=title)
        _by_round(axes, run.rows, columns)
    return figure


def _by_round(axes: Axes, rows: Sequence[Row], columns: Sequence[str]) -> None:
    epsilons, shown = "epsilon_server" in columns, []
    for column, colour, dashes in zip(columns, COLOURS, ("-", "--"), strict=False):
        known = [row for row in rows if row[column] is not None]
        values = [row[column] for row in known]
        label = _LINES.get(column, "") + (": no guarantee" if epsilons and not known else "")
        if known or epsilons:
            rounds, marker = [row["round"] for row in known], "." if len(known) < 20 else ""
            axes.plot(rounds, values, color=colour, linestyle=dashes, marker=marker, label=label)
        shown += values
    if not shown:
        _leave_blank(axes, "No guarantee" if epsilons else "Does not apply to this run")
        return
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    if "clipped_fraction" in columns:
        axes.set_ylim(-0.03, 1.03)
    elif min(shown) > 0 and max(shown) > 50 * min(shown):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plain_number)
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    elif columns[1:]:
        axes.set_ylim(0, 1.1 * max(shown) or 1)
    if columns[1:]:
        axes.legend()


def calibration_curves(calibration: Mapping[str, Any]) -> Figure:
    """Plot each bin's mean outcome against its mean prediction."""
    outcomes, is_risk = calibration["outcomes"], calibration["kind"] == "risk"
    panels = [outcomes] if is_risk else [[each] for each in outcomes[:_MOST_QUANTITIES]]
    figure = Figure(figsize=(10.5, 3.6))
    margin = 0.16 * (_MOST_QUANTITIES - len(panels))
    figure.subplots_adjust(0.08 + margin, 0.14, 0.985 - margin, 0.91, wspace=0.34)
    for place, shown in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), place)
        name = _short(shown[0]["label"])
        name = f"Risk of {name}" if is_risk else name
        # With a place given, matplotlib lays out no ticks to find one.
        axes.set_title("Each outcome, with points sized by examples" if shown[1:] else name, y=1)
        axes.set_xlabel("Predicted risk" if is_risk else "Mean prediction")
        axes.set_ylabel("Observed share" if is_risk else "Mean outcome")
        _bins(axes, [part for each in shown for part in each["bins"]], joined=not shown[1:])
        if is_risk:
            top = min(axes.get_ylim()[1], 1.02)
            axes.set(xlim=(-0.02 * top, top), ylim=(-0.02 * top, top))
    return figure


def _bins(axes: Axes, bins: Sequence[Mapping[str, Any]], *, joined: bool) -> None:
    predicted, observed = (
        [part[key] for part in bins] for key in ("mean_prediction", "mean_outcome")
    )
    ends = [min(*predicted, *observed), max(*predicted, *observed)]
    axes.axline((ends[0], ends[0]), slope=1, color="#888888", linestyle="--", linewidth=1)
    if joined:
        reaches = [NORMAL_REACH * part["standard_error"] for part in bins]
        axes.errorbar(predicted, observed, reaches, color=COLOURS[0], marker="o", markersize=4)
    else:
        areas = [4 * part["examples"] ** 0.5 for part in bins]
        scale = min(1, 150 / max(areas))
        sizes = [scale * area for area in areas]
        axes.scatter(predicted, observed, sizes, COLOURS[0], alpha=0.5, linewidths=0)
    # The same range each way, so that the diagonal is one.
    axes.update_datalim([(end, end) for end in ends])
    axes.autoscale_view()
    axes.set_xlim(axes.get_ylim())
    axes.locator_params(nbins=5)


def forest(record: Mapping[str, Any]) -> Figure:
    """Plot each coefficient with its interval, and ratios on a logarithmic axis."""
    rows, kind = coefficient_rows(record), coefficient_kind(record)
    rows = [row for row in rows if row[0] != "(intercept)"]
    figure = Figure(figsize=(10.5, 1 + 0.28 * len(rows)), layout="constrained")
    axes, is_ratio = figure.subplots(), kind != "Coefficient"
    axes.axvline(int(is_ratio), color="#888888", linestyle="--", linewidth=1)
    for place, (_, value, interval) in enumerate(rows):
        if value is not None and interval is not None:
            axes.plot(interval, [place, place], color=COLOURS[0])
            axes.plot(value, place, "s", color=COLOURS[0], markersize=5)
    names = [_short(name, 60) + f": {DROWNED}" * (value is None) for name, value, _ in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{kind}, with its 95% interval")
    if is_ratio:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        steps = ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
        axes.xaxis.set_major_locator(steps if high > 5 * low else ticker.MaxNLocator(7))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.xaxis.set_major_formatter(plain_number)
    return figure


def histograms(columns: Mapping[str, Mapping[str, Any]], ticks: Callable[..., str]) -> Figure:
    """Plot each column's bins, with their intervals. `ticks` writes an edge of a column."""
    rows = -(-len(columns) // 3)
    figure = Figure(figsize=(10.5, 2.4 * rows), layout="constrained")
    for place, (name, column) in enumerate(columns.items(), 1):
        axes, bins = figure.add_subplot(rows, 3, place, title=_short(name)), column["histogram"]
        for at, each in enumerate(bins):
            if each["count"] is None:
                axes.plot(at + 0.5, 0, "x", color="#888888", clip_on=False)
            else:
                axes.bar(at + 0.5, each["count"], 0.95, color=COLOURS[5])
                axes.plot([at + 0.5] * 2, each["count_interval"], color=DARK, linewidth=1)
        marked = range(1, len(bins), -(-len(bins) // (3 if column["kind"] == "date" else 5)))
        axes.set_xticks(marked, [ticks(column, bins[at]["from"]) for at in marked])
        axes.set(xlim=(0, len(bins)), ylim=(0, None))
    return figure


def survival_curves(curves: Mapping[str, Mapping[str, Any]], time: str) -> Figure:
    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    axes, lines = figure.subplots(), []
    for curve, colour, marker in zip(curves.values(), cycle(COLOURS), cycle(MARKERS)):
        times, (lows, highs) = [0, *curve["times"]], zip((1, 1), *curve["intervals"], strict=True)
        lines += axes.plot(times, [1, *curve["estimates"]], color=colour, marker=marker, ms=3)
        axes.fill_between(times, lows, highs, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=_short(time), ylabel="Share without the event", xlim=(0, None), ylim=(0, 1.02))
    axes.legend(lines, [*map(_short, curves)])
    return figure


def _short(name: str, most: int = _LONGEST_TITLE) -> str:
    name = score_label(name)
    return name if len(name) <= most else f"{name[: most - 1]}…"


def plain_number(value: float, _position: float) -> str:
    return f"{value:,.0f}" if 1e6 <= value <= 1e10 else f"{value:,g}"


def _leave_blank(axes: Axes, reason: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, reason, ha="center", color="#666666", transform=axes.transAxes)
