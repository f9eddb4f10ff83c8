"""Chooses a task and a model that suit each other, the config, the user's objects and the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_dp.base.config.schema import Config, DataConfig, PretrainedConfig, validated
from fl_dp.base.errors import InputError
from fl_dp.base.factories import builtin_name, custom_object
from fl_dp.base.hugging_face import transformer_in
from fl_dp.base.notes import Note, codes
from fl_dp.data.datasets import Reading
from fl_dp.data.examples import Data, Examples, Partition, Records
from fl_dp.data.forms import as_tensor, inputs_and_label
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.data.raw import PictureEncoding
from fl_dp.training.models import build_model, copy_of, seeded_weights
from fl_dp.training.pretrained import (
    PRETRAINED_CAVEAT,
    Base,
    Head,
    Pretrained,
    build_pretrained,
    with_lora,
)
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.builtin import Classification, Multilabel, Regression
from fl_dp.training.tasks.feeds import (
    Feed,
    ImageFeed,
    is_text_or_tokens,
    texts_in,
    token_feed,
)
from fl_dp.training.tasks.language import TokenTask
from fl_dp.training.tasks.supervised import Supervised
from fl_dp.training.tasks.survival import Survival
from fl_dp.training.tasks.tagging import Tagging

_NAMES = ("auto", "classification", "multilabel", "regression", "survival", *TOKEN_TASKS)
_YES_OR_NO_LOSSES = (
    *(nn.BCELoss, nn.BCEWithLogitsLoss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
)
_CLASS_LOSSES = (nn.CrossEntropyLoss, functional.cross_entropy)


# The task


def requested_task(config: Config, given: Any, loss: Loss | None) -> Task | str:
    """Return the user's own task, or the name of a built-in one."""
    settings = config.task or {"name": "auto"}
    if given is None and (name := builtin_name("task", settings, _NAMES)):
        if name in TOKEN_TASKS and loss is not None:
            raise InputError(f"task={name} has its own loss. For another, write an fl_dp.Task.")
        return name
    task = custom_object("task", settings, Task) if given is None else given
    if not isinstance(task, Task):
        raise InputError(
            f"task={task!r} is not valid. Give an instance of a subclass of fl_dp.Task, or put "
            "task=NAME among the overrides."
        )
    if loss is not None:
        raise InputError("loss and a task of your own were both given. The task has its own loss.")
    if task.labels_as not in _NAMES:
        raise InputError(f"task: labels_as={task.labels_as!r} is not one of {', '.join(_NAMES)}.")
    if type(task).loss is Task.loss:
        raise InputError(f"task: {type(task).__name__} must define loss(self, model, batch).")
    return task


def reading_for(task: Task | str, *, lazy: bool, needs_labels: bool = False) -> Reading:
    """Return how the user's Datasets must be read for `task`."""
    if task in TOKEN_TASKS:
        return Reading(lazy, "custom", collates=True)
    if isinstance(task, str):
        return Reading(lazy, task, needs_labels=needs_labels)
    return Reading(lazy, "custom", type(task).collate is not Task.collate, needs_labels)


def builtin_task(
    name: str,
    labels: Tensor,
    loss: Loss | None,
    classes: tuple[str, ...] = (),
    deviations: Sequence[float] = (),
) -> Supervised:
    """Make the task `name`, or the one that `labels` suggest. The data may name its `classes`."""
    shared = vars(Supervised(loss, inferred=name == "auto", single_labels=labels.dim() == 1))
    if name == "auto":
        name = "classification" if classes else _inferred(labels, loss)
    if name == "regression":
        return Regression(**shared, deviations=tuple(deviations))
    if name == "survival":
        if labels.shape[1:] == (2,) and ((labels < 0).any() or (labels[:, 1] > 1).any()):
            raise InputError("task=survival needs a time from 0 up, and then 1 or 0 for the event.")
        return Survival(**shared)
    if name == "multilabel":
        if not ((labels >= 0) & (labels <= 1)).all():
            raise InputError("task=multilabel needs a 0 or a 1 for each label of each example.")
        return Multilabel(**shared)
    if labels.is_floating_point() and not classes:
        classes = tuple(map(str, range(max(2, labels[0].numel()))))
    return Classification(**shared, classes=classes)


