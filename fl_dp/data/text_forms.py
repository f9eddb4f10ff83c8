"""The forms that text takes in an example: chats, and words with their tags."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.errors import InputError
from fl_dp.data.forms import NO_LABEL, as_tensor
from fl_dp.data.keys import listed, shown
from fl_dp.data.limits import LIMITS

# What the usual data sets call a sentence's words, and their tags.
_WORD_KEYS = ("tokens", "words", "text", "sentence")
_TAG_KEYS = ("labels", "tags", "ner_tags", "label")


def is_chat(value: Any) -> bool:
    """Return whether `value` is a list of messages, each with a role."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in value)


def canonical(value: Any) -> Any:
    """Undo what Arrow takes from other rows: their keys as nulls, their order, and 2.0 for 2."""
    if isinstance(value, Mapping):
        return {key: canonical(value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return [*map(canonical, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_words(value: Any) -> bool:
    """Return whether `value` is a list of words, or a text with spaces between them."""
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and all(isinstance(word, str) for word in value)
    return isinstance(value, str)


def spread_out(value: Any) -> list[Any]:
    """Return words or tags as a list, whether they came as one, as an array or as a text."""
    if isinstance(value, str):
        return value.split()
    found = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if not isinstance(found, list | tuple):
        raise InputError(f"task=tagging needs a tag for each word, and an example has {found!r}.")
    return list(found)


def sentence_in(example: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Return an example's words or token ids. One with `input_ids` is returned whole."""
    return example if "input_ids" in example else _part(example, keys or _WORD_KEYS, "words")


def sentence_and_tags(
    example: Any, keys: Sequence[str], tag_keys: Sequence[str]
) -> tuple[Any, list[Any]]:
    """Split an example. In a dict, the usual keys serve where none are named."""
    if isinstance(example, Mapping):
        return sentence_in(example, keys), spread_out(_part(example, tag_keys or _TAG_KEYS, "tags"))
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise InputError(
            "Under task=tagging an example is a pair of its words or token ids and their tags, or "
            "a dict with both."
        )
    return example[0], spread_out(example[1])


def _part(example: Mapping[str, Any], keys: Sequence[str], what: str) -> Any:
    for key in keys:
        if key in example:
            return example[key]
    raise InputError(
        f"An example has the keys {listed([*map(str, example)])}. Put its {what} under one of "
        f"{listed(keys)}."
    )


def tag_numbers(tags: Sequence[Any], classes: Sequence[str]) -> Tensor:
    """Number the tags by their place among `classes`. A whole number is a place already."""
    if any(isinstance(tag, str) for tag in tags):
        places = {name: place for place, name in enumerate(classes)}
        if unknown := [tag for tag in tags if isinstance(tag, str) and tag not in places]:
            raise InputError(
                f"An example has the tag {shown(unknown[0])}. List all tags in data.classes"
                + (f", which now has {listed(classes)}." if classes else ".")
            )
        tags = [places.get(tag, tag) for tag in tags]
    numbers = as_tensor(tags, "A tag")
    if numbers.dim() != 1 or (numbers.is_floating_point() and len(numbers)):
        raise InputError("Each tag must be a name, or a whole number from 0.")
    numbers = numbers.long()
    scored = numbers[numbers != NO_LABEL]
    if len(wrong := scored[(scored < 0) | (scored >= (len(classes) or torch.inf))]):
        among = f", and there are {len(classes)}" * bool(classes)
        raise InputError(
            f"An example has the tag {int(wrong[0])}. Tags count from 0{among}. Correct it, or "
            f"data.classes. {NO_LABEL} marks what is not scored."
        )
    return numbers


def tags_among(tags: set[Any]) -> tuple[str, ...]:
    """Name the classes of all the `tags` that some data holds. Numbers count from 0."""
    tags = tags - {NO_LABEL}
    if all(isinstance(tag, str) for tag in tags):
        return tuple(sorted(tags))
    if not all(isinstance(tag, int) and 0 <= tag < LIMITS["classes"] for tag in tags):
        raise InputError(
            f"The tags must all be names, or all whole numbers below {LIMITS['classes']:,}. "
            "Correct them."
        )
    return tuple(map(str, range(max(2, max(tags) + 1))))
