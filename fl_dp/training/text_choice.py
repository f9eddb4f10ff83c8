"""Chooses a task on tokens that suits the model and the data, and the tags that it has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fl_dp.base.config.schema import Config, DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import (
    is_causal_language_model,
    is_tagger,
    is_text_to_text,
    transformer_in,
)
from fl_dp.base.notes import Note
from fl_dp.data.datasets import is_labelled, spread_examples
from fl_dp.data.examples import Data, Records
from fl_dp.data.forms import LABEL_KEYS, inputs_and_label
from fl_dp.data.limits import check_limit
from fl_dp.data.text_forms import is_words, sentence_and_tags, tags_among
from fl_dp.training.pretrained import Base
from fl_dp.training.tasks.feeds import TokenFeed, texts_in
from fl_dp.training.tasks.language import LanguageModel, Seq2Seq, TokenTask
from fl_dp.training.tasks.tagging import Tagging


def token_task(name: str, config: DataConfig, classes: Sequence[str] = ()) -> TokenTask:
    """Make the task, with a feed that has yet to be fitted to a model."""
    feed = TokenFeed(keys=config.texts)
    if name == "tagging":
        return Tagging(feed, tuple(classes), tuple(config.labels))
    return Seq2Seq(feed) if name == "seq2seq" else LanguageModel(feed)


def suggested_text_task(
    config: Config, model: nn.Module | None, base: Base | None, train_data: Any
) -> str | None:
    """Return the task on tokens that `task=auto` stands for, if any. No value decides that."""
    if is_tagger(model):
        return _agreed(_for_tagger, train_data)
    if is_text_to_text(model):
        return "seq2seq"
    translates = model is None and base is not None and base.is_text_to_text
    if train_data is None:
        if config.data.labels or not config.data.texts:
            return None
        return "seq2seq" if translates and config.data.texts[1:] else "language_model"
    if model is not None or base is None or base.takes_images:
        return "language_model" if is_causal_language_model(model) else None
    return _agreed(partial(_for_any_head, config.data, translates), train_data)


def _agreed(suggest: Callable[[Any], str | None], train_data: Any) -> str | None:
    """Ask several examples, so that one unit's cannot change the task of all."""
    found = set(map(suggest, spread_examples(train_data) or [None]))
    if len(found) > 1:
        raise InputError(
            "The examples differ in form, as when only some have a label, so they suit several "
            "tasks. Give them one form, or set task=."
        )
    return found.pop()


def _for_tagger(example: Any) -> str | None:
    """Pairs of tensors are classified by position, as for any other model."""
    is_pair = isinstance(example, tuple) and isinstance(example[0], torch.Tensor)
    return None if is_pair else "tagging"


def _for_any_head(config: DataConfig, translates: bool, example: Any) -> str | None:
    if translates and _has_target(example, config):
        return "seq2seq"
    if not is_labelled(example):
        return "language_model"
    if is_words(inputs_and_label(example, "An example")[1]):
        raise InputError(
            "An example's label is text. Give a class as its index from 0. Otherwise set "
            "task=tagging for words' tags, task=seq2seq for a target, or task=language_model for a "
            "prompt's completion."
        )
    return None


def _has_target(example: Any, config: DataConfig) -> bool:
    """Return whether an example is two texts and no label, or has tokens for its labels."""
    texts = texts_in(example, config.texts)
    if not isinstance(example, Mapping):
        return len(texts) == 2
    if "input_ids" in example:
        labels = torch.as_tensor(example.get("labels", 0))
        return labels.dim() == 1 and not labels.is_floating_point()
    return len(texts) == 2 and (example.keys() - texts.keys()).isdisjoint(LABEL_KEYS)


def with_models_tags(config: Config, model: nn.Module | None, base: Base | None) -> Config:
    """State the tags that a trained tagger names, which are public, unless the user has others."""
    if config.data.classes:
        return config
    if model is None and base is not None:
        settings = base.settings
        tags = any(name.endswith("ForTokenClassification") for name in settings.architectures or ())
    else:
        settings, tags = getattr(transformer_in(model), "config", None), is_tagger(model)
    names = [str(name) for _, name in sorted(settings.id2label.items())] if tags else []
    if len(set(names)) < max(2, len(names)) or names[0] == "LABEL_0":
        return config
    return replace(config, data=replace(config.data, classes=names))


def with_found_tags(data: Data, config: DataConfig) -> Data:
    """Take the tags from the user's Datasets, unless they are known. No ε covers that."""
    if data.classes:
        return data
    found: set[Any] = set()
    for examples in (data.train, data.held_out):
        assert isinstance(examples, Records)
        for row in range(len(examples)):
            (example,) = examples[row : row + 1].read()
            found.update(sentence_and_tags(example, config.texts, config.labels)[1])
            check_limit("classes", len(found), "train_data", "Check which part holds the tags.")
    if len(classes := tags_among(found)) < 2:
        raise InputError("The examples have fewer than two different tags. Check them.")
    is_named = any(isinstance(tag, str) for tag in found)
    caveat = Note("found_labels" if is_named else "counted_classes")
    return replace(data, classes=classes, caveats=(*data.caveats, caveat))
