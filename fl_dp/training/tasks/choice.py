"""From the config, the user's objects and the labels to a task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_dp.base.config.schema import Config, DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.factories import builtin_name, custom_object
from fl_dp.base.notes import Note
from fl_dp.data.datasets import Reading
from fl_dp.data.examples import Data, Partition
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.builtin import Classification, Multilabel, Regression
from fl_dp.training.tasks.supervised import Supervised

_YES_OR_NO_LOSSES = (
    *(nn.BCELoss, nn.BCEWithLogitsLoss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
)
_CLASS_LOSSES = (nn.CrossEntropyLoss, functional.cross_entropy)
_NAMES = ("auto", "classification", "multilabel", "regression", "language_model")


def requested_task(config: Config, given: Any, loss: Loss | None) -> Task | str:
    """The user's own task, or the name of a built-in one."""
    settings = config.task or {"name": "auto"}
    if given is None and (name := builtin_name("task", settings, _NAMES)):
        if name == "language_model" and loss is not None:
            raise InputError(
                "task=language_model has its own loss. For another, write an fl_dp.Task."
            )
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
    if task == "language_model":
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
    """`classes` are those that the data names, if any."""
    shared = vars(Supervised(loss, inferred=name == "auto", single_labels=labels.dim() == 1))
    if name == "auto":
        name = "classification" if classes else _inferred(labels, loss)
    if name == "regression":
        return Regression(**shared, deviations=tuple(deviations))
    if name == "multilabel":
        if not ((labels >= 0) & (labels <= 1)).all():
            raise InputError("task=multilabel needs a 0 or a 1 for each label of each example.")
        return Multilabel(**shared)
    if labels.is_floating_point() and not classes:
        classes = tuple(map(str, range(max(2, labels[0].numel()))))
    return Classification(**shared, classes=classes)


def task_for(
    name: str, data: Data, division: Partition, loss: Loss | None, config: DataConfig
) -> tuple[Supervised, tuple[Note, ...]]:
    """With its caveats. Where labels' values must settle it, those of `test_data` come first."""
    labels, deviations = data.known_labels, [std for _, std in data.target_scale]
    assert labels is not None
    by_form = bool(data.classes) or (labels.dim() == 1 and not labels.is_floating_point())
    # Under data.stratify the training labels choose, as they did for the runs that resume with it.
    public = None if by_form or name != "auto" or config.stratify else data.test_labels
    if public is not None:
        _check_fit(labels, _inferred(public, loss), loss)
    task = builtin_task(name, labels if public is None else public, loss, data.classes, deviations)
    if name != "auto" or by_form or public is not None:
        return task, ()
    # With a loss given, the task changes no update. Otherwise no one unit may have settled it.
    parts = _two_parts(labels, data, division) if loss is None else [labels]
    if all(len(part) and _is_presumed(part, loss) for part in parts):
        return task, ()
    return task, (Note("inferred_task" if loss is None else "inferred_scores"),)


def client_task(name: str, labels: Tensor, loss: Loss | None) -> Supervised:
    """For a client on its own. It never scores, and no label's value may choose its loss."""
    single = labels.dim() == 1
    if loss is not None:
        return Supervised(loss, True, single)
    if name == "auto" and labels.is_floating_point() and labels[0].numel() == 1:
        raise InputError(
            "A label is one float, which may be a quantity or a class. Set task=regression or "
            "task=classification."
        )
    kinds = {"regression": Regression, "multilabel": Multilabel}
    if name in kinds:
        return kinds[name](single_labels=single)
    return Classification(single_labels=single, classes=("0", "1"))


def outputs_for(task: Task, labels: Tensor | None, classes: Sequence[str]) -> int:
    """How many a built-in model must give, or 0 if none would do."""
    if isinstance(task, Classification):
        return len(task.classes)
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


def _is_presumed(labels: Tensor, loss: Loss | None) -> bool:
    """Whether their values suggest the very task that their form and the loss do."""
    kind = type(loss) if isinstance(loss, nn.Module) else loss
    if kind in _YES_OR_NO_LOSSES:
        presumed = "classification" if labels[0].numel() == 1 else "multilabel"
    elif kind in _CLASS_LOSSES or not labels.is_floating_point():
        presumed = "classification"
    else:
        presumed = "regression"
    try:
        return _inferred(labels, loss) == presumed
    except InputError:
        return False


def _two_parts(labels: Tensor, data: Data, division: Partition) -> list[Tensor]:
    """Those of the even and the odd clients, or else two halves."""
    if len(division) < 2 or len(labels) != len(data.train):
        return [*labels.tensor_split(2)]
    is_odd = np.repeat(np.arange(len(division)) % 2 == 1, division.sizes())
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
