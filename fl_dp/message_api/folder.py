"""The run folder of a user's own app, as `fl-dp report` reads it."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fl_dp.atomic import replacing
from fl_dp.handover.recording import write_preparation
from fl_dp.learning.evaluation import Evaluation, Scores
from fl_dp.message_api.session import Session
from fl_dp.notes import Note, notes_record
from fl_dp.results import tensor_files
from fl_dp.results.advice import caveats_for
from fl_dp.results.attendance import ATTENDANCE_CAVEAT
from fl_dp.results.folder import COLUMNS, MODEL, write_result
from fl_dp.results.metrics import MetricsFile
from fl_dp.results.record import privacy_record, versions
from fl_dp.results.report.after_run import write_report
from fl_dp.results.scores import STANDING_SCORES, score_names
from fl_dp.signals import uninterrupted

_OWN = "your Flower app's"
_CAVEATS = (Note("own_app"), Note("one_run"), ATTENDANCE_CAVEAT)
_SCORES_CAVEAT = Note("own_scores")


def scores_in(metrics: Mapping[str, Any]) -> Scores:
    """The single numbers, but for those named like a column that is no score."""
    names = [
        name
        for name in score_names([metrics])
        if isinstance(metrics[name], int | float)
        and (name in STANDING_SCORES or name not in COLUMNS)
    ]
    return {name: float(metrics[name]) if math.isfinite(metrics[name]) else None for name in names}


def result_record(
    session: Session, status: str, error: str | None, scores: Scores
) -> dict[str, Any]:
    plan = session.plan
    caveats = [*caveats_for(plan, masked=False, diagnosed=False), *_CAVEATS]
    return {
        "status": status,
        "error": error,
        "rounds_completed": len(session.rows),
        "evaluated_on": "server's evaluation",
        **{name: scores.get(name) for name in STANDING_SCORES},
        **asdict(Evaluation(scores)),
        **privacy_record(plan, plan.spent(session.aggregator.log)),
        "planned_privacy": plan.planned().as_json(),
        **notes_record([*caveats, *[_SCORES_CAVEAT] * bool(scores)], session.warnings),
        "attendance": session.attendance,
        "given": dict.fromkeys(("model", "train_data", "task"), _OWN),
        "config": asdict(session.config),
        "versions": versions(),
    }


@uninterrupted()
def write_run(session: Session, record: dict[str, Any], folder: Path) -> None:
    arrays = session.form.typed(session.aggregator.final_model())
    with replacing(folder / MODEL) as file:
        tensor_files.save(session.form.layout.state_dict(arrays), file)
    MetricsFile(folder).update(session.rows)
    write_result(folder, record)
    write_preparation(folder)
    if session.config.report:
        write_report(folder)
