"""Matches the `data.*` keys to a source, compares names and values, and quotes them in messages."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from decimal import Decimal
from difflib import get_close_matches

from fl_dp.base.config.schema import DEFAULTS, PRIVACY_OF_DATA, DataConfig
from fl_dp.base.errors import InputError

# The tasks whose targets are columns of numbers, and not one class for each example.
COLUMN_TASKS = ("regression", "multilabel", "survival")
# Those with a label for each token of a text.
TOKEN_TASKS = ("language_model", "seq2seq", "tagging")
NUMBER = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,4})?$"
_FOR_EVERY_SOURCE = ("name", "root", "normalize", "validation", "stratify", "prepare")


class SurveyedConfig(DataConfig):
    """The keys for data that is to be prepared privately."""

    @property
    def keeps_rows_apart(self) -> bool:
        return True


def unread_keys(config: DataConfig, read: Collection[str], source: str) -> dict[str, str]:
    """Return each key that is not `read`, with the reason. Refuse one that guards privacy."""
    unread = [key for key in asdict(config) if key not in (*_FOR_EVERY_SOURCE, *read)]
    for key in unread:
        if key in PRIVACY_OF_DATA and getattr(config, key) is not None:
            remedy = "Leave it out." if config.is_users else "Add data=file, or leave it out."
            raise InputError(f"data.{key} is set, but does not apply to {source}. {remedy}")
    return {f"data.{key}": f"it does not apply to {source}." for key in unread}


def without(config: DataConfig, keys: Collection[str]) -> DataConfig:
    """Reset those `keys` to their defaults, so that no reader acts on them."""
    return replace(config, **{key.removeprefix("data."): DEFAULTS[key] for key in keys})


def refuse_column_task(task: str, source: str) -> None:
    if task in (*COLUMN_TASKS, *TOKEN_TASKS):
        raise InputError(
            f"task={task} does not apply to {source}, which has one class for each example. Leave "
            "task out, or give data=file a table or an .npz file."
        )


def check_survival(config: DataConfig, task: str, *, is_table: bool = True) -> None:
    if task == "survival" and not (is_table and config.time and len(config.labels) == 2):
        raise InputError(
            "task=survival needs a table, with data.label for the event and data.time for the time "
            "until it or until censoring."
        )
    if config.time and task != "survival":
        raise InputError("data.time is for task=survival. Add that, or leave it out.")


def folded(text: str) -> str:
    """Return `text` without differences of letter case, spacing or Unicode form."""
    # Fixed-width exports pad with NUL.
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", " ").casefold().split())


def identity(text: str, decimal_comma: bool) -> tuple[int, Decimal | str]:
    """Return a key that spellings of one value share. Numbers sort by size, and before text."""
    number = text.replace(",", ".") if decimal_comma else text
    if re.match(NUMBER, number):
        # A float would merge long ids.
        return 0, Decimal(number)
    return 1, folded(text).removesuffix(".")


def shown(text: str) -> str:
    """Quote and shorten a user's text for a message of one line."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def listed(names: Sequence[str], most: int = 8) -> str:
    """Quote the `names` for a message, leaving out the middle of a long list."""
    first = names if len(names) <= most else names[: most - 2]
    rest = "" if len(names) <= most else f", …, {shown(names[-1])}"
    return ", ".join(map(shown, first)) + rest


def not_found(key: str, wanted: str | None, names: Sequence[str], source: str) -> InputError:
    if wanted is None:
        return InputError(f"{key} is not set. Choose from {source}: {listed(names)}.")
    nearest = get_close_matches(wanted, names, n=1)
    remedy = f"Did you mean {shown(nearest[0])}?" if nearest else f"Choose from {listed(names)}."
    return InputError(f"{key}={shown(wanted)} is not among {source}. {remedy}")


def check_roles(config: DataConfig, names: Sequence[str], source: str) -> None:
    """Check that each column that the config names is one of `names`, and has one role."""
    known = set(map(folded, names))
    if len(set(map(folded, config.labels))) < len(config.labels):
        raise InputError(f"data.label repeats a name: {listed(config.labels)}. Give each once.")
    roles: dict[str, str] = {}
    for key, wanted in [
        *(("data.time" if name == config.time else "data.label", name) for name in config.labels),
        ("data.client", config.client),
        ("data.person", config.person),
        *(("data.text", name) for name in config.texts),
        *(("data.ignore", name) for name in config.ignore),
        *(("data.categorical", name) for name in config.categorical),
        *(("data.groups", name) for name in config.groups),
    ]:
        if wanted is None:
            continue
        if folded(wanted) not in known:
            raise not_found(key, wanted, names, source)
        if key in ("data.categorical", "data.groups"):
            continue
        if roles.setdefault(folded(wanted), key) != key:
            raise InputError(
                f"{roles[folded(wanted)]} and {key} both name {shown(wanted)}. Change one of them."
            )
