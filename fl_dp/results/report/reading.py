"""Run folders, read back and checked."""

import csv
import io
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.privacy.guarantee import Relation, Unit
from fl_dp.results.folder import (
    CHECKPOINT,
    COLUMNS,
    METRICS,
    NOT_STARTED,
    RESULT,
    RESULT_FORMAT,
    Outcome,
    Row,
    empty_row,
    is_stub,
    spreadsheet_text,
)
from fl_dp.results.scores import STANDING_SCORES, score_names
from fl_dp.results.upgrades import upgraded_result

ADVERSARIES = ("public", "server")
# The runs whose scores are final.
COMPLETE = ("finished", "budget_exhausted")

Share = Annotated[float, Field(ge=0, le=1)]
# An accountant's rounding may put a rate a hair outside [0, 1].
Rate = Annotated[float, Field(ge=-1e-3, le=1 + 1e-3)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)] | None


class _Stored(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Guarantee(_Stored):
    epsilon: Annotated[float, Field(ge=0)] | None
    delta: Share
    unit: Unit
    relation: Relation | Literal["add_remove"]
    reason: str = "no bound was recorded"
    claimed_by: str | None = None


class _Guarantees(_Stored):
    server: _Guarantee
    public: _Guarantee


class _Risk(_Stored):
    true_positive_rate: Rate
    false_positive_rate: Rate
    advantage: Rate


class _Risks(_Stored):
    server: _Risk | None
    public: _Risk | None


class _Projection(_Stored):
    population: Annotated[int, Field(ge=1)]
    per_round: int
    noise_multiplier: float | None
    laplace_scale: float | None
    risk: _Risks


class _ClassScore(_Stored):
    label: str
    examples: int
    accuracy: Share | None


class _ClientScores(_Stored):
    model_config = ConfigDict(extra="allow")

    examples: int
    __pydantic_extra__: dict[str, float | None]


class _Absence(_Stored):
    node: str
    outcome: Outcome
    reason: str


class _Attendance(_Stored):
    model_config = ConfigDict(extra="allow")

    round: int
    reasons: list[_Absence]
    __pydantic_extra__: dict[str, int]


class _Estimate(_Stored):
    model_config = ConfigDict(extra="allow")

    intervals: dict[str, Interval]
    __pydantic_extra__: dict[str, float | None]


class _Compared(_Stored):
    examples: int
    pooled: _Estimate | None = None
    difference: float | None = None
    difference_interval: Interval = None
    verdict: Literal["better", "worse", "unclear"] = "unclear"


class _Group(_Estimate, _Compared):
    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, float | None]


class _Site(_Compared):
    federated: _Estimate | None = None
    alone: _Estimate | None = None


class _SiteComparison(_Stored):
    score: str
    own_rows: bool
    sites: dict[str, _Site]


class _Note(_Stored):
    code: str
    values: dict[str, Any]


class _Result(_Stored):
    status: Literal["finished", "budget_exhausted", "interrupted", "failed"]
    error: str | None
    rounds_completed: int
    evaluated_on: str
    loss: float | None
    accuracy: float | None
    balanced_accuracy: float | None
    auc: float | None
    # Results of version 0.1 have only the four above.
    scores: dict[str, float | None] = {"loss": None}
    per_class: list[_ClassScore]
    per_client: dict[str, _ClientScores] = {}
    per_group: dict[str, dict[str, _Group]] = {}
    site_comparison: _SiteComparison | None = None
    noise_multiplier: float | None
    laplace_scale: float | None
    privacy: _Guarantees
    risk: _Risks
    projected_privacy: _Guarantees | None = None
    projection: _Projection | None = None
    guarantee_revision: int = 1
    caveats: list[str]
    warnings: list[str]
    notes: list[_Note] | None = None
    attendance: list[_Attendance] = []
    given: dict[str, str]
    identity: dict[str, str] = {}
    config: dict[str, Any]
    versions: dict[str, str | None]

    @model_validator(mode="after")
    def _projects_wholly(self) -> Self:
        if (self.projection is None) != (self.projected_privacy is None):
            raise ValueError("it has just one of projection and projected_privacy")
        return self


class _Job(_Stored):
    overrides: list[str]


class _Stub(_Job):
    error: str


