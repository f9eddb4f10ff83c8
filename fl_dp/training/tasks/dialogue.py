"""Tokens of a chat, or of a prompt and its completion, of which only the answers are scored."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import torch
from torch import Tensor

from fl_dp.base.errors import InputError, cause_of
from fl_dp.data.forms import NO_LABEL
from fl_dp.data.keys import listed
from fl_dp.data.text_forms import canonical, is_chat
from fl_dp.training.tasks.feeds import TokenFeed

_ASSISTANT = "assistant"
_NOT_ANSWERING = {"system", "developer", "user", "tool"}
# Some templates write today's date. A run that is resumed on another day must get the same tokens.
_TODAY = date(2025, 1, 1)

Chat = Sequence[Mapping[str, Any]]


def answered(feed: TokenFeed, parts: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the tokens of a chat or of a prompt and its completion, and their labels."""
    if any(map(is_chat, parts)):
        roles = zip(parts, ("user", _ASSISTANT), strict=False)
        *prompt, rest = (_as_chat(part, role) for part, role in roles)
        text, answers = _with_answers(feed, prompt[0] if prompt else [], rest)
        tokens, places = feed.located(text, add_special_tokens=False)
        scored = torch.zeros(len(tokens), dtype=torch.bool)
        for start, end in answers:
            scored |= (places[:, 1] > start) & (places[:, 0] < end)
    else:
        prompt_text, completion = parts
        # A file's cells have lost any space at their ends.
        is_joined = prompt_text[-1:].strip() and completion[:1].strip()
        tokens, places = feed.located(prompt_text + " " * bool(is_joined) + completion)
        scored = (places[:, 1] > len(prompt_text)).cummax(0).values
        # Or the model would never learn to stop.
        if (last := feed.tokenizer.eos_token_id) is not None:
            tokens = _without_end(tokens, last)
            scored = torch.cat([scored[: len(tokens)], torch.tensor([True])])
            tokens = torch.cat([tokens, torch.tensor([last])])
    assert feed.max_length is not None
    # A long prompt loses its start, so that up to half of the tokens are left for the answer.
    first = int(scored.int().argmax()) if scored.any() else 0
    dropped = min(len(tokens) - feed.max_length, first - feed.max_length // 2)
    kept = _places_after(feed, tokens, dropped)[: feed.max_length]
    return tokens[kept], tokens[kept].where(scored[kept], NO_LABEL)


def prompt_tokens(feed: TokenFeed, prompt: Any, most: int) -> Tensor:
    """Return at `most` so many tokens for a model to go on from. A chat loses its last answer."""
    if is_chat(prompt):
        chat = _as_chat(prompt, "user")
        chat = chat[:-1] if chat[1:] and chat[-1]["role"] == _ASSISTANT else chat
        tokens = feed.located(_rendered(feed, chat, asks=True), add_special_tokens=False)[0]
    else:
        tokens = _without_end(feed.located(prompt)[0], feed.tokenizer.eos_token_id)
    return tokens[_places_after(feed, tokens, len(tokens) - most)]


def _without_end(tokens: Tensor, last: int | None) -> Tensor:
    return tokens[:-1] if tokens[-1:].tolist() == [last] else tokens


def _places_after(feed: TokenFeed, tokens: Tensor, dropped: int) -> Tensor:
    """Drop so many tokens from the start, but for one that marks the start of every text."""
    places = torch.arange(max(dropped, 0), len(tokens))
    if tokens[:1].tolist() == [feed.tokenizer.bos_token_id]:
        places[0] = 0
    return places


def _as_chat(part: Any, role: str) -> list[dict[str, Any]]:
    if isinstance(part, str):
        return [{"role": role, "content": part}]
    return [*map(canonical, part)]


def _with_answers(feed: TokenFeed, prompt: Chat, rest: Chat) -> tuple[str, list[tuple[int, int]]]:
    """Return the whole text, and where each of the assistant's turns after `prompt` lies in it."""
    chat, answers, roles = [*prompt, *rest], [], {message["role"] for message in rest}
    if _ASSISTANT not in roles and (unknown := sorted(roles - _NOT_ANSWERING)):
        raise InputError(
            f"A chat has the role {listed(unknown)}, and no message whose role is assistant, so it "
            "would teach nothing. Give its answers that role."
        )
    text = _rendered(feed, chat)
    turns = [
        turn
        for turn in range(len(prompt), len(chat))
        if chat[turn]["role"] == _ASSISTANT and chat[turn].get("weight") != 0
    ]
    # Each takes a token at least, so later ones are cut off.
    for turn in turns[: feed.max_length]:
        before = _rendered(feed, chat[:turn], asks=True) if turn else ""
        start = _shared_length(before, text)
        end = _shared_length(_rendered(feed, chat[: turn + 1]), text)
        # A template may write the last turn in another way, as those that add reasoning do.
        content = str(chat[turn].get("content", "")).strip()
        if content not in text[start:end] and (found := text.find(content, start)) >= 0:
            end = found + len(content) + 1
        answers.append((start, end))
    return text, answers


def _shared_length(part: str, text: str) -> int:
    """Count the characters with which both begin."""
    if text.startswith(part):
        return len(part)
    return next(
        (n for n, pair in enumerate(zip(part, text, strict=False)) if len({*pair}) > 1), len(text)
    )


def _rendered(feed: TokenFeed, chat: Chat, *, asks: bool = False) -> str:
    """Apply the template, which transformers does in Jinja's sandbox. It `asks` for an answer."""
    tokenizer = feed.needed_tokenizer()
    if not tokenizer.chat_template:
        raise InputError(
            "An example is a chat, and this model's tokeniser has no chat template. Choose a model "
            "that was tuned on chats, or give a prompt and its completion as two texts."
        )
    try:
        return str(
            tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=asks, strftime_now=_TODAY.strftime
            )
        )
    except Exception as error:
        raise InputError(
            f"The tokeniser's chat template does not take a chat ({cause_of(error):.200}). Correct "
            "its roles and their order."
        ) from None
