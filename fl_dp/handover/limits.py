"""A run's caveats, in the statement's own words. Their text may hold a path or a figure."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class _Limit:
    pattern: str
    # None where the statement says it anyway, or from the config.
    sentence: str | None
    # Whether `preparation.json` holds what was taken from the data.
    in_preparation: bool = False


_LIMITS = (
    _Limit(
        r"^The (inputs|targets) were scaled",
        "The figures that scale the data were computed from it without noise. They can give away "
        "a record's exact value.",
        in_preparation=True,
    ),
    _Limit(
        r"^Missing numbers are filled",
        "The means that fill in missing values were computed from the data without noise.",
        in_preparation=True,
    ),
    _Limit(
        r"^The schema is a draft",
        "The schema is a draft, whose ranges, categories and classes were read from the data.",
        in_preparation=True,
    ),
    # Under data.missing=impute, this caveat's presence tells that some record lacked a label.
    _Limit(r"^Rows with .* were dropped", None),
    _Limit(
        r"^The categories of",
        "The columns' categories were read from the data, so a rare one can betray its owner.",
        in_preparation=True,
    ),
    _Limit(
        r"^The (set of labels|number of classes)",
        "The set of labels was read from the data, so a rare one can betray its owner.",
        in_preparation=True,
    ),
    _Limit(
        r"of the images came from the data",
        "The form of the images, and so the model's shape, was read from the data.",
        in_preparation=True,
    ),
    _Limit(
        r"^The task, and so the loss",
        "The kind of task was inferred from the labels.",
        in_preparation=True,
    ),
    _Limit(
        r"^The (test|validation) split",
        "The records held out for scoring were chosen by looking at the data, so one record can "
        "change which others were trained on.",
    ),
    _Limit(
        r"^partition=|^The division among clients",
        "The records were divided among clients by their labels or their number, so one record "
        "can move others between clients. Their number is not hidden, and the ε may follow it.",
    ),
    _Limit(
        r"^PrivacyMod guards",
        "Other handlers of the Flower app, and whatever its training code logs, stores or sends.",
    ),
    _Limit(
        r"^The set of clients",
        "The list of clients was read from the data, and the ε may follow their number.",
    ),
    _Limit(
        r"^If the feature network|^The noise is seeded|^Secure aggregation was simulated"
        r"|^The diagnostics|^Each client's number of examples|^The privacy loss is your own"
        r"|^This ε counts this run alone|^The scores (for each client|are evaluate_fn's)"
        r"|^Which nodes replied|^The pretrained model's own|^The projected guarantee"
        r"|^The starting weights count",
        None,
    ),
)
_UNKNOWN = _Limit(
    "",
    "The run noted a further limit, whose wording may hold private details. Ask those who ran it "
    "for the caveats of its result.",
    in_preparation=True,
)


def limits_from(caveats: Iterable[str]) -> list[str]:
    sentences = (limit.sentence for caveat in caveats for limit in _matching(caveat))
    return [sentence for sentence in dict.fromkeys(sentences) if sentence]


def touches_preparation(caveat: str) -> bool:
    return any(limit.in_preparation for limit in _matching(caveat))


def _matching(caveat: str) -> list[_Limit]:
    return [limit for limit in _LIMITS if re.search(limit.pattern, caveat)] or [_UNKNOWN]