def task_for(
    name: str,
    data: Data,
    division: Partition,
    loss: Loss | None,
    config: DataConfig,
    *,
    own_model: bool,
) -> tuple[Supervised, tuple[Note, ...]]:
    """Return a run's built-in task and its caveats. Labels of `test_data` settle it if they can."""
    labels, deviations = data.known_labels, [std for _, std in data.target_scale]
    assert labels is not None
    by_form = bool(data.classes) or (labels.dim() == 1 and not labels.is_floating_point())
    # data.stratify has looked at the training labels already, so they choose.
    public = None if by_form or name != "auto" or config.stratify else data.test_labels
    if public is not None:
        _check_fit(labels, _inferred(public, loss), loss)
    task = builtin_task(name, labels if public is None else public, loss, data.classes, deviations)
    if name != "auto" or by_form or public is not None:
        return task, ()
    # Where the task chooses the loss or sizes the model, no one unit may have settled it.
    only_scores = loss is not None and own_model
    parts = [labels] if only_scores else _two_parts(labels, data, division)
    if all(len(part) and _is_presumed(part, loss) for part in parts):
        return task, ()
    return task, (Note("inferred_scores" if only_scores else "inferred_task"),)


def client_task(name: str, labels: Tensor, loss: Loss | None) -> Supervised:
    """Return the task of a lone client. It never scores, and no label's value chooses its loss."""
    single = labels.dim() == 1
    if loss is not None:
        return Supervised(loss, True, single)
    if name == "auto" and labels.is_floating_point() and labels[0].numel() == 1:
        raise InputError(
            "A label is one float, which may be a quantity or a class. Set task=regression or "
            "task=classification."
        )
    kinds = {"regression": Regression, "multilabel": Multilabel, "survival": Survival}
    if name in kinds:
        return kinds[name](single_labels=single)
    return Classification(single_labels=single, classes=("0", "1"))


def _outputs_for(task: Task, labels: Tensor | None, classes: Sequence[str]) -> int:
    """Return how many outputs a built-in model must give, or 0 if none would do."""
    if isinstance(task, Classification | Tagging):
        return len(task.classes)
    if isinstance(task, Survival):
        return 1
    return len(classes) or (0 if labels is None or labels.dim() > 2 else labels.shape[1:].numel())


def _inferred(labels: Tensor, loss: Loss | None) -> str:
    if not labels.numel():
        return "classification"
    single, yes_or_no = labels[0].numel() == 1, bool(((labels == 0) | (labels == 1)).all())
    if not labels.is_floating_point():
        if not loss and yes_or_no and labels.dim() == 2 and _sum_to_one(labels.float()):
            raise InputError(
                "Each label is one-hot. Give its class index instead, or set task=multilabel if "
                "an example may have several."
            )
        return "multilabel" if yes_or_no and not single else "classification"
    if single:
        return "classification" if yes_or_no else "regression"
    if labels.dim() == 2 and (labels >= 0).all() and _sum_to_one(labels):
        return "classification"
    return "multilabel" if yes_or_no else "regression"


def _presumed(labels: Tensor, loss: Loss | None) -> str:
    """Return the task that the labels' form and the loss suggest."""
    kind = type(loss) if isinstance(loss, nn.Module) else loss
    if kind in _YES_OR_NO_LOSSES:
        return "classification" if labels.shape[1:].numel() == 1 else "multilabel"
    is_class = kind in _CLASS_LOSSES or not labels.is_floating_point()
    return "classification" if is_class else "regression"


def public_kind(task: Task, data: Data, loss: Loss | None) -> type[Task]:
    """Return the kind of task that rates may follow. With a given loss, no label decides it."""
    if data.known_labels is None or "inferred_scores" not in codes(data.caveats):
        return type(task)
    kinds = {"regression": Regression, "multilabel": Multilabel}
    return kinds.get(_presumed(data.known_labels, loss), Classification)


def _is_presumed(labels: Tensor, loss: Loss | None) -> bool:
    """Return whether the labels' values suggest the same task as their form and the loss do."""
    try:
        return _inferred(labels, loss) == _presumed(labels, loss)
    except InputError:
        return False


def _two_parts(labels: Tensor, data: Data, division: Partition) -> list[Tensor]:
    """Return the labels of the even and of the odd people or clients, or else two halves."""
    if data.persons is not None and len(labels) == len(data.train):
        is_odd = data.persons.merged().of_rows % 2 == 1
        return [labels[is_odd], labels[~is_odd]]
    if len(division) < 2 or len(labels) != len(data.train):
        return [*labels.tensor_split(2)]
    is_odd = division.holders() % 2 == 1
    return [labels[division.rows[side]] for side in (is_odd, ~is_odd)]


def _check_fit(labels: Tensor, name: str, loss: Loss | None) -> None:
    """Refuse training labels that the task `name` cannot take."""
    takes_any = name == ("regression" if labels.is_floating_point() else "classification")
    if name == "multilabel":
        fits = bool(((labels == 0) | (labels == 1)).all())
    else:
        fits = takes_any or _inferred(labels, loss) == name
    if not fits:
        raise InputError(
            f"The labels of test_data suit task={name}, and those of train_data do not. Set task=, "
            "or correct the labels."
        )


