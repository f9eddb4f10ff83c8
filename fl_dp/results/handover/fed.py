"""Predictions of a model that takes tokens or pictures: classes, tags, next tokens or text."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_map

from fl_dp.base.atomic import expanded
from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import quietly, transformer_in
from fl_dp.data.encoding import encoding_from
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.data.raw import PictureEncoding
from fl_dp.data.tables.texts import TextEncoding, cells_for
from fl_dp.data.text_forms import is_chat, sentence_in
from fl_dp.results.folder import MODEL
from fl_dp.results.handover.model import answers, model_and_base, output_names
from fl_dp.results.handover.preparation import Preparation, damaged
from fl_dp.training.devices import arithmetic
from fl_dp.training.kernels import Kernels
from fl_dp.training.local import alike_in_length
from fl_dp.training.tasks.dialogue import prompt_tokens
from fl_dp.training.tasks.feeds import (
    Encoded,
    Feed,
    ImageFeed,
    Inputs,
    TokenFeed,
    texts_in,
    token_feed,
)
from fl_dp.training.tasks.language import logits_of
from fl_dp.training.tasks.supervised import outputs_of
from fl_dp.training.tasks.tagging import first_tokens, tag_logits

# The most tokens in one batch, and in what a model writes.
_POSITIONS, _MOST_WRITTEN = 512, 256
# For a word of which the tokeniser keeps nothing.
_NO_TAG = "_"

# rows(examples, answer) calls `answer` on batches, and gives its rows in the examples' order.
Rows = Callable[[Sequence[Any], Callable[[Inputs], Any]], list[Any]]


def is_fed(preparation: Preparation) -> bool:
    takes_text = (preparation.encoding or {}).get("kind") == "text" or preparation.max_length
    return bool(preparation.base or takes_text or preparation.task.name in TOKEN_TASKS)


def fed_predictions(
    folder: Path,
    preparation: Preparation,
    data: Any,
    own: nn.Module | str | None,
    device: torch.device,
) -> tuple[pd.DataFrame, list[str] | None]:
    """Predict with a model that takes tokens or pictures. Also return any images' file names."""
    if (task := preparation.task.name) is None:
        raise InputError(
            f"Only this run's own task knows how to feed its model. Load {MODEL} into the model, "
            "and call it yourself."
        )
    encoding = _encoding(preparation, folder)
    inputs, files = _read(data, encoding, task)
    model, base = model_and_base(folder, preparation, own)
    feed: Feed
    if isinstance(encoding, PictureEncoding) and base is not None:
        feed = ImageFeed(base.image_processor, encoding.side)
    else:
        like = "" if task in TOKEN_TASKS and not _are_ids(inputs[0]) else inputs[0]
        feed = token_feed(model, base, DataConfig(max_length=preparation.max_length), like)
    rows = partial(_rows, feed, device)
    with arithmetic(preparation.precision, device), Kernels(model.to(device)).in_use():
        if task not in TOKEN_TASKS or not isinstance(feed, TokenFeed):
            logits = rows(inputs, lambda batch: outputs_of(model, batch).logits.cpu())
            return answers(torch.stack(logits), preparation.task), files
        if task == "tagging":
            texts = _tags(model, feed, rows, inputs, preparation.task.classes)
        elif task == "seq2seq" or preparation.pair or any(map(is_chat, inputs)):
            texts = _written(model, feed, rows, inputs, is_causal=task != "seq2seq")
        else:
            return pd.DataFrame(rows(inputs, partial(_next_tokens, model, feed))), files
    return pd.DataFrame({"prediction": texts}), files


def _encoding(preparation: Preparation, folder: Path) -> TextEncoding | PictureEncoding:
    task, encoding = preparation.task.name or "", None
    if preparation.encoding is not None:
        encoding = encoding_from(preparation.encoding)
    elif preparation.base is not None and preparation.base.head == "images":
        encoding = PictureEncoding()
    else:
        first, second = [*preparation.pair, None, None][:2]
        encoding = TextEncoding(first or "text", second=None if task in TOKEN_TASKS else second)
    if not isinstance(encoding, TextEncoding | PictureEncoding):
        raise damaged(folder, "its encoding does not suit the model")
    return replace(encoding, cells=cells_for(task)) if encoding.kind == "text" else encoding


def _read(
    data: Any, encoding: TextEncoding | PictureEncoding, task: str
) -> tuple[Any, list[str] | None]:
    inputs: Any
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
    elif isinstance(encoding, TextEncoding) and task in TOKEN_TASKS and _is_listed(data):
        inputs = [_input_of(example, encoding, task) for example in data]
        inputs = inputs if all(map(_are_ids, inputs)) else encoding.encode(inputs)
    else:
        inputs = encoding.encode(data)
    if not len(inputs):
        raise InputError("There are no examples to predict for. Give at least one.")
    return inputs, files


