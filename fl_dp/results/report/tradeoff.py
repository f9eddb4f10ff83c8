"""The figure of many runs: the headline score against ε or a population, with the baselines."""

import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.comparison import CLIPPING_ONLY, NEAR, NO_DP, Comparison, Group, Score
from fl_dp.results.report.lines import Line, lines_of
from fl_dp.results.report.plots import COLOURS, DARK, MARKERS, plain_number
from fl_dp.results.scores import score_title

_TITLES = {"public": "Against anyone who sees the models", "server": "Against the server"}
_BOTH = "Against the public and the server alike"
_LEVELS = {NO_DP: ("dashed", DARK), CLIPPING_ONLY: ("dotted", "#555555")}
# For the curves of one setting whose ε's do not compare.
_DASHES = ("-", "--", "-.", ":")
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_MOST_TICKS, _WIDEST_LABEL = 7, 70
# A marked score so many times beyond all others would flatten their curves.
_OFF_THE_SCALE = 10
# In inches. The least width is about that of a paper's text.
_PANEL, _BESIDE, _MARGIN, _LEAST_WIDTH, _HEIGHT = 3.7, 1.3, 0.7, 6.4, 3.3
_LETTER, _HANDLE, _LEGEND_ROW = 0.075, 0.6, 0.22

Curves = dict[tuple[str, str], list[Group]]


def tradeoff(comparison: Comparison) -> Figure:
    """Plot a curve for each setting. One has its baselines as lines across, and several beside."""
    return _Drawing(comparison).figure


def caption(comparison: Comparison) -> str:
    lines, _ = lines_of(comparison)
    kinds = [_LEVELS[kind][0] for kind in _LEVELS if any(kind in each.baselines for each in lines)]
    which = "" if lines[1:] else f"{' and '.join(kinds)} "
    have = "baselines have" if lines[1:] or kinds[1:] else "baseline has"
    return (
        "A smaller ε is more private. Points are means over seeds; bars and bands reach one "
        "standard deviation each way." + f" The {which}{have} no guarantee." * bool(kinds)
    )


def _panels(comparison: Comparison) -> dict[str, tuple[str, Curves]]:
    """Return the panels by title. The server's ε gets one only if it would show other curves.

    The panel without a title has that ε on a second axis.
    """
    found = {
        adversary: {key: c for key, c in comparison.curves(adversary).items() if not c[0].baseline}
        for adversary in _TITLES
    }
    groups = [group for curves in found.values() for each in curves.values() for group in each]
    if comparison.by_population or not groups:
        return {_TITLES["public"]: ("public", found["public"])}
    if all(group.holds_alike for group in groups):
        return {_BOTH: ("public", found["public"])}
    if _servers_ticks(comparison):
        return {"": ("public", found["public"])}
    return {_TITLES[name]: (name, curves) for name, curves in found.items() if curves}


def _servers_ticks(comparison: Comparison) -> dict[float, float]:
    """Map each public ε to the server's, if one axis can be read both ways. Else return none."""
    groups = [group for group in comparison.groups if not group.baseline]
    found = defaultdict(list)
    for group in groups:
        public, server = (group.shown_epsilon(adversary) for adversary in _TITLES)
        if public is None or server is None:
            return {}
        found[public].append(server)
    is_alike = len({tuple(comparison.about(g, name) for name in _TITLES) for g in groups}) == 1
    if not is_alike or any(min(each) < NEAR * max(each) for each in found.values()):
        return {}
    ticks = {public: max(each) for public, each in found.items()}
    return ticks if _stand_apart([*ticks], max(ticks.values())) else {}


