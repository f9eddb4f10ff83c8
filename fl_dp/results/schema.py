"""The model of `result.json`, which checks a result as it is written and as it is read."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fl_dp.privacy.guarantee import Relation, Unit
from fl_dp.results.folder import Outcome

# It rises with each correction of the guarantee. `upgrades.py` knows the faults of earlier ones.
GUARANTEE_REVISION = 3

Status = Literal["finished", "budget_exhausted", "interrupted", "failed"]
# None is a figure that is not finite, or has no meaning.
Figure = int | float | None
Share = Annotated[float, Field(ge=0, le=1)]
# An accountant's rounding may put a rate a hair outside [0, 1].
Rate = Annotated[float, Field(ge=-1e-3, le=1 + 1e-3)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)] | None


class Stored(BaseModel):
    """Coerces nothing, and refuses NaN and infinity."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class ResultRecord(Stored):
    """All of `result.json` but its `format`. A key with a default is written only if it is set."""

    status: Status
    error: str | None
    rounds_completed: int
    evaluated_on: str
    # Copies from `scores`, which every result has whatever its task.
    accuracy: float | None
    balanced_accuracy: float | None
    auc: float | None
    loss: float | None
    scores: dict[str, float | None]
    personal_scores: dict[str, float | None] = {}
    trivial_scores: dict[str, float] = {}
    calibration: "_Calibration | None" = None
    per_class: "list[_ClassScore]"
    per_client: "dict[str, _ClientScores]"
    per_group: "dict[str, dict[str, _Group]]"
    site_comparison: "_SiteComparison | None"
    coefficients: "dict[str, _Coefficient]" = {}
    private_scores: "_PrivateScores | None" = None
    target_names: list[str] = []
    target_scale: list[list[float]] = []
    noise_multiplier: float | None
    laplace_scale: float | None
    seeded_noise: bool
    privacy: "StoredGuarantees"
    risk: "_Risks"
    guarantee_revision: int
    queries: "list[_Query]" = []
    planned_privacy: "StoredGuarantees"
    losses: "Losses | None" = None
    collusion: "_Collusion | None" = None
    projected_privacy: "StoredGuarantees | None" = None
    projection: "_Projection | None" = None
    # Sentences for people, and then the same as data.
    caveats: list[str]
    warnings: list[str]
    notes: "list[_Note]"
    attendance: "list[_Attendance]" = []
    deployment: "StoredDeployment | None" = None
    # The day on which the result was written, in UTC.
    date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$")] | None = None
    given: dict[str, str]
    identity: dict[str, str] = {}
    base_model: dict[str, str | None] | None = None
    config: dict[str, Any]
    device: str | None = None
    versions: dict[str, str | None]

    @model_validator(mode="after")
    def _check_projection(self) -> Self:
        if (self.projection is None) != (self.projected_privacy is None):
            raise ValueError("it has just one of projection and projected_privacy")
        return self


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"


class _Guarantee(Stored):
    epsilon: Annotated[float, Field(ge=0)] | None
    delta: Share
    unit: Unit
    relation: Relation
    claimed_by: str | None = None
    reason: str = "no bound was recorded"


class StoredGuarantees(Stored):
    server: _Guarantee
    public: _Guarantee


class Losses(Stored):
    """Each is μ², a pure ε, sampled steps as [noise, rate, count], and perhaps ρ."""

    first: list[Any]
    server: list[list[Any]] | None
    public: list[list[Any]]


class _Collusion(Stored):
    colluders: Annotated[int, Field(ge=0)]
    all_others: _Guarantee


class _Risk(Stored):
    true_positive_rate: Rate
    false_positive_rate: Rate
    advantage: Rate


class _Risks(Stored):
    server: _Risk | None
    public: _Risk | None


class _Projection(Stored):
    population: Annotated[int, Field(ge=1)]
    per_round: int
    noise_multiplier: float | None
    laplace_scale: float | None
    risk: _Risks


class _Query(Stored):
    purpose: str
    noise: float
    min_replies: int


class _Note(Stored):
    code: str
    values: dict[str, Any]


class _Absence(Stored):
    node: str
    outcome: Outcome
    reason: str


class _Attendance(Stored, extra="allow"):
    """Its other keys count the nodes with each outcome."""

    round: int
    reasons: list[_Absence]
    __pydantic_extra__: dict[str, int]


class _Submission(Stored):
    run: str
    submitter: str | None


class StoredDeployment(Stored):
    sites: list[str]
    submissions: list[_Submission]
    # The `max_epsilon` of the sites' policies, where those told it.
    caps: list[Annotated[float, Field(gt=0)]] = []


class _Coefficient(Stored):
    estimate: float | None
    interval: Interval
    ratio: float | None = None
    ratio_interval: Interval = None
    reference: str | None = None


class _SiteScores(Stored, extra="allow"):
    """Its other keys are the scores."""

    examples: int | None
    intervals: dict[str, Interval]
    __pydantic_extra__: dict[str, Figure]


class _Bin(Stored):
    examples: int
    mean_prediction: float
    mean_outcome: float
    interval: Interval


class _PrivateScores(_SiteScores, extra="allow"):
    calibration: list[_Bin]
    sites: dict[str, _SiteScores]
    __pydantic_extra__: dict[str, Figure]


class _ClassScore(Stored):
    label: str
    examples: int
    accuracy: Share | None


class _Means(Stored):
    examples: Annotated[int, Field(ge=1)]
    mean_prediction: float
    mean_outcome: float
    # Of the difference between those two.
    standard_error: Annotated[float, Field(ge=0)]


class _Outcome(_Means):
    label: str
    outcome_deviation: float
    bins: Annotated[list[_Means], Field(min_length=1)]


class _Calibration(Stored):
    kind: Literal["risk", "quantity"]
    outcomes: Annotated[list[_Outcome], Field(min_length=1)]


class _ClientScores(Stored, extra="allow"):
    """Its other keys are the task's scores and, under `dp_sgd`, the client's ε, noise and size."""

    examples: int
    __pydantic_extra__: dict[str, Figure]


class _Estimate(Stored, extra="allow"):
    """Its other keys are the task's scores."""

    intervals: dict[str, Interval]
    __pydantic_extra__: dict[str, Figure]


class _Compared(Stored):
    examples: int
    pooled: _Estimate | None = None
    difference: float | None = None
    difference_interval: Interval = None
    verdict: Literal["better", "worse", "unclear"] = "unclear"


class _Group(_Estimate, _Compared, extra="allow"):
    __pydantic_extra__: dict[str, Figure]


class _Site(_Compared):
    federated: _Estimate | None = None
    alone: _Estimate | None = None


class _SiteComparison(Stored):
    score: str
    own_rows: bool
    sites: dict[str, _Site]