def _is_listed(data: Any) -> bool:
    return isinstance(data, list | tuple | Tensor) or hasattr(data, "column_names")


def _input_of(example: Any, encoding: TextEncoding, task: str) -> Any:
    """Take a dict as training did, though it need not have its target or its tags."""
    if not isinstance(example, Mapping) or "input_ids" in example:
        return example
    if encoding.column in example:
        return example[encoding.column]
    if task == "tagging":
        return sentence_in(example, ())
    return next(iter(texts_in(example, ()).values()), example)


def _are_ids(example: Any) -> bool:
    if isinstance(example, list):
        return bool(example) and all(isinstance(token, int) for token in example)
    return isinstance(example, Tensor) or (isinstance(example, Mapping) and "input_ids" in example)


def _rows(
    feed: Feed, device: torch.device, inputs: Sequence[Any], answer: Callable[[Any], Any]
) -> list[Any]:
    """Call `answer` on batches of like length, and return its rows in the order of `inputs`."""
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


def _text(feed: TokenFeed, tokens: list[int], **options: Any) -> str:
    """A model that was given ids answers with ids."""
    return (
        str(feed.tokenizer.decode(tokens, **options))
        if feed.tokenizer
        else " ".join(map(str, tokens))
    )


def _next_tokens(model: nn.Module, feed: TokenFeed, batch: Inputs) -> Iterator[dict[str, Any]]:
    """Yield each text's likeliest next token and its perplexity."""
    tokens, lengths = batch["input_ids"], batch["attention_mask"].sum(dim=1).tolist()
    for ids, logits, length in zip(tokens, logits_of(model, tokens), lengths, strict=True):
        loss = cross_entropy(logits[: length - 1], ids[1:length]).double()
        yield {
            "prediction": _text(feed, [int(logits[length - 1].argmax())]),
            "perplexity": float(loss.exp()) if length > 1 else math.nan,
            "tokens": length - 1,
        }


def _tags(
    model: nn.Module, feed: TokenFeed, rows: Rows, inputs: Sequence[Any], classes: Sequence[str]
) -> list[str]:
    """Give each word or id a tag. A long sentence goes through the model in parts."""

    def answer(batch: Inputs) -> Iterator[list[str]]:
        logits, lengths = tag_logits(model, batch), batch["attention_mask"].sum(dim=1).tolist()
        names = output_names(classes, logits.shape[-1])
        for tags, length in zip(logits.argmax(dim=-1).tolist(), lengths, strict=True):
            yield [names[tag] for tag in tags[:length]]

    if _are_ids(inputs[0]):
        return [*map(" ".join, rows(inputs, answer))]
    parts = []
    for row, words in enumerate(inputs):
        done = 0
        while done < len(words):
            tokens, firsts = first_tokens(feed, words[done : done + (feed.max_length or 0)])
            parts.append((row, tokens, firsts.tolist() or [-1]))
            done += len(parts[-1][2])
    found: list[list[str]] = [[] for _ in inputs]
    for (row, _, places), tags in zip(parts, rows([p[1] for p in parts], answer), strict=True):
        found[row] += [_NO_TAG if place < 0 else tags[place] for place in places]
    return [*map(" ".join, found)]


def _written(
    model: Any, feed: TokenFeed, rows: Rows, inputs: Sequence[Any], *, is_causal: bool
) -> list[str]:
    """Write each target, completion or answer, with the likeliest token at every step."""
    if transformer_in(model) is None:
        raise InputError("Only a model of transformers can write text. Call your own yourself.")
    longest, limit = feed.max_length or _MOST_WRITTEN, feed.limit or math.inf
    most = int(min(longest, _MOST_WRITTEN, limit / 2 if is_causal else limit - 1))
    if is_causal and feed.tokenizer:
        inputs = [prompt_tokens(feed, one, int(min(longest, limit - most))) for one in inputs]
    stated = model.generation_config.eos_token_id
    ends = {*(stated if isinstance(stated, list) else [stated])}
    ends = (ends | {getattr(feed.tokenizer, "eos_token_id", None)}) - {None}
    options = {"max_new_tokens": most, "eos_token_id": sorted(ends) or None}
    # What a published model suggests for its own task, such as a least length, is not for this one.
    options |= {"do_sample": False, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}
    options |= {"use_cache": True, "pad_token_id": feed.pad_id, "trust_remote_code": False}

    def answer(batch: Inputs) -> Iterator[str]:
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        if is_causal:
            # It goes on from the last position, so the padding moves to the left.
            order = mask.argsort(dim=1, stable=True)
            tokens, mask = tokens.gather(1, order), mask.gather(1, order)
        with quietly():
            written = model.generate(input_ids=tokens, attention_mask=mask, **options)
        for row in written[:, tokens.shape[1] if is_causal else 1 :].tolist():
            end = next((place for place, token in enumerate(row) if token in ends), None)
            yield _text(feed, row[:end], skip_special_tokens=True).strip()

    return rows(inputs, answer)
