"""Which feed a model and its examples need, if any."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from fl_dp.config.schema import DataConfig
from fl_dp.data.forms import inputs_and_label
from fl_dp.errors import InputError
from fl_dp.pretrained.hub import Base
from fl_dp.pretrained.libraries import transformer_in
from fl_dp.tasks.feeds import TOKEN_KEYS, TokenFeed, texts_in

_DEFAULT_LENGTH = 512
# A tokeniser that knows no limit states 1e30.
_NO_LIMIT = 10**9


def is_causal_language_model(model: object) -> bool:
    inner = transformer_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def inputs_of(example: Any, *, labelled: bool) -> Any:
    return inputs_and_label(example, "An example")[0] if labelled else example


def is_text_or_tokens(inputs: Any, config: DataConfig) -> bool:
    """Whether a token feed would lose nothing of these inputs that a model could take."""
    if texts_in(inputs, config.text):
        return True
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return False
    flat = not isinstance(inputs["input_ids"], Tensor) or inputs["input_ids"].dim() == 1
    return flat and all(key in TOKEN_KEYS or isinstance(v, str) for key, v in inputs.items())


def token_feed(model: nn.Module, base: Base | None, config: DataConfig, inputs: Any) -> TokenFeed:
    """For examples like these `inputs`. `base` has the tokeniser, unless the model names one."""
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
    """The keys of its two texts, if it is a pair, and whether it has token types."""
    texts = texts_in(inputs, config.text)
    typed = isinstance(inputs, Mapping) and "token_type_ids" in inputs
    return tuple(texts) if len(texts) > 1 else (), typed


def unused_texts(inputs: Any, config: DataConfig) -> list[str]:
    """The keys of the texts that a feed passes over, unless the user has said which one counts."""
    used = texts_in(inputs, None) if isinstance(inputs, Mapping) and not config.text else {}
    return (
        [key for key in inputs if isinstance(inputs[key], str) and key not in used] if used else []
    )


def _base_of(model: Any) -> Base:
    with suppress(AttributeError):
        if model.name_or_path:
            return Base(model.name_or_path)
    raise InputError(
        "The examples are text, which needs a pretrained model's tokeniser. Add model=huggingface "
        "and model.pretrained, give token ids, or write an fl_dp.Task whose collate takes text."
    )
