"""A built-in task for a model whose outputs may differ between training and eval mode."""

import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten

from fl_dp.errors import InputError, is_out_of_memory
from fl_dp.tasks.outputs import ends_in
from fl_dp.tasks.supervised import Supervised

_BUILT_IN_LOSS = (
    "The model's outputs in eval mode are not those that the loss takes, so the held-out loss is "
    "the task's built-in one."
)


def fitted_to_modes(task: Supervised, scored: Any, trained: Any, targets: Tensor) -> Supervised:
    """The model gave the outputs `scored` in eval mode, and `trained` in training mode."""
    if _form(scored) == _form(trained):
        return task.fitted_to(scored, targets)
    squashed = _squashings(scored) - _squashings(trained)
    if task.loss_function is not None and not squashed and _takes(task, scored, targets):
        return task.fitted_to(scored, targets)
    try:
        fitted = replace(task, loss_function=None).fitted_to(scored, targets)
    except InputError:
        if task.loss_function is None:
            raise
        return task.bare()
    if ends_in(fitted.predictions(scored), "Softmax") and "Softmax" in squashed:
        fitted = replace(fitted, probabilities=True)
    if task.loss_function is not None:
        own: Any = {"loss_function": task.loss_function, "notes": (_BUILT_IN_LOSS,)}
        return replace(fitted, **own, in_eval=fitted)
    in_training = task.fitted_to(trained, targets, like=fitted.predictions(scored))
    notes = tuple(dict.fromkeys((*fitted.notes, *in_training.notes)))
    return replace(fitted, in_training=in_training, notes=notes)


def _form(outputs: Any) -> tuple[Any, ...]:
    leaves, structure = tree_flatten(outputs)
    return structure, [getattr(leaf, "shape", None) for leaf in leaves], _squashings(outputs)


def _squashings(outputs: Any) -> set[str]:
    tensors = [leaf for leaf in tree_flatten(outputs)[0] if isinstance(leaf, Tensor)]
    return {name for name in ("Sigmoid", "Softmax") for t in tensors if ends_in(t, name)}


def _takes(task: Supervised, outputs: Any, targets: Tensor) -> bool:
    """`outputs[0]` of a tensor is one example's, of which torch may only warn."""
    assert task.loss_function is not None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*due to broadcasting")
            return task.loss_function(outputs, targets).numel() == 1
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
