"""Tasks with a label for each token: what they share, language modelling, and text to text."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves

from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import is_text_to_text, transformer_in
from fl_dp.data.forms import NO_LABEL, as_tensor
from fl_dp.data.text_forms import is_chat
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import BuiltInScores, Classification
from fl_dp.training.tasks.dialogue import answered
from fl_dp.training.tasks.feeds import Encoded, TokenFeed, padded_to, texts_in

# The exponential of a greater loss is no float.
_GREATEST_LOSS = 700
_LEAST_DECODED = 8


@dataclass(frozen=True)
class TokenTask(Task):
    """A batch is its inputs, and a label or -100 for each position of the model's outputs.

    A batch's loss is the mean over its labels, so under DP-SGD an example's is that over its own.
    """

    feed: TokenFeed = field(default_factory=TokenFeed)

    def encoded(self, example: Any) -> Encoded:
        raise NotImplementedError

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        raise NotImplementedError

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        raise NotImplementedError

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the scores by (example, position, class)."""
        raise NotImplementedError

    def check_model(self, model: nn.Module, device: torch.device) -> None:
        """Refuse a model that does not suit the task, without any example."""

    def inputs_in(self, example: Any) -> Any:
        """Return the part of an example that tells which feed it needs."""
        return example

    def collate(self, examples: list[Any]) -> Any:
        encoded = list(map(self.encoded, examples))
        return self.stacked(encoded, max(example.length for example in encoded))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, targets = self._scored_logits(model, batch)
        return cross_entropy(logits, targets, reduction="sum") / max(len(targets), 1)

    def example_losses(self, model: nn.Module, batch: Any) -> Tensor:
        logits, targets = self.logits(model, batch).flatten(0, 1), batch[1]
        losses = cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        return losses.sum(dim=1) / (targets != NO_LABEL).sum(dim=1).clamp(min=1)

    def scores(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        sums: Counter[Any] = Counter()
        for batch in batches:
            sums.update(self._sums(*self._scored_logits(model, batch), batch[1]))
        scores = self.scores_of(sums)
        scores.predictions.sums = sums
        return scores

    def scores_of(self, sums: Counter[Any]) -> BuiltInScores:
        raise NotImplementedError

    def _sums(self, logits: Tensor, targets: Tensor, labels: Tensor) -> Mapping[Any, Any]:
        """Return what a batch adds to the scores. `targets` are those of `labels` that count."""
        raise NotImplementedError

    def weight(self, batch: Any) -> int:
        return int((batch[1] != NO_LABEL).sum())

    def _scored_logits(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the scores and the label of each position that has one."""
        scored = batch[1] != NO_LABEL
        return self.logits(model, batch)[scored], batch[1][scored]


@dataclass(frozen=True)
class Generative(TokenTask):
    """The labels are tokens of the model's own vocabulary."""

    def scores_of(self, sums: Counter[Any]) -> BuiltInScores:
        scores, count = BuiltInScores(Classification()), sums["tokens"] or math.nan
        loss = sums["loss"] / count
        perplexity = math.inf if loss > _GREATEST_LOSS else math.exp(loss)
        scores.update(perplexity=perplexity, accuracy=sums["hits"] / count, loss=loss)
        return scores

    def _sums(self, logits: Tensor, targets: Tensor, labels: Tensor) -> Mapping[Any, Any]:
        loss = float(cross_entropy(logits, targets, reduction="none").double().sum())
        hits = int((logits.max(dim=1).indices == targets).sum())
        return {"loss": loss, "hits": hits, "tokens": len(targets)}

    def _outputs(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the scores as the model gives them."""
        raise NotImplementedError

    def _scored_logits(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Logits take most memory, so a transformer makes none for unscored positions."""
        inner = transformer_in(model)
        head = None if inner is None else inner.get_output_embeddings()
        if head is None:
            return super()._scored_logits(model, batch)
        scored, width = batch[1] != NO_LABEL, batch[1].shape[1]
        with head.register_forward_pre_hook(lambda _, given: given[0][:, -width:][scored][None]):
            return self._outputs(model, batch)[0], batch[1][scored]


@dataclass(frozen=True)
class LanguageModel(Generative):
    """Predicts each token from those before it.

    A batch is the tokens but for each example's last, and the token that follows each.
    """

    labels_as = "language_model"

    def encoded(self, example: Any) -> Encoded:
        if isinstance(example, tuple) and len(example) == 1:
            # As a TensorDataset gives it.
            example = example[0]
        parts = [*texts_in(example, self.feed.keys).values()]
        if parts[1:] or any(map(is_chat, parts)):
            tokens, labels = answered(self.feed, parts)
        else:
            tokens, labels = self._whole(example)
        return Encoded({"input_ids": tokens[:-1]}, labels[1:], max(1, len(tokens) - 1))

    def _whole(self, example: Any) -> tuple[Tensor, Tensor]:
        if isinstance(example, tuple | list) and not all(isinstance(t, int) for t in example):
            raise InputError(
                "Under task=language_model an example is a text, a chat, a prompt and its "
                "completion, token ids, or a dict with one of those. For pairs of inputs and next "
                "tokens, use task=classification."
            )
        tokens = labels = self.feed.inputs(example)["input_ids"]
        if isinstance(example, Mapping) and {"input_ids", "labels"} <= example.keys():
            # As in transformers: the tokens once more, with -100 where none is to be scored.
            length = len(example["input_ids"])
            labels = torch.as_tensor(example["labels"]).view(length).long()
            labels = labels[self.feed.unpadded(example, length)]
            self.feed.check_known(labels[labels != NO_LABEL])
        return tokens, labels

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        """Pad on the right. No token sees the padding after it, so there is no mask."""
        tokens = [example.inputs["input_ids"] for example in examples]
        targets = [example.label for example in examples]
        return [padded_to(tokens, width, self.feed.pad_id), padded_to(targets, width, NO_LABEL)]

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        tokens, targets = (self.feed.stand_in(length, generator) for _ in range(2))
        return Encoded({"input_ids": tokens}, targets, length)

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return logits_of(model, batch[0])

    def check_model(self, model: nn.Module, device: torch.device) -> None:
        """Refuse a model that sees the next token: it would score well, and learn nothing."""
        if is_text_to_text(model):
            raise InputError("This model has an encoder and a decoder. Set task=seq2seq.")
        tokens = torch.tensor([[1, 0, 1, 0]], device=device)[:, : self.feed.limit]
        other = tokens.clone()
        other[:, -1] = 1 - other[:, -1]
        one, another = (logits_of(model, each)[:, :-1] for each in (tokens, other))
        if not torch.allclose(one, another, rtol=1e-5, atol=1e-6, equal_nan=True):
            raise InputError(
                "task=language_model needs a causal model, such as GPT-2, and this one looks at "
                "later tokens. Choose another, or classify the text with data.label."
            )

    def _outputs(self, model: nn.Module, batch: Any) -> Tensor:
        return _next_tokens(model, batch[0])


@dataclass(frozen=True)
class Seq2Seq(Generative):
    """Predicts each token of a target from its source, and from the target's earlier tokens."""

    labels_as = "seq2seq"

    def encoded(self, example: Any) -> Encoded:
        feed = self.feed
        if len(texts := [*texts_in(example, feed.keys).values()]) == 2:
            source, target = feed.tokenised(texts[:1])["input_ids"], feed.target(texts[1])
        else:
            given, target = _source_and_target(example)
            source = feed.inputs(given)["input_ids"]
            target = target[: feed.max_length]
            feed.check_fits(len(target))
            feed.check_known(target[target != NO_LABEL])
        return self._sized(source, target)

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        inputs = self.feed.stacked([example.inputs for example in examples], width)
        decoded = max(example.decoded for example in examples)
        return [inputs, padded_to([example.label for example in examples], decoded, NO_LABEL)]

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        return self._sized(*(self.feed.stand_in(length, generator) for _ in range(2)))

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return self._outputs(model, batch)

    def check_model(self, model: nn.Module, device: torch.device) -> None:
        if not is_text_to_text(model):
            raise InputError(
                "task=seq2seq needs a model of transformers with an encoder and a decoder, such as "
                "T5. A causal one learns a prompt's completion under task=language_model. For a "
                "model of your own, write an fl_dp.Task."
            )

    def _sized(self, source: Tensor, target: Tensor) -> Encoded:
        """A target is often far shorter than its source, and has the dearer positions."""
        length = max(1, len(source), len(target))
        decoded = max(_LEAST_DECODED, 2 ** (len(target) - 1).bit_length())
        return Encoded(
            {"input_ids": source}, target, length, min(decoded, self.feed.bucket(length))
        )

    def _outputs(self, model: nn.Module, batch: Any) -> Tensor:
        inputs, targets = batch
        earlier = _shifted(transformer_in(model), targets, self.feed.pad_id)
        return logits_in(model(**inputs, decoder_input_ids=earlier, use_cache=False))


def _source_and_target(example: Any) -> tuple[Any, Tensor]:
    """Split an example that is tokenised already."""
    if isinstance(example, Mapping) and {"input_ids", "labels"} <= example.keys():
        if "decoder_input_ids" in example:
            raise InputError(
                "task=seq2seq makes decoder_input_ids from the labels. Leave them out, or write an "
                "fl_dp.Task."
            )
        example = example, example["labels"]
    is_pair = isinstance(example, tuple | list) and len(example) == 2
    if is_pair and not isinstance(example[1], str):
        target = as_tensor(example[1], "An example's target")
        if target.dim() == 1 and not (target.is_floating_point() and len(target)):
            return example[0], target.long()
    raise InputError(
        "Under task=seq2seq an example is a source and its target, both as text or both as token "
        "ids. In a dict, name the texts with data.text=[SOURCE,TARGET], or give input_ids and "
        "labels."
    )


def _shifted(model: Any, targets: Tensor, pad_id: int) -> Tensor:
    """Return what the decoder has seen before each target. Each row follows from itself alone."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        own: Tensor = model.prepare_decoder_input_ids_from_labels(labels=targets)
        return own
    earlier = nn.functional.pad(targets[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return earlier.masked_fill(earlier == NO_LABEL, pad_id)


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """Return the scores by (example, position, token of the vocabulary)."""
    need = "A language model gives the vocabulary's at each position."
    return by_position(_next_tokens(model, tokens), tokens, need)


def by_position(logits: Tensor, tokens: Tensor, need: str) -> Tensor:
    if logits.dim() != 3 or len(logits) != len(tokens) or logits.shape[1] < tokens.shape[1]:
        raise InputError(
            f"model gives scores of shape {tuple(logits.shape)} for tokens of shape "
            f"{tuple(tokens.shape)}. {need}"
        )
    # Some adapters put tokens of their own in front.
    return logits[:, -tokens.shape[1] :]


def logits_in(outputs: Any) -> Tensor:
    named = outputs.get("logits") if isinstance(outputs, Mapping) else None
    logits: Tensor = tree_leaves(outputs)[0] if named is None else named
    return logits if logits.dtype == torch.float64 else logits.float()


def _next_tokens(model: nn.Module, tokens: Tensor) -> Tensor:
    if transformer_in(model) is None:
        return logits_in(model(tokens))
    mask = torch.ones_like(tokens)
    return logits_in(model(input_ids=tokens, attention_mask=mask, use_cache=False))
