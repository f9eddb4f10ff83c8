"""Turns text, tokens and pictures into the inputs of a pretrained model.

Each example is prepared alone, by a tokeniser or a preprocessing that is public.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import transformer_in
from fl_dp.data.forms import as_tensor, inputs_and_label
from fl_dp.data.raw import rgb_image
from fl_dp.training.pretrained import Base

Inputs = dict[str, Tensor]
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids")
# What the two texts of a pair are called, by tokenisers and in the usual data sets.
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("question1", "question2")),
    *(("question", second) for second in ("sentence", "passage", "context")),
)
_DEFAULT_LENGTH = 512
# A tokeniser that knows no limit states 1e30.
_NO_LIMIT = 10**9


class Encoded(NamedTuple):
    """One example, ready to be stacked."""

    inputs: Inputs
    label: Tensor
    # How many positions the model works on.
    length: int


@dataclass(frozen=True)
class TokenFeed:
    """Makes token ids from a text, a pair of texts or given ids, and pads them into batches."""

    tokenizer: Any = None
    # The key of the text, where an example is a dict.
    key: str | None = None
    max_length: int | None = None
    # The most positions that the model has.
    limit: int | None = None
    pad_id: int = 0
    # Unknown for a model of the user's own.
    vocabulary: int | None = None
    # Whether every example is given token types. It must not follow from a batch's members.
    typed: bool = False
    # The keys of the two texts, where examples are pairs.
    pair: tuple[str, ...] = ()
    # How many examples may be held at once, to be sorted by length.
    at_once = 1024

    def inputs(self, given: Any) -> Inputs:
        if texts := texts_in(given, self.key):
            return self._tokenised(list(texts.values()))
        if not isinstance(given, Mapping):
            given = {"input_ids": given}
        if "input_ids" not in given:
            raise InputError(
                f"An example has the keys {', '.join(map(str, given))}. Give it input_ids, name "
                "its text with data.text, or call the two of a pair text and text_pair."
            )
        ids = as_tensor(given["input_ids"], "An example's input_ids")
        if ids.dim() != 1 or (ids.is_floating_point() and len(ids)):
            raise InputError(
                f"An example is {ids.dtype} of shape {tuple(ids.shape)}, and this model takes "
                "text, or one row of token ids."
            )
        found = {"input_ids": ids.long()}
        if self.typed:
            found["token_type_ids"] = torch.as_tensor(given.get("token_type_ids", ids * 0)).long()
        kept = self.unpadded(given, len(ids))
        if self.limit is not None and len(kept) > self.limit:
            raise InputError(
                f"An example has {len(kept):,} tokens, and the model takes {self.limit:,}. Set "
                "data.max_length to cut it."
            )
        self.check_known(ids[kept])
        return {name: values[kept] for name, values in found.items()}

    def unpadded(self, given: Any, length: int) -> Tensor:
        """Return the places of an example's own tokens, up to `max_length`."""
        mask = given.get("attention_mask") if isinstance(given, Mapping) else None
        places = torch.arange(length) if mask is None else torch.as_tensor(mask).nonzero()[:, 0]
        return places[: self.max_length]

    def length(self, inputs: Inputs) -> int:
        return max(1, len(inputs["input_ids"]))

    def bucket(self, length: int) -> int:
        """Return a padded width for this length alone. Beyond 16 it is at most a quarter more."""
        step = max(4, 2 ** (length - 1).bit_length() // 8)
        return min(-(-length // step) * step, self.limit or 2 * length + 4)

    def stacked(self, examples: Sequence[Inputs], width: int) -> Inputs:
        """Pad on the right. An example without tokens attends to its first padding."""
        lengths = torch.tensor([*map(self.length, examples)])
        batch = {
            name: padded_to(
                [example[name] for example in examples], width, self.pad_id * (name == "input_ids")
            )
            for name in examples[0]
        }
        return batch | {"attention_mask": (torch.arange(width) < lengths[:, None]).long()}

    def stand_in(self, length: int, generator: torch.Generator) -> Any:
        """Make up ids from a few tokens, so that some repeat."""
        known = min(self.vocabulary or 2, 12)
        ids = torch.randint(known, (length,), generator=generator)
        return ids.where(ids != self.pad_id, (self.pad_id + 1) % known)

    def check_known(self, ids: Tensor) -> None:
        """Refuse an id out of range. On a GPU its lookup would end the whole run."""
        if self.vocabulary and ((ids < 0) | (ids >= self.vocabulary)).any():
            raise InputError(f"An example has a token outside the model's {self.vocabulary:,}.")

    def _tokenised(self, texts: list[str]) -> Inputs:
        if self.tokenizer is None:
            raise InputError(
                "An example is text, and this model has no tokeniser. Use model=huggingface, or "
                "give the examples as token ids."
            )
        if len(texts) != max(1, len(self.pair)):
            raise InputError("Some examples are one text, and some a pair. Give all in one form.")
        cut = {"truncation": True, "max_length": self.max_length}
        parts = {"return_attention_mask": False, "return_token_type_ids": self.typed}
        found = self.tokenizer(*texts, **parts, **cut)
        inputs = {name: torch.tensor(values, dtype=torch.long) for name, values in found.items()}
        self.check_known(inputs["input_ids"])
        return {name: inputs[name] for name in ("input_ids", "token_type_ids")[: 1 + self.typed]}


@dataclass(frozen=True)
class ImageFeed:
    """Makes pixel values from a picture, with the model's own preprocessing."""

    processor: Any
    # The length to which both sides are resized first.
    side: int | None = None
    at_once = 32

    def inputs(self, given: Any) -> Inputs:
        if isinstance(given, Mapping):
            named = (given[key] for key in ("pixel_values", "image", "img") if key in given)
            given = next(named, next(iter(given.values())))
        if not isinstance(given, Image.Image):
            given = as_tensor(given, "An image")
            if given.is_floating_point():
                # The user's own transform has prepared it.
                return {"pixel_values": given}
        image = rgb_image(given, self.side)
        return {"pixel_values": self.processor(image, return_tensors="pt")["pixel_values"][0]}

    def length(self, inputs: Inputs) -> int:
        """Return the number of patches of 16×16."""
        return max(1, inputs["pixel_values"].shape[1:].numel() // 256)

    def bucket(self, length: int) -> int:
        return length

    def stacked(self, examples: Sequence[Inputs], width: int) -> Inputs:
        return {"pixel_values": torch.stack([example["pixel_values"] for example in examples])}

    def stand_in(self, length: int, generator: torch.Generator) -> Any:
        return torch.randint(256, (3, 32, 32), generator=generator, dtype=torch.uint8)


Feed = TokenFeed | ImageFeed


class FedTask(Protocol):
    """A built-in task with a feed, whose examples can go in batches of any width and members."""

    @property
    def feed(self) -> Feed: ...

    def encoded(self, example: Any) -> Encoded: ...

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any: ...

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        """Make up an example, for a trial or to fill a batch."""
        ...

    def example_losses(self, model: nn.Module, batch: Any) -> Tensor:
        """Return what `loss` gives for each example alone."""
        ...

    def weight(self, batch: Any) -> int:
        """Return how many terms the batch's `loss` is the mean of."""
        ...


def texts_in(given: Any, key: str | None) -> dict[str, str]:
    """Return the text or the pair of texts in an example, unless it holds tokens too."""
    if not isinstance(given, Mapping):
        parts = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
        are_texts = all(isinstance(part, str) for part in parts)
        return dict(zip(_PAIRS[0], map(str, parts), strict=False)) if are_texts else {}
    if "input_ids" in given:
        return {}
    texts = {name: value for name, value in given.items() if isinstance(value, str)}
    alone = key or (next(iter(texts)) if len(texts) == 1 else "text")
    choices = [(alone, "text_pair"), (alone,), *(() if key else _PAIRS)]
    return next(({n: texts[n] for n in names} for names in choices if texts.keys() >= {*names}), {})


def padded_to(rows: Sequence[Tensor], width: int, filler: int) -> Tensor:
    stack = nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=filler)
    return nn.functional.pad(stack, (0, width - stack.shape[1]), value=filler)


def is_causal_language_model(model: object) -> bool:
    inner = transformer_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def inputs_of(example: Any, *, labelled: bool) -> Any:
    return inputs_and_label(example, "An example")[0] if labelled else example


def is_text_or_tokens(inputs: Any, config: DataConfig) -> bool:
    """Return whether a token feed would lose nothing of `inputs` that a model could take."""
    if texts_in(inputs, config.text):
        return True
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return False
    flat = not isinstance(inputs["input_ids"], Tensor) or inputs["input_ids"].dim() == 1
    return flat and all(key in TOKEN_KEYS or isinstance(v, str) for key, v in inputs.items())


def token_feed(model: nn.Module, base: Base | None, config: DataConfig, inputs: Any) -> TokenFeed:
    """Make the feed for examples like `inputs`, with the tokeniser of `base` or of the model."""
    inner, tokenizer = transformer_in(model), None
    if texts_in(inputs, config.text):
        base = base or _base_of(inner)
        tokenizer = base.tokenizer
    settings = None if inner is None else inner.config.get_text_config()
    limits = [getattr(settings, "max_position_embeddings", None)]
    limits += [] if tokenizer is None else [tokenizer.model_max_length]
    limit = min((n for n in limits if n is not None and 0 < n < _NO_LIMIT), default=None)
    length = config.max_length
    if length is not None and limit is not None and length > limit:
        raise InputError(
            f"data.max_length={length} is more than the model takes, which is {limit}."
        )
    if tokenizer is not None:
        length = length or min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    pair, typed = form_of(inputs, config)
    return TokenFeed(
        tokenizer,
        config.text,
        length,
        limit,
        getattr(settings, "pad_token_id", None) or 0,
        getattr(settings, "vocab_size", None),
        typed or (bool(pair) and "token_type_ids" in getattr(tokenizer, "model_input_names", ())),
        pair,
    )


def form_of(inputs: Any, config: DataConfig) -> tuple[tuple[str, ...], bool]:
    """Return the keys of an example's texts, if it is a pair, and whether it has token types."""
    texts = texts_in(inputs, config.text)
    typed = isinstance(inputs, Mapping) and "token_type_ids" in inputs
    return tuple(texts) if len(texts) > 1 else (), typed


def unused_texts(inputs: Any, config: DataConfig) -> list[str]:
    """Return the keys of the texts that a feed skips, unless the user has named the one to use."""
    used = texts_in(inputs, None) if isinstance(inputs, Mapping) and not config.text else {}
    given = inputs.items() if used else ()
    return [key for key, value in given if isinstance(value, str) and key not in used]


def _base_of(model: Any) -> Base:
    with suppress(AttributeError):
        if model.name_or_path:
            return Base(model.name_or_path)
    raise InputError(
        "The examples are text, which needs a pretrained model's tokeniser. Add model=huggingface "
        "and model.pretrained, give token ids, or write an fl_dp.Task whose collate takes text."
    )
