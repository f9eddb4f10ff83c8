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
from fl_dp.base.hugging_face import is_tagger, transformer_in
from fl_dp.data.forms import as_tensor
from fl_dp.data.raw import rgb_image
from fl_dp.data.text_forms import is_chat
from fl_dp.training.pretrained import Base

Inputs = dict[str, Tensor]
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids")
# What the two texts of a pair are called, by tokenisers and in the usual data sets.
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("question1", "question2")),
    *(("question", second) for second in ("sentence", "passage", "context", "answer")),
    *(("prompt", "completion"), ("source", "target"), ("input", "output"), ("document", "summary")),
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
    # How many a decoder works on beside those, with the padding that this example alone sets.
    decoded: int = 0


@dataclass(frozen=True)
class TokenFeed:
    """Makes token ids from a text, a pair of texts or given ids, and pads them into batches."""

    tokenizer: Any = None
    # Those of the text or of the two texts, where an example is a dict.
    keys: tuple[str, ...] = ()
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
        if texts := texts_in(given, self.keys):
            if len(texts) != max(1, len(self.pair)) and self.tokenizer is not None:
                raise InputError("Some examples are one text, and some a pair. Give all one form.")
            return self.tokenised(list(texts.values()))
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
        self.check_fits(len(kept))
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

    def check_fits(self, length: int) -> None:
        if self.limit is not None and length > self.limit:
            raise InputError(
                f"An example has {length:,} tokens, and the model takes {self.limit:,}. Set "
                "data.max_length to cut it."
            )

    def check_known(self, ids: Tensor) -> None:
        """Refuse an id out of range. On a GPU its lookup would end the whole run."""
        if self.vocabulary and ((ids < 0) | (ids >= self.vocabulary)).any():
            raise InputError(f"An example has a token outside the model's {self.vocabulary:,}.")

    def tokenised(self, texts: list[Any]) -> Inputs:
        found = self._cut(*map(_plain, texts), return_token_type_ids=self.typed)
        return {name: found[name] for name in ("input_ids", "token_type_ids")[: 1 + self.typed]}

    def target(self, text: Any) -> Tensor:
        """Tokenise what a decoder is to write, for which a tokeniser may have other rules."""
        return self._cut(text_target=_plain(text))["input_ids"]

    def located(self, text: str, **options: Any) -> tuple[Tensor, Tensor]:
        """Return the ids, and where each starts and ends in `text`. An added one has no width."""
        found = self.needed_tokenizer()(text, return_offsets_mapping=True, verbose=False, **options)
        if "offset_mapping" not in found:
            raise InputError(
                "This model's tokeniser cannot tell where its tokens lie in a text. Give the "
                "examples as input_ids and labels."
            )
        self.check_known(ids := torch.tensor(found["input_ids"], dtype=torch.long))
        return ids, torch.tensor(found["offset_mapping"], dtype=torch.long).view(-1, 2)

    def needed_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError(
                "An example is text, and this model has no tokeniser. Use model=huggingface, or "
                "give the examples as token ids."
            )
        return self.tokenizer

    def _cut(self, *texts: str, **options: Any) -> Inputs:
        options |= {"truncation": True, "max_length": self.max_length}
        found = self.needed_tokenizer()(*texts, return_attention_mask=False, **options)
        inputs = {name: torch.tensor(values, dtype=torch.long) for name, values in found.items()}
        self.check_known(inputs["input_ids"])
        return inputs


def _plain(text: Any) -> str:
    if not isinstance(text, str):
        raise InputError("An example is a chat, which only task=language_model takes. Set that.")
    return text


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


def texts_in(given: Any, keys: Sequence[str]) -> dict[str, Any]:
    """Return the one or two texts or chats in an example, unless it holds tokens too."""
    if not isinstance(given, Mapping):
        is_pair = isinstance(given, tuple | list) and len(given) == 2 and not is_chat(given)
        parts, names = given if is_pair else [given], keys if keys[1:] else _PAIRS[0]
        return dict(zip(names, parts, strict=False)) if all(map(_is_text, parts)) else {}
    if "input_ids" in given:
        return {}
    texts = {name: value for name, value in given.items() if _is_text(value)}
    alone = keys[0] if keys else next(iter(texts)) if len(texts) == 1 else "text"
    choices: list[Sequence[str]] = [keys] if keys[1:] else [(alone, "text_pair"), (alone,)]
    choices += [] if keys else [("messages",), *_PAIRS]
    return next(({n: texts[n] for n in names} for names in choices if texts.keys() >= {*names}), {})


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or is_chat(value)


def padded_to(rows: Sequence[Tensor], width: int, filler: int) -> Tensor:
    stack = nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=filler)
    return nn.functional.pad(stack, (0, width - stack.shape[1]), value=filler)


def is_text_or_tokens(inputs: Any, config: DataConfig) -> bool:
    """Return whether a token feed would lose nothing of `inputs` that a model could take."""
    if texts_in(inputs, config.texts):
        return True
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return False
    flat = not isinstance(inputs["input_ids"], Tensor) or inputs["input_ids"].dim() == 1
    return flat and all(key in TOKEN_KEYS or isinstance(v, str) for key, v in inputs.items())


def token_feed(model: nn.Module, base: Base | None, config: DataConfig, inputs: Any) -> TokenFeed:
    """Make the feed for examples like `inputs`, with the tokeniser of `base` or of the model."""
    inner, tokenizer = transformer_in(model), None
    if texts_in(inputs, config.texts):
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
    pair, typed, _ = form_of(inputs, config)
    # A lone client shows no example, and its rows may have types.
    typed |= is_tagger(model) and getattr(settings, "type_vocab_size", 0) > 1
    return TokenFeed(
        tokenizer,
        config.texts,
        length,
        limit,
        getattr(settings, "pad_token_id", None) or 0,
        getattr(settings, "vocab_size", None),
        typed or (bool(pair) and "token_type_ids" in getattr(tokenizer, "model_input_names", ())),
        pair,
    )


def form_of(inputs: Any, config: DataConfig) -> tuple[tuple[str, ...], bool, bool]:
    """Return the keys of any pair of texts, and whether an example has token types, and text."""
    texts = texts_in(inputs, config.texts)
    typed = isinstance(inputs, Mapping) and "token_type_ids" in inputs
    return tuple(texts) if len(texts) > 1 else (), typed, bool(texts)


def unused_texts(inputs: Any, config: DataConfig) -> list[str]:
    """Return the keys of the texts that a feed skips, unless the user has named the one to use."""
    used = texts_in(inputs, ()) if isinstance(inputs, Mapping) and not config.text else {}
    given = inputs.items() if used else ()
    return [key for key, value in given if _is_text(value) and key not in used]


def _base_of(model: Any) -> Base:
    with suppress(AttributeError):
        if model.name_or_path:
            return Base(model.name_or_path)
    raise InputError(
        "The examples are text, which needs a pretrained model's tokeniser. Add model=huggingface "
        "and model.pretrained, give token ids, or write an fl_dp.Task whose collate takes text."
    )
