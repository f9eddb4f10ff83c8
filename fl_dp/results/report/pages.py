"""`report.html`: one file, with its plot inside it, that asks for nothing from the network."""

import os
from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, StrictUndefined, Template

from fl_dp.results.folder import OUTCOMES, REPORT
from fl_dp.results.report import templates
from fl_dp.results.report.breakdown import sections
from fl_dp.results.report.comparison import (
    NO_DP,
    Comparison,
    Settings,
    answer,
    described,
    settings_of,
    value_text,
)
from fl_dp.results.report.reading import ADVERSARIES, StoredRun
from fl_dp.results.report.tables import main_table
from fl_dp.results.scores import score_label, score_text, score_title
from fl_dp.results.wording import headline, meaning, projection_lines

_ENDINGS = {
    "finished": "",
    "budget_exhausted": "This run stopped early, with its privacy budget spent.",
    "interrupted": "This run was interrupted, so its scores are not final.",
    "failed": "This run failed, so its scores are not final.",
}
_MAIN_KEYS = (
    "name",
    *("given.train_data", "data.name", "data.path", "given.model", "model.name", "model._target_"),
    *("given.task", "given.algorithm", "given.noise"),
    *("clients.count", "clients.per_round", "rounds", "dp.mechanism", "dp.trust", "seed"),
)


def run_page(run: StoredRun, svg: bytes | None) -> str:
    record = run.record
    settings = {"seed": record["config"].get("seed")} | settings_of(run)
    return template(templates.RUN).render(
        title="Report of a run",
        about=_about(settings),
        run=run,
        record=record,
        ending=_ENDINGS[run.status],
        sections=sections(record),
        pair=[_words(name, record["privacy"][name], record["risk"][name]) for name in ADVERSARIES],
        projection=projection_lines(record),
        outcomes=OUTCOMES,
        plot=embedded(svg),
        settings=settings,
    )


def comparison_page(comparison: Comparison, svg: bytes | None, folder: Path) -> str:
    """For a page that will lie in `folder`, from where it links to the runs' own."""

    def located(run: StoredRun) -> tuple[str, str | None]:
        path = Path(os.path.relpath(run.folder, folder.resolve()))
        has_page = run.record and (run.folder / REPORT).exists()
        address = quote(os.fsencode((path / REPORT).as_posix())) if has_page else None
        return str(run.folder if ".." in path.parts else path), address

    groups = comparison.groups
    first = groups[0].settings if groups else {}
    shared = {key: value for key, value in first.items() if key not in comparison.keys}
    rows, footnotes = main_table(comparison)
    drawn = [
        g.baseline for name in comparison.scores[:1] for g in groups if g.baseline and g.score(name)
    ]
    return template(templates.COMPARISON).render(
        title="What privacy costs",
        about=_about(shared),
        comparison=comparison,
        answer=answer(comparison),
        located=located,
        baselines=len(drawn),
        lines=sorted({"dashed" if baseline == NO_DP else "dotted" for baseline in drawn}),
        plot=embedded(svg),
        rows=rows,
        footnotes=footnotes,
        given=any(g.record["given"] and not g.record["identity"] for g in groups),
        pairs=[[_words(a, g.stated(a), g.risk(a)) for a in ADVERSARIES] for g in groups],
        shared=shared,
    )


def _about(settings: Settings) -> str:
    return " · ".join(described(settings, _MAIN_KEYS))


def _words(adversary: str, stated: dict[str, Any], risk: dict[str, float] | None) -> list[str]:
    return [headline(adversary, stated), meaning(adversary, stated, risk)]


def embedded(svg: bytes | None) -> str | None:
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}" if svg else None


@cache
def template(source: str) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        value=value_text, score=score_text, score_label=score_label, score_title=score_title
    )
    return environment.from_string(source)
