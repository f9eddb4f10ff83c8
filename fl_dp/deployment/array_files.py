"""A deployment's .npz file. No example's value depends on another's, and nothing is inferred."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.data.archives import safe_array
from fl_dp.data.examples import Examples
from fl_dp.data.limits import check_archive
from fl_dp.data.source import reading
from fl_dp.deployment.forms import Form
from fl_dp.errors import InputError

_LABELS = {
    "classification": "the number of a class, counted from 0",
    "regression": "a finite number",
    "multilabel": "0 or 1",
}


def read_arrays(path: Path, *, rows_apart: bool = False) -> tuple[NDArray[Any], NDArray[Any]]:
    """With `rows_apart` only shapes and types can pass a limit, and no row's values."""
    arrays = []
    with reading(path, "an .npz archive with the arrays x and y"), zipfile.ZipFile(path) as archive:
        if not rows_apart:
            check_archive(path)
        for name in "xy":
            with archive.open(f"{name}.npy") as file:
                arrays.append(safe_array(file, f"{path}, array {name},", may_be_empty=True))
    return arrays[0], arrays[1]


def fitted(path: Path, inputs: NDArray[Any], labels: NDArray[Any], form: Form) -> Examples:
    """Arrays of the shapes and types of `form`, whatever their values."""
    if inputs.dtype.kind not in ("iu" if form.vocabulary else "f") or inputs.ndim < 2:
        remedy = (
            "Save whole numbers, a row for each example, since the policy has a vocabulary."
            if form.vocabulary
            else "Save floats, a row for each example, scaled as the model should see them. Whole "
            "numbers are for a model of your own, with a vocabulary in each node's policy."
        )
        raise InputError(f"{path}: x holds {inputs.dtype} of shape {inputs.shape}. {remedy}")
    if not form.classes and labels.ndim == 1:
        labels = labels[:, None]
    wanted = (len(inputs),) if form.classes else (len(inputs), form.targets)
    if labels.dtype.kind not in "biuf" or labels.shape != wanted:
        each = "one class number" if form.classes else f"a row of targets={form.targets} numbers"
        raise InputError(
            f"{path}: y holds {labels.dtype} of shape {labels.shape}. Save {each} for each of the "
            f"{len(inputs):,} inputs."
        )
    if inputs.shape[1:] != form.input_shape:
        raise InputError(
            f"{path}: an input has the shape {list(inputs.shape[1:])}, and the policy has "
            f"input_shape={list(form.input_shape)}. Correct either."
        )
    with np.errstate(over="ignore"):
        inputs = inputs.astype(np.int64 if form.vocabulary else np.float32, order="C", copy=False)
        labels = labels.astype(np.float64 if form.classes else np.float32, order="C")
    return Examples(torch.from_numpy(inputs), torch.from_numpy(labels))


def without_faults(path: Path, examples: Examples, form: Form) -> Examples:
    if (bad := unusable(examples, form)).any():
        wrong = "negative or beyond the vocabulary" if form.vocabulary else "not finite"
        raise InputError(
            f"{path}: row {int(bad.int().argmax())} has an input that is {wrong}, or a label that "
            f"is not {_LABELS[form.labels_as]}. Correct it, or delete the row."
        )
    return typed(examples, form)


def unusable(examples: Examples, form: Form) -> Tensor:
    inputs, labels = examples.inputs.flatten(1), examples.targets
    sound = (inputs >= 0) & (inputs < form.vocabulary) if form.vocabulary else inputs.isfinite()
    if form.classes:
        labelled = (labels >= 0) & (labels < len(form.classes)) & (labels == labels.round())
    elif form.labels_as == "multilabel":
        labelled = ((labels == 0) | (labels == 1)).all(dim=1)
    else:
        labelled = labels.isfinite().all(dim=1)
    return ~(labelled & sound.all(dim=1))


def typed(examples: Examples, form: Form) -> Examples:
    return Examples(examples.inputs, examples.targets.long()) if form.classes else examples
