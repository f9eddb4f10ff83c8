"""Named scores as text, and the one that a headline, a verdict, a sweeper or a search goes by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fl_dp.base.errors import InputError

# The headline comes first. None is a figure that is not finite.
Scores = Mapping[str, float | None]

_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "loss": "Loss",
}
# Every result.json and summary.csv has these, whatever the task.
STANDING_SCORES = tuple(_TITLES)
# Only two classes have these.
TWO_CLASS_SCORES = ("auc", "average_precision", "brier")
_TITLES |= {
    "average_precision": "Average precision",
    "brier": "Brier score",
    "concordance": "Concordance",
    "perplexity": "Perplexity",
}
# Whether more of a built-in score is better. Of a user's own we cannot know.
DIRECTIONS = dict.fromkeys(("accuracy", "balanced_accuracy", "auc", "average_precision"), 1)
DIRECTIONS |= dict.fromkeys(("f1", "r2", "concordance"), 1)
DIRECTIONS |= dict.fromkeys(("brier", "rmse", "mae", "perplexity", "loss"), -1)
# Where one class has more than this share, always naming it is nearly as accurate as any model.
_MOST_FOR_ACCURACY = 0.7
# What takes accuracy's place then: for two classes, for two of which one is absent, and for more.
_FOR_RARE_OUTCOMES = ("auc", "brier", "balanced_accuracy")


def headline_first(
    names: Iterable[str], per_class: Sequence[Mapping[str, Any]], objective: str | None
) -> list[str]:
    """Put first the score that a run goes by: its `objective`, or else the task's own first.

    With a rare outcome that is never accuracy.
    """
    names, sizes = list(names), [entry["examples"] for entry in per_class]
    is_rare = max(sizes, default=0) > _MOST_FOR_ACCURACY * sum(sizes)
    wanted = (objective, *(_FOR_RARE_OUTCOMES if is_rare and names[:1] == ["accuracy"] else ()))
    first = next((name for name in wanted if name in names), None)
    return sorted(names, key=lambda name: name != first)


def judged_by(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the scores that comparisons and sweeps go by: the personal models', if it has any."""
    return record.get("personal_scores") or record["scores"]


def score_names(all_scores: Iterable[Iterable[str]]) -> list[str]:
    """List each name once, in the order first met, with the loss last."""
    names = dict.fromkeys(name for scores in all_scores for name in scores)
    return sorted(names, key=lambda name: name == "loss")


def score_title(name: str) -> str:
    """Name a score at the head of a column, or on an axis."""
    return _TITLES.get(name) or score_label(name)


def score_label(name: str) -> str:
    """Name a score in a sentence, with any control character escaped."""
    return "AUC" if name == "auc" else name if name.isprintable() else repr(name)


def score_text(value: float | None, like: float | None = None) -> str:
    """Format `value`, to the precision that suits `like` if that is given, such as its mean."""
    if value is None:
        return "not finite"
    size = abs(value if like is None else like)
    if size == 0 or 0.01 <= size < 1000:
        return f"{value:.3f}"
    return f"{value:,.0f}" if 1000 <= size < 1e12 else f"{value:.3g}"


def scores_text(scores: Scores) -> str:
    if all(value is None for value in scores.values()):
        return "no finite score"
    return ", ".join(f"{score_label(name)} {score_text(value)}" for name, value in scores.items())


def headline_text(scores: Scores) -> str:
    for name, value in scores.items():
        return f"{score_label(name)} {score_text(value)}"
    return "no score"


def check_objective(objective: str | None, names: Sequence[str], possible: Sequence[str]) -> None:
    """Refuse an objective that is neither among a trial's scores nor `possible` with more data."""
    if objective is not None and objective not in (*names, *possible):
        raise InputError(
            f"objective={objective} is not among this task's scores. Choose one of "
            f"{', '.join(names)}."
        )


def first_known(names: Iterable[str], direction: int | None = None) -> str:
    """Pick the first score that is known to improve in `direction`, or in any."""
    wanted, names = (1, -1) if direction is None else (direction,), [*names, "loss"]
    return next((name for name in names if DIRECTIONS.get(name) in wanted), names[0])


def value_of(scores: Scores, objective: str | None, direction: int) -> float:
    """Return a job's objective for its sweeper, or the worst value if it has no such score."""
    # A sweeper that minimises gets a classifier's loss, whatever its number of classes.
    value = scores.get(objective or first_known((n for n in scores if n != "brier"), direction))
    return -direction * math.inf if value is None else value
