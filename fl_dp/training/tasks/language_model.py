"""Predicting each token from those before it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves

from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import transformer_in
from fl_dp.data.forms import NO_LABEL
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.feeds import Encoded, TokenFeed, padded_to

# The exponential of a greater loss is no float.
_GREATEST_LOSS = 700


@dataclass(frozen=True)
class LanguageModel(Task):
    """A batch's loss is the mean over its tokens. The first of a text has nothing before it.

    A batch is the tokens but for each example's last, and the token that follows each.
    """

    feed: TokenFeed = field(default_factory=TokenFeed)

    def collate(self, examples: list[Any]) -> Any:
        encoded = list(map(self.encoded, examples))
        return self.stacked(encoded, max(example.length for example in encoded))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, targets = _logits_with_targets(model, *batch)
        return cross_entropy(logits, targets, reduction="sum") / _scored(targets).sum().clamp(min=1)

    def scores(self, model: nn.Module, batches: Iterable[Any]) -> Mapping[str, float]:
        total, hits, count = 0.0, 0, 0
        for batch in batches:
            logits, targets = _logits_with_targets(model, *batch)
            total += float(cross_entropy(logits, targets, reduction="none").double().sum())
            hits += int((logits.max(dim=1).indices == targets).sum())
            count += self.weight(batch)
        loss, accuracy = (total / count, hits / count) if count else (math.nan, math.nan)
        perplexity = math.inf if loss > _GREATEST_LOSS else math.exp(loss)
        return {"perplexity": perplexity, "accuracy": accuracy, "loss": loss}

    def encoded(self, example: Any) -> Encoded:
        if isinstance(example, tuple) and len(example) == 1:
            # As a TensorDataset gives it.
            example = example[0]
        if isinstance(example, tuple | list) and not all(isinstance(t, int) for t in example):
            raise InputError(
                "Under task=language_model an example is a text, its token ids, or a dict with "
                "either. For pairs of inputs and next tokens, use task=classification."
            )
        tokens = labels = self.feed.inputs(example)["input_ids"]
        if isinstance(example, Mapping) and {"input_ids", "labels"} <= example.keys():
            # As in transformers: the tokens once more, with -100 where none is to be scored.
            length = len(example["input_ids"])
            labels = torch.as_tensor(example["labels"]).view(length).long()
            labels = labels[self.feed.unpadded(example, length)]
            self.feed.check_known(labels[_scored(labels)])
        return Encoded({"input_ids": tokens[:-1]}, labels[1:], max(1, len(tokens) - 1))

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        """No token sees the padding after it, so there is no mask."""
        tokens = [example.inputs["input_ids"] for example in examples]
        targets = [example.label for example in examples]
        return [padded_to(tokens, width, self.feed.pad_id), padded_to(targets, width, NO_LABEL)]

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        tokens, targets = (self.feed.stand_in(length, generator) for _ in range(2))
        return Encoded({"input_ids": tokens}, targets, length)

    def example_losses(self, model: nn.Module, batch: Any) -> Tensor:
        tokens, targets = batch
        logits = logits_of(model, tokens).flatten(0, 1)
        losses = cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        return losses.sum(dim=1) / _scored(targets).sum(dim=1).clamp(min=1)

    def weight(self, batch: Any) -> int:
        return int(_scored(batch[1]).sum())

    def check_is_causal(self, model: nn.Module, device: torch.device) -> None:
        """A model that sees the next token would score well, and have learnt nothing."""
        tokens = torch.tensor([[1, 0, 1, 0]], device=device)[:, : self.feed.limit]
        other = tokens.clone()
        other[:, -1] = 1 - other[:, -1]
        one, another = (logits_of(model, each)[:, :-1] for each in (tokens, other))
        if not torch.allclose(one, another, rtol=1e-5, atol=1e-6, equal_nan=True):
            raise InputError(
                "task=language_model needs a causal model, such as GPT-2, and this one looks at "
                "later tokens. Choose another, or classify the text with data.label."
            )


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """By (example, position, token of the vocabulary)."""
    logits = _outputs(model, tokens)
    if logits.dim() != 3 or len(logits) != len(tokens) or logits.shape[1] < tokens.shape[1]:
        raise InputError(
            f"model gives scores of shape {tuple(logits.shape)} for tokens of shape "
            f"{tuple(tokens.shape)}. A language model gives the vocabulary's at each position."
        )
    # Some adapters put tokens of their own in front.
    return logits[:, -tokens.shape[1] :]


def _outputs(model: nn.Module, tokens: Tensor) -> Tensor:
    if transformer_in(model) is None:
        outputs = model(tokens)
    else:
        outputs = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    named = outputs.get("logits") if isinstance(outputs, Mapping) else None
    logits: Tensor = tree_leaves(outputs)[0] if named is None else named
    return logits if logits.dtype == torch.float64 else logits.float()


def _logits_with_targets(
    model: nn.Module, tokens: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """A position a row. A vocabulary's logits outweigh all else, so the unscored get none."""
    inner = transformer_in(model)
    head = None if inner is None else inner.get_output_embeddings()
    if head is None:
        return logits_of(model, tokens).flatten(0, 1), targets.flatten()
    scored, width = _scored(targets), tokens.shape[1]
    with head.register_forward_pre_hook(lambda _, given: given[0][:, -width:][scored][None]):
        return _outputs(model, tokens)[0], targets[scored]


def _scored(targets: Tensor) -> Tensor:
    return targets != NO_LABEL
