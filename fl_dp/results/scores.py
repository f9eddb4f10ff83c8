"""Named scores as text. A name may be any text, and a value of any size."""

from collections.abc import Iterable, Mapping

# The headline first and the loss last. None is a figure that is not finite.
Scores = Mapping[str, float | None]

_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "loss": "Loss",
}
# Every result.json and summary.csv has these, whatever the task.
STANDING_SCORES = tuple(_TITLES)
_TITLES["perplexity"] = "Perplexity"


def score_names(all_scores: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, in the order first met, but for the loss, which is last."""
    names = dict.fromkeys(name for scores in all_scores for name in scores)
    return sorted(names, key=lambda name: name == "loss")


def score_title(name: str) -> str:
    """For the head of a column or an axis."""
    return _TITLES.get(name) or score_label(name)


def score_label(name: str) -> str:
    """For a sentence. A control character must not drive the terminal."""
    return "AUC" if name == "auc" else name if name.isprintable() else repr(name)


def score_text(value: float | None, like: float | None = None) -> str:
    """A deviation is written to the precision of the mean that it is `like`."""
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
