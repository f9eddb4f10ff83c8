"""Predictions of a model that takes text or pictures through its own preparation."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map

from fl_dp.atomic import expanded
from fl_dp.config.schema import DataConfig, FinetuneConfig, LoraConfig, PretrainedConfig, validated
from fl_dp.data.raw import PictureEncoding
from fl_dp.data.stored_encoding import encoding_from
from fl_dp.data.texts import TextEncoding
from fl_dp.errors import InputError
from fl_dp.handover.answers import answers
from fl_dp.handover.preparation import Preparation, damaged, model_bytes
from fl_dp.handover.weights import state_in, trained_model
from fl_dp.learning.micro_batches import alike_in_length
from fl_dp.learning.precision import arithmetic, is_mixed, narrow_frozen_matrices, weight_type
from fl_dp.learning.pretrained import build_pretrained
from fl_dp.learning.products import Kernels
from fl_dp.pretrained.hub import Base
from fl_dp.results.folder import MODEL
from fl_dp.tasks.feeding import token_feed
from fl_dp.tasks.feeds import Encoded, Feed, ImageFeed, TokenFeed
from fl_dp.tasks.language_model import logits_of
from fl_dp.tasks.outputs import outputs_of

_POSITIONS = 512


def is_fed(preparation: Preparation) -> bool:
    takes_text = (preparation.encoding or {}).get("kind") == "text" or preparation.max_length
    return bool(preparation.base or takes_text or preparation.task.name == "language_model")


def fed_predictions(
    folder: Path,
    preparation: Preparation,
    data: Any,
    own: nn.Module | str | None,
    device: torch.device,
) -> tuple[pd.DataFrame, list[str] | None]:
    """A row for each example and, for a folder of images, each one's file."""
    if preparation.task.name is None:
        raise InputError(
            f"Only this run's own task knows how to feed its model. Load {MODEL} into the model, "
            "and call it yourself."
        )
    encoding = _encoding(preparation, folder)
    inputs, files = _pairs(data, preparation.pair) if preparation.pair else _read(data, encoding)
    model, base = _model(folder, preparation, own)
    feed: Feed
    if isinstance(encoding, PictureEncoding) and base is not None:
        feed = ImageFeed(base.image_processor, encoding.side)
    else:
        feed = token_feed(model, base, DataConfig(max_length=preparation.max_length), inputs[0])
    model.to(device)
    with arithmetic(preparation.precision, device), Kernels(model).in_use():
        if preparation.task.name == "language_model" and isinstance(feed, TokenFeed):
            return pd.DataFrame(_rows(feed, inputs, device, _continuations(model, feed))), files
        rows = _rows(feed, inputs, device, lambda batch: outputs_of(model, batch).logits.cpu())
    return answers(torch.stack(rows), preparation.task), files


def _encoding(preparation: Preparation, folder: Path) -> TextEncoding | PictureEncoding:
    if preparation.encoding is None:
        takes_images = preparation.base is not None and preparation.base.head == "images"
        return PictureEncoding() if takes_images else TextEncoding()
    encoding = encoding_from(preparation.encoding)
    if not isinstance(encoding, TextEncoding | PictureEncoding):
        raise damaged(folder, "its encoding does not suit the model")
    return encoding


def _read(data: Any, encoding: TextEncoding | PictureEncoding) -> tuple[Any, list[str] | None]:
    files = None
    if isinstance(data, str | os.PathLike):
        path = expanded(data)
        if not os.path.exists(path):
            raise InputError(
                f"{path!s:.200}: there is no such file or folder. Check the path, or give "
                "examples as a list."
            )
        inputs = encoding.inputs(path)
        files = encoding.names(path) if isinstance(encoding, PictureEncoding) else None
    else:
        inputs = encoding.encode(data)
    if not len(inputs):
        raise InputError("There are no examples to predict for. Give at least one.")
    return inputs, files


def _pairs(data: Any, keys: list[str]) -> tuple[list[Any], None]:
    """From a table or dicts with both `keys`, or from a list of pairs."""
    if isinstance(data, list | tuple):
        rows = [[*map(row.get, keys)] if isinstance(row, Mapping) else row for row in data]
        if not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
            raise InputError(f"The model takes pairs of texts. Give each as ({', '.join(keys)}).")
        data = pd.DataFrame(rows, columns=keys)
    return [*zip(*(_read(data, TextEncoding(key))[0] for key in keys), strict=True)], None


def _model(
    folder: Path, preparation: Preparation, own: nn.Module | str | None
) -> tuple[nn.Module, Base | None]:
    stored = preparation.base
    if stored is None:
        return trained_model(folder, preparation, own), None
    if isinstance(own, nn.Module) or not (own or stored.name):
        raise InputError(
            f"{folder / MODEL} holds only what was trained of a pretrained model. Name that "
            "model's folder with --model, or with model= in Python."
        )
    content = model_bytes(folder)
    preparation.check_model(content, folder)
    state, revision = state_in(content, folder), None if own else stored.revision
    base = Base.of(PretrainedConfig(pretrained=own or stored.name, revision=revision))
    finetune = FinetuneConfig(lora=validated(LoraConfig, stored.lora, "base.lora."))
    model, found = build_pretrained(base, stored.head, preparation.outputs or 0, finetune)
    if found.digest != stored.digest:
        raise InputError(
            f"{base.name} is not the model that this run began from, whose weights were others. "
            "Name that one with --model, or with model= in Python."
        )
    model.to(getattr(torch, weight_type(preparation.precision)))
    whole = model.state_dict()
    try:
        model.load_state_dict({name: whole[name] for name in found.supplied} | state)
    except RuntimeError as error:
        raise damaged(folder, f"its base does not suit {MODEL}: {error!s:.200}") from None
    if is_mixed(preparation.precision):
        narrow_frozen_matrices(model)
    return model.eval(), base


def _rows(
    feed: Feed, inputs: Sequence[Any], device: torch.device, answer: Callable[[Any], Any]
) -> list[Any]:
    """What `answer` gives for each of `inputs`, in their order."""
    found: list[Any] = [None] * len(inputs)
    for start in range(0, len(inputs), feed.at_once):
        some = [*map(feed.inputs, inputs[start : start + feed.at_once])]
        unlabelled = [Encoded(one, torch.empty(0), feed.length(one)) for one in some]
        for rows in alike_in_length(unlabelled, _POSITIONS):
            batch = feed.stacked([some[row] for row in rows], unlabelled[rows[0]].length)
            for row, given in zip(
                rows, answer(tree_map(lambda t: t.to(device), batch)), strict=True
            ):
                found[start + row] = given
    return found


def _continuations(model: nn.Module, feed: TokenFeed) -> Callable[[Any], Iterator[dict[str, Any]]]:
    """The likeliest next token, and how well the model foresaw each text."""

    def answer(batch: dict[str, Tensor]) -> Iterator[dict[str, Any]]:
        tokens, lengths = batch["input_ids"], batch["attention_mask"].sum(dim=1).tolist()
        for ids, logits, length in zip(tokens, logits_of(model, tokens), lengths, strict=True):
            loss = cross_entropy(logits[: length - 1], ids[1:length]).double()
            yield {
                "prediction": feed.tokenizer.decode([int(logits[length - 1].argmax())]),
                "perplexity": float(loss.exp()) if length > 1 else math.nan,
                "tokens": length - 1,
            }

    return answer