class _Drawing:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._lines = comparison, lines_of(comparison)[0]
        self._legend: dict[int, tuple[str, Any]] = {}
        self._remarks: dict[str, Any] = {}
        self._personal = {line.first.is_personal for line in self._lines}
        self.figure, panels = Figure(layout="constrained"), _panels(comparison)
        is_beside = len(self._lines) > 1 and any(line.baselines for line in self._lines)
        if is_beside and not any(curves for _, curves in panels.values()):
            panels = {}
        widths = [_PANEL] * len(panels) + [_BESIDE] * is_beside
        row = self.figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
        for axes, (title, (adversary, curves)) in zip(row[0], panels.items(), strict=False):
            self._panel(axes, title, adversary, curves)
        if is_beside:
            self._baselines_beside(row[0][-1])
        elif self._lines:
            self._baselines_across(row[0], self._lines[0])
        whose = " of personal models" * (self._personal == {True})
        label = f"{score_title(comparison.scores[0])}{whose} on the {comparison.held_out} set"
        row[0][0].set_ylabel(textwrap.fill(label, 32))
        self._finish(max(sum(widths) + _MARGIN, _LEAST_WIDTH))

    def _panel(self, axes: Axes, title: str, adversary: str, curves: Curves) -> None:
        if not curves:
            axes.set(xticks=[], xlabel="No run has a guarantee")
            return
        comparison = self._comparison
        names = [comparison.line_name(line.first) for line in self._lines]
        # The axis states the terms that all curves share, and a legend in the panel the rest.
        each = [_powers(about).split(", ") for _, about in curves]
        shared = [part for part in each[0] if all(part in parts for parts in each)]
        groups = [group for curve in curves.values() for group in curve]
        spans = [_span(curve, adversary) for curve in (groups, *curves.values())]
        if comparison.by_population and len(set(spans)) > 1:
            each = [[f"ε of {span}", *parts] for span, parts in zip(spans[1:], each, strict=True)]
        own_terms = [", ".join(part for part in parts if part not in shared) for parts in each]
        seen, drawn = Counter[str](), []
        for (name, _), curve in curves.items():
            positions = [comparison.position(group, adversary) for group in curve]
            dashes = _DASHES[seen[name] % len(_DASHES)]
            drawn.append(self._points(axes, positions, curve, names.index(name), dashes))
            seen[name] += 1
        if any(own_terms):
            labels = [textwrap.fill(text or "as on the axis", 40) for text in own_terms]
            axes.legend(drawn, labels, fontsize="small", frameon=True)

        about = f" ({', '.join(shared)})" * bool(shared)
        positions = [comparison.position(group, adversary) for group in groups]
        targets = [group.target_met(adversary) for group in groups]
        _rising_axis(axes, positions)
        label, ticks = f"ε{about}", set(filter(None, targets)) if all(targets) else set()
        if comparison.by_population:
            title = f"At a public ε of {spans[0]}{about}"
            label, ticks = "Clients in the deployment", set(positions)
        axes.set(title=textwrap.fill(title, 50), xlabel=textwrap.fill(label, 48))
        if _stand_apart([*ticks], max(positions)):
            axes.set_xticks(sorted(ticks))
        if not title:
            axes.set_xlabel(textwrap.fill(f"ε against the public{about}", 58))
            self._servers_axis(axes, groups[0])

    def _servers_axis(self, axes: Axes, group: Group) -> None:
        ticks, top = _servers_ticks(self._comparison), axes.secondary_xaxis("top")
        top.set_xticks([*ticks], [*map(epsilon_text, ticks.values())])
        top.xaxis.set_minor_locator(ticker.NullLocator())
        about = _powers(self._comparison.about(group, "server"))
        top.set_xlabel(textwrap.fill(f"ε against the server ({about})", 58))

    def _points(
        self,
        axes: Axes,
        positions: Sequence[float],
        groups: Sequence[Group],
        look: int,
        dashes: str,
    ) -> Any:
        """Draw groups as points. A marked one is hollow, and one with no score is a cross."""
        # The markers outnumber the colours by one, so pairs of them seldom repeat.
        colour, marker = COLOURS[look % len(COLOURS)], MARKERS[look % len(MARKERS)]
        scores = [self._score(group) or Score(math.nan, None) for group in groups]
        means, deviations = [s.mean for s in scores], [s.deviation or 0 for s in scores]
        looks: Any = {"color": colour, "marker": marker, "markersize": 5, "linestyle": dashes}
        drawn = axes.errorbar(positions, means, deviations, capsize=3, **looks)
        line = self._lines[look]
        name = line.name + ", personal" * (line.first.is_personal and False in self._personal)
        self._legend.setdefault(look, (name, drawn))
        for position, mean, group in zip(positions, means, groups, strict=True):
            if math.isnan(mean):
                foot = axes.get_xaxis_transform()
                axes.plot(position, 0.03, "x", color=colour, transform=foot, clip_on=False)
                self._remark("x", group.marks or ["no score"])
            elif group.marks:
                axes.plot(position, mean, marker, color=colour, mfc="white", ms=7, zorder=3)
                self._remark("o", group.marks)
        return drawn

    def _remark(self, marker: str, marks: list[str]) -> None:
        self._remarks.setdefault(marker, {}).update(dict.fromkeys(marks))

    def _score(self, group: Group) -> Score | None:
        name = self._comparison.scores[0]
        score = group.score(name)
        if not (score and group.marks):
            return score
        sound = [s.mean for g in self._comparison.groups if not g.marks and (s := g.score(name))]
        is_off = sound and abs(score.mean) > _OFF_THE_SCALE * max(1, *map(abs, sound))
        return None if is_off else score

    def _baselines_beside(self, axes: Axes) -> None:
        kinds = [k for k in reversed(_LEVELS) if any(k in line.baselines for line in self._lines)]
        for look, line in enumerate(self._lines):
            shift = 0.7 * ((look + 0.5) / len(self._lines) - 0.5)
            if line.baselines:
                positions = [kinds.index(kind) + shift for kind in line.baselines]
                self._points(axes, positions, [*line.baselines.values()], look, "none")
        axes.set_xticks(range(len(kinds)), [kind.replace(" ", "\n") for kind in kinds])
        axes.set(xlim=(-0.55, len(kinds) - 0.45), title="Baselines")
        axes.xaxis.grid(False)

    def _baselines_across(self, panels: Sequence[Axes], line: Line) -> None:
        for kind, (dashes, colour) in _LEVELS.items():
            if (group := line.baselines.get(kind)) is None:
                continue
            level, drawn = self._score(group), Line2D([], [], linestyle="none")
            for axes in panels if level else ():
                drawn = _level(axes, level, colour, dashes)
            shown = ", ".join([str(level)] * bool(level) + group.marks) or "no score"
            self._legend[len(self._legend)] = f"{kind}: {shown}", drawn

    def _finish(self, width: float) -> None:
        entries = [self._legend[place] for place in sorted(self._legend)]
        for marker, marks in self._remarks.items():
            sign = Line2D([], [], color=DARK, marker=marker, mfc="white", linestyle="none")
            entries.append(("; ".join(marks), sign))
        labels = [textwrap.fill(label, _WIDEST_LABEL, max_lines=3) for label, _ in entries]
        rows = [row for label in labels for row in label.splitlines()] or [""]
        widths = [_HANDLE + _LETTER * len(row) for row in rows]
        across = len(labels) if sum(widths) < width else int(width / max(widths))
        across = max(1, min(across, len(labels)))
        if labels:
            handles = [handle for _, handle in entries]
            self.figure.legend(handles, labels, loc="outside lower center", ncols=across)
        height = _HEIGHT + _LEGEND_ROW * math.ceil(len(rows) / across)
        self.figure.set_size_inches(max(width, *widths), height)


