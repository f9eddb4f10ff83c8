"""`objective`: the score that a sweeper or a search goes by."""

import math
from collections.abc import Sequence

from fl_dp.errors import InputError
from fl_dp.results.scores import Scores

# Whether more of a built-in score is better. Of a user's own we cannot know.
DIRECTIONS = dict.fromkeys(("accuracy", "balanced_accuracy", "auc", "f1", "r2"), 1)
DIRECTIONS |= dict.fromkeys(("rmse", "mae", "perplexity", "loss"), -1)


def check_objective(objective: str | None, names: Sequence[str], possible: Sequence[str]) -> None:
    """`names` are the scores that a trial gave, and `possible` any that more examples may give."""
    if objective is not None and objective not in (*names, *possible):
        raise InputError(
            f"objective={objective} is not among this task's scores. Choose one of "
            f"{', '.join(names)}."
        )


def first_known(names: Sequence[str], direction: int | None = None) -> str:
    """The first score that is known to go in `direction`, or in any."""
    wanted = (1, -1) if direction is None else (direction,)
    return next((name for name in names if DIRECTIONS.get(name) in wanted), names[0])


def value_of(scores: Scores, objective: str | None, direction: int) -> float:
    """What a job returns. One that has no such score is the worst there can be."""
    value = scores.get(objective or first_known([*scores], direction)) if scores else None
    return -direction * math.inf if value is None else value
