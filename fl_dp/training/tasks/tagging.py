"""`task=tagging`: a class for each word or token, such as a part of speech or a kind of name."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import transformer_in
from fl_dp.data.forms import NO_LABEL
from fl_dp.data.text_forms import is_words, sentence_and_tags, spread_out, tag_numbers
from fl_dp.training.tasks.builtin import BuiltInScores, Classification
from fl_dp.training.tasks.feeds import Encoded, Inputs, TokenFeed, padded_to
from fl_dp.training.tasks.language import TokenTask, by_position, logits_in

# Outside any span, or its beginning, inside, end (E or L) or whole (S or U), and then its kind.
_SPAN_TAG = re.compile(r"O|[BIELSU](-.+)?")
_NEED = "task=tagging needs them by example, position and tag."


@dataclass(frozen=True)
class Tagging(TokenTask):
    """A word's tag goes on its first token. Token ids come with a tag or -100 for each."""

    labels_as = "tagging"
    # Empty where the tags are numbers, and only the user's own model knows how many there are.
    classes: tuple[str, ...] = ()
    # As `data.label`, where an example is a dict.
    tag_keys: tuple[str, ...] = ()

    def inputs_in(self, example: Any) -> Any:
        return as_fed(sentence_and_tags(example, self.feed.keys, self.tag_keys)[0])

    def encoded(self, example: Any) -> Encoded:
        sentence, given = sentence_and_tags(example, self.feed.keys, self.tag_keys)
        tags = tag_numbers(given, self.classes)
        parts = spread_out(sentence["input_ids"] if isinstance(sentence, Mapping) else sentence)
        if len(parts) != len(tags):
            raise InputError(
                f"An example has {len(parts):,} {'words' if is_words(sentence) else 'tokens'} and "
                f"{len(tags):,} tags. Give one for each."
            )
        if is_words(sentence):
            inputs, firsts = first_tokens(self.feed, parts)
            labels = torch.full_like(inputs["input_ids"], NO_LABEL)
            labels[firsts[firsts >= 0]] = tags[: len(firsts)][firsts >= 0]
        else:
            inputs, labels = (
                self.feed.inputs(sentence),
                tags[self.feed.unpadded(sentence, len(tags))],
            )
        return Encoded(inputs, labels, self.feed.length(inputs))

    def stacked(self, examples: Sequence[Encoded], width: int) -> Any:
        inputs = self.feed.stacked([example.inputs for example in examples], width)
        return [inputs, padded_to([example.label for example in examples], width, NO_LABEL)]

    def stand_in(self, length: int, generator: torch.Generator) -> Encoded:
        tokens = self.feed.stand_in(length, generator)
        return self.encoded((tokens, torch.randint(2, (length,), generator=generator)))

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return tag_logits(model, batch[0])

    def check_model(self, model: nn.Module, device: torch.device) -> None:
        """Try two lengths, since the number of tags could pass for that of the positions."""
        made_up = (self.stand_in(length, torch.Generator().manual_seed(0)) for length in (5, 6))
        batches = (self.stacked([example], example.length)[0] for example in made_up)
        widths = {
            tag_logits(model, {key: part.to(device) for key, part in inputs.items()}).shape[-1]
            for inputs in batches
        }
        if len(widths) > 1:
            raise InputError(f"model's last dimension follows the number of tokens. {_NEED}")
        if (width := widths.pop()) < (wanted := max(len(self.classes), 2)):
            raise InputError(
                f"model gives {width} outputs for each token, but there are {wanted} tags. Change "
                "its last layer, or data.classes."
            )

    def scores_of(self, sums: Counter[Any]) -> BuiltInScores:
        """`f1` is over whole spans, as in CoNLL, if the tags mark them. The rest are over tags."""
        scores = BuiltInScores(task := Classification(classes=self.classes))
        if self._marks_spans:
            scores["f1"] = sums["right"] / max(sums["found"], 1)
        count = sums["tags"] or math.nan
        scores.update(accuracy=math.nan, balanced_accuracy=math.nan, loss=sums["loss"] / count)
        seen = (key[0] + 1 for key in sums if isinstance(key, tuple))
        tags = range(max([len(self.classes), *seen]))
        hits = [sums[tag, True] for tag in tags]
        task.add_recalls(scores, [hits[tag] + sums[tag, False] for tag in tags], hits)
        return scores

    def _sums(self, logits: Tensor, targets: Tensor, labels: Tensor) -> Mapping[Any, Any]:
        logits, tags = logits.cpu(), targets.cpu()
        guesses, lengths = logits.argmax(dim=1), (labels != NO_LABEL).sum(dim=1).tolist()
        # By the true tag, and whether it was guessed.
        sums: Counter[Any] = Counter(zip(tags.tolist(), (guesses == tags).tolist(), strict=True))
        rows = zip(guesses.split(lengths), tags.split(lengths), strict=True)
        for row in rows if self._marks_spans else ():
            guessed, true = (spans(each.tolist(), self.classes) for each in row)
            sums.update(found=len(guessed) + len(true), right=2 * len(guessed & true))
        loss = float(cross_entropy(logits.double(), tags, reduction="sum"))
        return {**sums, "loss": loss, "tags": len(tags)}

    @property
    def _marks_spans(self) -> bool:
        return "O" in self.classes and all(map(_SPAN_TAG.fullmatch, self.classes))


def as_fed(sentence: Any) -> Any:
    """Return what tells `token_feed` whether a sentence needs a tokeniser."""
    return "" if is_words(sentence) else sentence


def first_tokens(feed: TokenFeed, words: Sequence[str]) -> tuple[Inputs, Tensor]:
    """Tokenise the words that fit, and place each one's first token, or -1 if it has none."""
    words = words[: feed.max_length]
    # As one text, since many tokenisers take a word otherwise without the space before it.
    tokens, places = feed.located(" ".join(words), truncation=True, max_length=feed.max_length)
    sizes = torch.tensor([len(word) + 1 for word in words], dtype=torch.long)
    ends = sizes.cumsum(0) - 1
    (own,) = (places[:, 1] > places[:, 0]).nonzero(as_tuple=True)
    following = torch.searchsorted(places[own, 1].contiguous(), ends - sizes + 1, right=True)
    firsts = own[following[following < len(own)]]
    firsts = firsts.where(places[firsts, 0] < ends[: len(firsts)], -1)
    return feed.inputs(tokens), firsts


def tag_logits(model: nn.Module, inputs: Inputs) -> Tensor:
    tokens = inputs["input_ids"]
    outputs = model(tokens) if transformer_in(model) is None else model(**inputs)
    return by_position(logits_in(outputs), tokens, _NEED)


def spans(tags: Sequence[int], classes: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each span's kind, first place and last. An I- begins one if none of its kind is on."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        mark, _, kind = (classes[tag] if tag < len(classes) else "O").partition("-")
        if mark in "IEL" and is_open and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], place
        elif mark != "O":
            found.append((kind, place, place))
        is_open = mark in "BI"
    return set(found)