def _sum_to_one(labels: Tensor) -> bool:
    return torch.allclose(labels.sum(dim=1), labels.new_ones(()), atol=0.05)


# The model


@dataclass(frozen=True)
class Modelled:
    model: nn.Module
    task: Task
    data: Data
    pretrained: Pretrained | None = None


def pinned_base(config: Config) -> tuple[Config, Base | None]:
    """Find a pretrained model's commit, and name it in the config so that a resumed run gets it."""
    if not config.is_pretrained:
        return config, None
    base = Base.of(validated(PretrainedConfig, config.model, "model."))
    return replace(config, model=config.model | {"revision": base.revision}), base


def sizes_model(config: Config, given: nn.Module | None) -> bool:
    """Return whether the labels decide how many outputs the model has."""
    return given is None and "_target_" not in config.model


def modelled(
    config: Config, given: nn.Module | None, base: Base | None, task: Task, data: Data
) -> Modelled:
    """Build or adapt the model, and fit the task and the data to its inputs."""
    pretrained = None
    if given is None and base is not None:
        model, pretrained = _pretrained(config, base, task, data)
        data = replace(data, caveats=(*data.caveats, PRETRAINED_CAVEAT))
    else:
        model, data = _own_or_built_in(config, given, task, data)
    return Modelled(model, _fed(task, model, base, config, data), data, pretrained)


def head_for(task: Task, base: Base, outputs: int) -> Head:
    name: Any = task.labels_as
    if name not in TOKEN_TASKS:
        return "images" if base.takes_images else "text" if outputs else "language_model"
    if base.takes_images:
        raise InputError(f"{base.name} classifies images, and cannot do task={name}.")
    if name == "seq2seq" and not base.is_text_to_text:
        raise InputError(
            f"task=seq2seq needs an encoder and a decoder, as T5 has, and {base.name} has not. A "
            "causal model learns a prompt's completion under task=language_model."
        )
    if name == "language_model" and base.is_text_to_text and not base.can_be_causal:
        raise InputError(
            f"{base.name} turns one text into another. Name both with data.text=[SOURCE,TARGET], "
            "and set task=seq2seq."
        )
    return cast(Head, name)


def _pretrained(config: Config, base: Base, task: Task, data: Data) -> tuple[nn.Module, Pretrained]:
    outputs = _outputs_for(task, data.known_labels, data.classes)
    head = head_for(task, base, outputs)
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
    if isinstance(task, TokenTask) or config.data.text is not None:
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
    shape, outputs = _input_shape(data), _outputs_for(task, data.known_labels, data.classes)
    model = build_model(config.model, shape or (), 0 if shape is None else outputs, config.seed)
    return model, data


def _fed(task: Task, model: nn.Module, base: Base | None, config: Config, data: Data) -> Task:
    """Give a built-in task the feed that makes text, tokens or pictures into inputs of `model`."""
    if not isinstance(task, Supervised | TokenTask) or not isinstance(data.held_out, Records):
        return task
    inputs = first_inputs(data.held_out, task)
    if isinstance(task, TokenTask):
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


def first_inputs(examples: Records, task: Task) -> Any:
    """Return the first that show their form. An empty list may be one of words or of token ids."""
    for row in range(len(examples)):
        (example,) = examples[row : row + 1].read()
        if not isinstance(task, TokenTask):
            return inputs_and_label(example, "An example")[0]
        inputs = task.inputs_in(example)
        if not isinstance(inputs, list | tuple | np.ndarray) or len(inputs):
            return inputs
    return []


def _takes_tokens(model: nn.Module, inputs: object, config: Config) -> bool:
    """Return whether `model` needs a token feed. One of the user's own may take text as it is."""
    if transformer_in(model) is None:
        return config.data.text is not None and bool(texts_in(inputs, config.data.texts))
    return is_text_or_tokens(inputs, config.data)


def _with_float_inputs(examples: Examples) -> Examples:
    """Convert integer inputs, which only an embedding takes, for a built-in model."""
    inputs = examples.inputs
    return examples if inputs.is_floating_point() else replace(examples, inputs=inputs.float())


def _input_shape(data: Data) -> tuple[int, ...] | None:
    """Return the shape of an example's input, if it has just one."""
    if isinstance(data.held_out, Examples):
        return tuple(data.held_out.inputs.shape[1:])
    inputs, _ = inputs_and_label(data.held_out[:1].read()[0], "An example")
    if isinstance(inputs, Mapping):
        inputs, *others = (value for value in inputs.values() if not isinstance(value, str))
        if others:
            return None
    return tuple(as_tensor(inputs, "The input of an example").shape)
