"""From the config, the user's objects and the data to a model and a task that suit each other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from fl_dp.base.config.schema import Config, PretrainedConfig, validated
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import transformer_in
from fl_dp.data.examples import Data, Examples, Records
from fl_dp.data.forms import as_tensor, inputs_and_label
from fl_dp.data.raw import PictureEncoding
from fl_dp.training.models import build_model, copy_of, seeded_weights
from fl_dp.training.pretrained.hub import Base, Head
from fl_dp.training.pretrained.lora import with_lora
from fl_dp.training.pretrained.model import PRETRAINED_CAVEAT, Pretrained, build_pretrained
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.choice import outputs_for
from fl_dp.training.tasks.feeds import (
    Feed,
    ImageFeed,
    inputs_of,
    is_text_or_tokens,
    texts_in,
    token_feed,
)
from fl_dp.training.tasks.language_model import LanguageModel
from fl_dp.training.tasks.supervised import Supervised


@dataclass(frozen=True)
class Modelled:
    model: nn.Module
    task: Task
    data: Data
    pretrained: Pretrained | None = None


def pinned_base(config: Config) -> tuple[Config, Base | None]:
    """The config then names the very commit, so that a resumed run gets the same model."""
    if not config.is_pretrained:
        return config, None
    base = Base.of(validated(PretrainedConfig, config.model, "model."))
    return replace(config, model=config.model | {"revision": base.revision}), base


def sizes_model(config: Config, given: nn.Module | None) -> bool:
    """Whether the labels decide how many outputs the model has."""
    return given is None and "_target_" not in config.model


def modelled(
    config: Config, given: nn.Module | None, base: Base | None, task: Task, data: Data
) -> Modelled:
    pretrained = None
    if given is None and base is not None:
        model, pretrained = _pretrained(config, base, task, data)
        data = replace(data, caveats=(*data.caveats, PRETRAINED_CAVEAT))
    else:
        model, data = _own_or_built_in(config, given, task, data)
    return Modelled(model, _fed(task, model, base, config, data), data, pretrained)


def _pretrained(config: Config, base: Base, task: Task, data: Data) -> tuple[nn.Module, Pretrained]:
    outputs = outputs_for(task, data.known_labels, data.classes)
    head: Head = "images" if base.takes_images else "text" if outputs else "language_model"
    if isinstance(task, LanguageModel) and base.takes_images:
        raise InputError(f"{base.name} classifies images, and cannot do task=language_model.")
    if not outputs and (base.takes_images or isinstance(task, Supervised)):
        raise InputError(
            "model=huggingface has a head for one label or one row of targets an example, which "
            "does not suit these. Give a model of your own."
        )
    if not base.takes_images and config.data.text is None and data.encoding is not None:
        raise InputError(
            f"{base.name} takes text. Give it a table with data=file, and name the column of text "
            "with data.text."
        )
    dropout = config.model.get("dropout", True)
    return build_pretrained(base, head, outputs, config.finetune, seed=config.seed, dropout=dropout)


def _own_or_built_in(
    config: Config, given: nn.Module | None, task: Task, data: Data
) -> tuple[nn.Module, Data]:
    if sizes_model(config, given):
        return _built_in(config, task, data)
    model = build_model(config.model, (), 0, config.seed) if given is None else given
    if config.finetune.lora.rank is None or not isinstance(model, nn.Module):
        return model, data
    with seeded_weights(config.seed):
        return with_lora(copy_of(model), config.finetune.lora), data


def _built_in(config: Config, task: Task, data: Data) -> tuple[nn.Module, Data]:
    if isinstance(task, LanguageModel) or config.data.text is not None:
        raise InputError(
            f"model={config.model.get('name')} takes numbers, and no text. Add model=huggingface "
            "and model.pretrained, such as distilbert/distilgpt2."
        )
    if config.finetune.lora.rank is not None:
        raise InputError(
            f"finetune.lora adapts a pretrained model, and model={config.model.get('name')} starts "
            "from random weights. Use model=huggingface or a model of your own."
        )
    train, held_out = data.train, data.held_out
    if isinstance(train, Examples) and isinstance(held_out, Examples):
        train, held_out = (_with_float_inputs(examples) for examples in (train, held_out))
        data = replace(data, train=train, held_out=held_out)
    shape, outputs = _input_shape(data), outputs_for(task, data.known_labels, data.classes)
    model = build_model(config.model, shape or (), 0 if shape is None else outputs, config.seed)
    return model, data


def _fed(task: Task, model: nn.Module, base: Base | None, config: Config, data: Data) -> Task:
    """A built-in task, with whatever makes text, tokens or pictures into this model's inputs."""
    if not isinstance(task, Supervised | LanguageModel) or not isinstance(data.held_out, Records):
        return task
    example = data.held_out[:1].read()[0]
    inputs = inputs_of(example, labelled=isinstance(task, Supervised))
    if isinstance(task, LanguageModel):
        return replace(task, feed=token_feed(model, base, config.data, inputs))
    labels = data.known_labels
    if labels is None or not (task.single_labels or labels.is_floating_point()):
        return task
    feed: Feed
    if base is not None and base.takes_images:
        side = data.encoding.side if isinstance(data.encoding, PictureEncoding) else None
        feed = ImageFeed(base.image_processor, side)
    elif base is not None or _takes_tokens(model, inputs, config):
        feed = token_feed(model, base, config.data, inputs)
    else:
        return task
    return replace(task, feed=feed, blank_label=labels.new_zeros(labels.shape[1:]))


def _takes_tokens(model: nn.Module, inputs: object, config: Config) -> bool:
    """A model of the user's own may well take text as it is."""
    if transformer_in(model) is None:
        return config.data.text is not None and bool(texts_in(inputs, config.data.text))
    return is_text_or_tokens(inputs, config.data)


def _with_float_inputs(examples: Examples) -> Examples:
    """Integers stay integers for an embedding, but the built-in models have none."""
    inputs = examples.inputs
    return examples if inputs.is_floating_point() else replace(examples, inputs=inputs.float())


def _input_shape(data: Data) -> tuple[int, ...] | None:
    """That of an example's one input, if it has just one."""
    if isinstance(data.held_out, Examples):
        return tuple(data.held_out.inputs.shape[1:])
    inputs, _ = inputs_and_label(data.held_out[:1].read()[0], "An example")
    if isinstance(inputs, Mapping):
        inputs, *others = (value for value in inputs.values() if not isinstance(value, str))
        if others:
            return None
    return tuple(as_tensor(inputs, "The input of an example").shape)