def _span(groups: Sequence[Group], adversary: str) -> str:
    epsilons = [group.shown_epsilon(adversary) or 0 for group in groups]
    return " to ".join(dict.fromkeys(map(epsilon_text, (min(epsilons), max(epsilons)))))


def _stand_apart(ticks: Sequence[float], longest: float) -> bool:
    """Whether there are ticks, and room at each for a number as long as `longest`."""
    if not ticks:
        return False
    low, high, is_log = _limits(ticks)
    scale = math.log if is_log else float
    room = _LETTER * (len(f"{longest:,.0f}") + 2) * (scale(high) - scale(low)) / _PANEL
    return all(scale(right) - scale(left) > room for left, right in pairwise(sorted(ticks)))


def _powers(text: str) -> str:
    return re.sub(r"δ = 1e-0?(\d+)", lambda found: f"δ = 10⁻{found[1].translate(_RAISED)}", text)


def _level(axes: Axes, level: Any, colour: str, dashes: str) -> Any:
    if level.deviation:
        low, high = level.mean - level.deviation, level.mean + level.deviation
        axes.axhspan(low, high, color=colour, alpha=0.1, linewidth=0)
    return axes.axhline(level.mean, color=colour, linestyle=dashes, linewidth=1.3)


def _limits(positions: Sequence[float]) -> tuple[float, float, bool]:
    """Return the ends of an axis for `positions`, and whether it is logarithmic."""
    least, most = min(positions), max(positions)
    if least <= 0 or most <= 4 * least:
        return 0, 1.15 * most or 1, False
    spare = (most / least) ** 0.05
    return least / spare, most * spare, True


def _rising_axis(axes: Axes, positions: Sequence[float]) -> None:
    low, high, is_log = _limits(positions)
    if is_log:
        axes.set_xscale("log")
        steps = (1, 2, 5) if high < 40 * low else (1, 3) if high < 400 * low else (1,)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=_MOST_TICKS))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlim(low, high)
    axes.xaxis.set_major_formatter(plain_number)