@dataclass(frozen=True)
class StoredRun:
    """`record` is `result.json`, and is empty for a run that has no figures to show."""

    folder: Path
    status: str
    error: str | None = None
    overrides: tuple[str, ...] = ()
    record: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    # In a comparison, a number for each part of `identity` that alone tells it from another run.
    variants: dict[str, int] = field(default_factory=dict)

    @property
    def corrections(self) -> list[Note]:
        """What is wrong with the guarantee that it states."""
        if not self.record or not self.record["privacy"]["public"]["epsilon"]:
            return []
        return [note for note in self.record["notes"] if note.kind.overstates]


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """Every run folder at or under `folders`, once each, with job 2 before job 10."""
    found = {
        file.parent.resolve()
        for folder in folders
        for name in (RESULT, CHECKPOINT, NOT_STARTED)
        for file in folder.rglob(name)
    }
    return sorted(found, key=lambda path: [(len(part), part) for part in path.parts])


def read_run(folder: Path) -> StoredRun:
    unfinished = StoredRun(
        folder, "unfinished", f"It is still running, or was killed. Continue with resume={folder}."
    )
    if not (folder / RESULT).exists():
        return _not_started(folder) if (folder / NOT_STARTED).exists() else unfinished
    record = _record(folder / RESULT)
    if "config" not in record:
        return StoredRun(folder, "failed", record["error"], tuple(record["overrides"]))
    record["scores"] = _all_scores(record)
    rows = _rows(folder / METRICS, record["rounds_completed"], record["scores"])
    if rows is None:
        # Resumed since, so result.json understates the ε.
        return unfinished
    if len(rows) < record["rounds_completed"]:
        raise _damaged(folder / METRICS, f"it has {len(rows)} of {record['rounds_completed']} rows")
    return StoredRun(folder, record["status"], record["error"], (), record, rows)


def _not_started(folder: Path) -> StoredRun:
    try:
        job = _Job.model_validate_json((folder / NOT_STARTED).read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{folder / NOT_STARTED} is not as fl-dp wrote it. Delete it.") from None
    return StoredRun(folder, "not started", "The sweep stopped first.", tuple(job.overrides))


def _record(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    if not isinstance(stored, dict) or type(stored.get("format")) is not int:
        raise _damaged(path, "it states no format")
    if stored["format"] != RESULT_FORMAT:
        raise InputError(
            f"{path} has format {stored['format']}, and this fl-dp reads format {RESULT_FORMAT}. "
            "Upgrade fl-dp."
        )
    try:
        if is_stub(stored):
            return _Stub.model_validate(stored).model_dump()
        return upgraded_result(_Result.model_validate(stored).model_dump())
    except KeyError as error:
        raise _damaged(path, f"a note lacks the value {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise _damaged(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def _all_scores(record: dict[str, Any]) -> dict[str, float | None]:
    scores = record["scores"] | {
        name: record[name]
        for name in STANDING_SCORES
        if name in record["scores"] or record[name] is not None
    }
    return {name: scores[name] for name in score_names([scores])}


def _rows(path: Path, completed: int, scores: Iterable[str]) -> list[Row] | None:
    """None if the file goes on after `completed` rows, if only with a line that a kill tore."""
    lines = csv.reader(io.StringIO(_text(path)))
    filled = (cells for cells in lines if any(cells))
    rows: list[Row] = []
    try:
        header = next(filled, [])
        if any(header.count(name) != 1 for name in COLUMNS):
            raise ValueError(f"the header is not {','.join(COLUMNS)}")
        # An older file has no column for some of its scores.
        empty = empty_row(scores)
        places = {n: header.index(cell) for n in empty if (cell := spreadsheet_text(n)) in header}
        for cells in filled:
            if len(rows) == completed:
                return None
            if len(cells) != len(header):
                raise ValueError(f"it has {len(cells)} of {len(header)} cells")
            rows.append(empty | {name: _number(cells[place]) for name, place in places.items()})
            if rows[-1]["round"] != len(rows):
                raise ValueError(f"round {len(rows)} should be here")
    except (ValueError, csv.Error) as error:
        raise _damaged(path, f"line {lines.line_num}: {error}") from None
    return rows


def _number(cell: str) -> float | None:
    value = float(cell) if cell else math.nan
    return value if math.isfinite(value) else None


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise _damaged(path, str(error.strerror)) from None
    except UnicodeDecodeError:
        raise _damaged(path, "it is not UTF-8") from None


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is not as fl-dp wrote it ({cause}). Restore it, rewrite it with "
        f"`fl-dp resume={path.parent}`, or leave that folder out."
    )
