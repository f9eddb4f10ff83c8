"""The pretrained models that a node's policy lists, for its text. A server only chooses among them.

A run names its model by a digest. It sends no name, path, template or frozen tensor, and a node
loads nothing but the folders that its operator has listed.
"""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from fl_dp.base.config.schema import Config, Count, DataConfig, PretrainedConfig, Section
from fl_dp.base.errors import InputError, cause_of
from fl_dp.data.examples import Records
from fl_dp.data.keys import TOKEN_TASKS, listed
from fl_dp.data.limits import LIMITS
from fl_dp.data.tables.texts import with_roles
from fl_dp.flower.nodes.policy import PRETRAINED, Policy, name_of
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.modelling import head_for
from fl_dp.training.network import Network
from fl_dp.training.preparation import Samples, check_model, prepare_network
from fl_dp.training.pretrained import Base, Pretrained, build_pretrained
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Classification
from fl_dp.training.tasks.feeds import token_feed
from fl_dp.training.text_choice import token_task

_log = logging.getLogger(__name__)

_MADE_UP = ("the king is good", "a fair day , and a foul night", "the queen was", "good night .")
_MOST_TOKENS = 512
_OF_A_COPY = ("_name_or_path", "transformers_version", "dtype", "architectures")


@dataclass(frozen=True)
class TextForm(Section):
    """What a run's terms say of text. The columns' names are each node's own affair."""

    task: Literal["classification", "language_model", "seq2seq", "tagging"]
    texts: Literal[1, 2]
    classes: Annotated[tuple[str, ...], Field(max_length=LIMITS["classes"])] = ()
    max_length: Annotated[Count, Field(ge=2)] | None = None
    # The digest of the model's frozen tensors and of its tokeniser.
    model: Annotated[str, Field(max_length=64)] = ""
    # That of its config and of its tokeniser's rules. Nothing that is stored is named by it.
    settings: Annotated[str, Field(max_length=64)] = ""

    @classmethod
    def of(cls, config: DataConfig, task: Any) -> "TextForm":
        if task not in ("classification", *TOKEN_TASKS):
            raise InputError(f"Nodes with text take classification, {', '.join(TOKEN_TASKS)}.")
        config = with_roles(config, task)
        if config.labels[1:] or (config.labels and not config.classes):
            raise InputError(
                "Nodes with text need one label, and its classes or tags stated alike in "
                "data.classes and in each policy's classes."
            )
        count: Any = len(config.texts)
        return cls(task, count, config.class_names, config.max_length)

    @property
    def described(self) -> str:
        classes = f" and the classes {listed(self.classes)}" * bool(self.classes)
        return f"{('one text', 'two texts')[self.texts - 1]}{classes}"

    def stand_ins(self) -> Records:
        """Made-up examples, the same on the server and on every node."""
        rows: list[Any] = [(text, text) if self.texts > 1 else text for text in _MADE_UP]
        if self.task == "tagging":
            rows = [(words, [len(word) % 2 for word in words]) for words in map(str.split, rows)]
        elif self.task == "classification":
            rows = [(row, number % 2) for number, row in enumerate(rows)]
        return Records.of(rows)


@dataclass(frozen=True)
class Fed:
    """A pretrained model that is ready to train on text of this `form`."""

    form: TextForm
    network: Network
    pretrained: Pretrained
    warnings: list[str]


def fed_network(config: Config, base: Base, form: TextForm) -> Fed:
    """Prepare it on made-up examples. Only the tensors that train are exchanged."""
    sample, outputs = form.stand_ins(), len(form.classes)
    task: Task = Classification(classes=form.classes, blank_label=torch.tensor(0))
    task = token_task(form.task, DataConfig(), form.classes) if form.task in TOKEN_TASKS else task
    if base.takes_images:
        raise InputError(f"{base.name} classifies images, and nodes give such a model only text.")
    how: Any = {"seed": config.seed, "dropout": config.model.get("dropout", True)}
    head = head_for(task, base, outputs)
    model, pretrained = build_pretrained(base, head, outputs, config.finetune, **how)
    inputs = ("", "") if form.texts > 1 else ""
    feed = token_feed(model, base, DataConfig(max_length=form.max_length), inputs)
    config = replace(config, finetune=replace(config.finetune, weights=None))
    trial = partial(check_model, samples=Samples(sample), config=config, original=model)
    fed: Any = task
    network, found = prepare_network(model, config, replace(fed, feed=feed), trial, whole=False)
    digests: Any = {"model": _digest(network, pretrained), "settings": _settings_digest(base)}
    form = replace(form, max_length=feed.max_length, **digests)
    return Fed(form, network, pretrained, found.warnings)


def _digest(network: Network, pretrained: Pretrained) -> str:
    tokenizer, frozen = pretrained.base.tokenizer, network.resident.values()
    # Such as an adapter's A, if that does not train.
    own = digest_of(*(t for name, t in sorted(frozen.items()) if name not in pretrained.supplied))
    return _hashed(pretrained.digest, own, tokenizer.get_vocab(), tokenizer.chat_template)


def _settings_digest(base: Base) -> str:
    """Leave out what differs between copies of one model, or between versions of transformers."""
    settings, tokenizer, defaults, rules = base.settings, base.tokenizer, {}, {}
    # One that joins two models has none.
    with suppress(Exception):
        defaults = type(settings)().to_dict()
    stated = {k: v for k, v in settings.to_dict().items() if v != defaults.get(k)}
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        # Each call sets the first two. Saving rounds any scores in the vocabulary.
        del rules["truncation"], rules["padding"], rules["model"]["vocab"]
    return _hashed(_of_the_model(stated), rules, tokenizer.bos_token, tokenizer.eos_token)


def _of_the_model(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _of_the_model(part) for key, part in settings.items() if key not in _OF_A_COPY}


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def listed_network(config: Config, policy: Policy, own: TextForm, asked: TextForm | None) -> Fed:
    """Build the listed model that a run has `asked` for, or with None the policy's first."""
    if asked is None:
        return fed_network(config, _base(policy, policy.models[0]), own)
    most = policy.max_length or _MOST_TOKENS
    if (asked.task, asked.texts, asked.classes) != (own.task, own.texts, own.classes):
        raise InputError(
            f"The node has {own.described} in each row, and the run has {asked.described}. Check "
            "data.text and data.classes."
        )
    if not asked.max_length or asked.max_length > most:
        raise InputError(f"The policy has max_length={most}. Set data.max_length to at most that.")
    for entry in policy.models:
        try:
            fed = fed_network(config, _base(policy, entry), asked)
        except Exception as error:
            # It may have paths.
            _log.warning("%s does not suit the run: %s", name_of(entry), cause_of(error))
            continue
        if fed.form == asked:
            return fed
    raise InputError(
        "The run's model, with its frozen tensors, config and tokeniser, is none that the policy "
        f"lists: {', '.join(map(name_of, policy.models))}. Ask the node's operator for its files."
    )


def _base(policy: Policy, entry: Any) -> Base:
    # A whole path is never taken for a name on the hub.
    folder = Path(policy.folder).absolute() / Path(entry[PRETRAINED]).expanduser()
    return Base.of(PretrainedConfig(pretrained=str(folder)))
