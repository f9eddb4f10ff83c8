"""The table for a paper: the headline score, for each setting against ε."""

from collections import Counter
from dataclasses import dataclass
from string import ascii_lowercase

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.comparison import CLIPPING_ONLY, NO_DP, PERSONAL, Comparison, Group
from fl_dp.results.report.latex import Cell
from fl_dp.results.report.lines import Line, lines_of
from fl_dp.results.report.reading import ADVERSARIES
from fl_dp.results.scores import score_text, score_title

_MOST_COLUMNS, _MOST_KEYS = 10, 6
_NO_GUARANTEE, _NO_RUN = "No guarantee", "–"
_AGAINST = {"public": "anyone who sees the models", "server": "the server"}


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]


@dataclass(frozen=True)
class _Row:
    name: str
    # What its ε and its scores are about, in sentences.
    about: list[str]
    cells: dict[str, Group]


def grid_of(comparison: Comparison) -> Grid | None:
    """Return None where the runs form no such table, as when each has an ε of its own."""
    if not comparison.scores:
        return None
    (lines, hidden), adversary = lines_of(comparison), _adversary(comparison)
    rows = [row for line in lines for row in _rows(line, comparison, adversary)]
    private = [group for group in comparison.groups if not group.baseline]
    steps = sorted(_column(group, comparison, adversary) for group in private)
    kinds = [kind for kind in (CLIPPING_ONLY, NO_DP) if any(kind in row.cells for row in rows)]
    columns = [*dict.fromkeys(title for _, title in steps), *kinds]
    filled = sum(len(row.cells) for row in rows)
    if not 1 < len(columns) <= _MOST_COLUMNS or 2 * filled <= len(rows) * len(columns):
        return None

    seeds = Counter(len(group.runs) for group in comparison.groups).most_common(1)[0][0]
    about = dict.fromkeys(note for row in rows for note in row.about)
    common = [note for note in about if all(note in row.about for row in rows)]
    lettered: list[str] = []

    def letters(notes: list[str]) -> str:
        lettered.extend(note for note in notes if note not in (*common, *lettered))
        return ",".join(_letter(n) for n, note in enumerate(lettered) if note in notes)

    def cell(group: Group | None) -> Cell:
        if group is None:
            return Cell(_NO_RUN)
        count, score = len(group.runs), group.score(comparison.scores[0])
        marks = group.marks + [_seeds(count)] * (count != seeds and not group.lost)
        notes = letters([f"{mark[0].upper()}{mark[1:]}." for mark in marks])
        if score is None:
            return Cell("none", letters=notes)
        spread = "" if score.deviation is None else score_text(score.deviation, score.mean)
        return Cell(score_text(score.mean), spread, notes)

    table = [
        [Cell(row.name, letters=letters(row.about)), *map(cell, map(row.cells.get, columns))]
        for row in rows
    ]
    notes = [
        " ".join([_about_scores(comparison, seeds), *common]),
        *(f"[{_letter(number)}] {note}" for number, note in enumerate(lettered)),
        *[f"{_NO_RUN} stands where no run finished."] * (filled < len(rows) * len(columns)),
        *[_also_differing(hidden)] * bool(hidden),
    ]
    return Grid(["Setting", *columns], table, notes)


def _adversary(comparison: Comparison) -> str:
    """Return the server if most targets were set against it and all runs hold against it."""
    private = [group for group in comparison.groups if not group.baseline]
    if any(group.shown_epsilon("server") is None for group in private):
        return "public"
    return max(ADVERSARIES, key=lambda a: sum(bool(group.target_met(a)) for group in private))


def _column(group: Group, comparison: Comparison, adversary: str) -> tuple[float, str]:
    """Return the place and the title of the group's column. That is by the ε that it has spent."""
    if (epsilon := group.shown_epsilon(adversary)) is None:
        return float("inf"), _NO_GUARANTEE
    if comparison.by_population:
        return group.population or 0, f"{group.population:,} clients"
    return epsilon, f"ε = {epsilon_text(epsilon)}"


def _rows(line: Line, comparison: Comparison, adversary: str) -> list[_Row]:
    """Return one row, or several where ε's do not compare or two groups share a column."""
    found: list[tuple[str, dict[str, Group]]] = []
    for group in line.groups:
        terms, (_, column) = (
            _terms(group, comparison, adversary),
            _column(group, comparison, adversary),
        )
        cells = next((each for own, each in found if own == terms and column not in each), None)
        if cells is None:
            found.append((terms, cells := {}))
        cells[column] = group
    rows = []
    for terms, cells in found or [("", {})]:
        against_server = _about_server([*cells.values()]) if terms and adversary == "public" else ""
        about = [terms, against_server, PERSONAL * line.first.is_personal]
        rows.append(_Row(line.name, [*filter(None, about)], cells | line.baselines))
    return rows


def _terms(group: Group, comparison: Comparison, adversary: str) -> str:
    if (epsilon := group.shown_epsilon(adversary)) is None:
        return ""
    fixed = f" {epsilon_text(epsilon)}" * comparison.by_population
    return f"ε is{fixed} against {_AGAINST[adversary]} ({comparison.about(group, adversary)})."


def _about_server(groups: list[Group]) -> str:
    if any(group.aimed_at("server")["epsilon"] is None for group in groups):
        return "There is no guarantee against the server."
    if all(group.holds_alike for group in groups):
        return "The same ε holds against the server."
    most = max(group.aimed_at("server")["epsilon"] for group in groups)
    return f"Against the server, ε is up to {epsilon_text(most)}."


def _about_scores(comparison: Comparison, seeds: int) -> str:
    spread = f"mean ± standard deviation over {_seeds(seeds)}" if seeds > 1 else "one seed"
    return f"{score_title(comparison.scores[0])} on the {comparison.held_out} set: {spread}."


def _also_differing(keys: list[str]) -> str:
    more = f", and {len(keys) - _MOST_KEYS} more keys" * (len(keys) > _MOST_KEYS)
    return f"The settings also differ in {', '.join(keys[:_MOST_KEYS])}{more}."


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"


def _letter(number: int) -> str:
    repeats, place = divmod(number, len(ascii_lowercase))
    return ascii_lowercase[place] * (repeats + 1)
