"""Finds the inputs and the label in an example, and stacks examples for the built-in tasks."""

from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from fl_dp.base.errors import InputError

LABEL_KEYS = ("label", "labels", "target", "targets", "y")
# What cross-entropy leaves out.
NO_LABEL = -100


def inputs_and_label(example: Any, where: str) -> tuple[Any, Any]:
    """Split an example, whose label is a tuple's last part or has a usual key."""
    if isinstance(example, tuple | list) and len(example) >= 2:
        *inputs, label = example
        return inputs[0] if len(inputs) == 1 else tuple(inputs), label
    if not isinstance(example, Mapping):
        raise InputError(
            f"{where} is not a pair. Give each example as (input, label) or as a dict, or write "
            "an fl_dp.Task."
        )
    keys = [key for key in LABEL_KEYS if key in example]
    if len(keys) != 1 or len(example) < 2:
        raise InputError(
            f"{where} has the keys {', '.join(map(str, example))}. Beside its inputs it needs just "
            f"one of {', '.join(LABEL_KEYS)}. Rename the label, or write an fl_dp.Task."
        )
    return {key: value for key, value in example.items() if key != keys[0]}, example[keys[0]]


def as_tensor(value: Any, where: str) -> Tensor:
    """Copy `value` to a tensor on the CPU. Floats are float32 unless they were float64."""
    try:
        # torch takes neither reversed nor read-only arrays.
        tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{where} is of type {type(value).__name__}. Make it a tensor, an array or a number "
            "(for images, use the transform ToTensor; for text labels, class indices from 0)."
        ) from None
    # A Dataset may refill one buffer.
    tensor = tensor.detach().to("cpu", copy=True)
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def padded(tensors: list[Tensor], filler: int, where: str) -> Tensor:
    """Stack the tensors, padding their first dimension with `filler`."""
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return torch.stack(tensors)
    if len({(tensor.dim(), tensor.shape[1:]) for tensor in tensors}) > 1:
        shapes = " and ".join(list(dict.fromkeys(str(tuple(t.shape)) for t in tensors))[:2])
        raise InputError(
            f"{where} have the shapes {shapes}, and only the first dimension is padded. Resize "
            "them, or write an fl_dp.Task with its own collate."
        )
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)


def is_token_row(example: Any) -> bool:
    """Return whether it is a dict as transformers has them, with ids or a list of labels."""
    return isinstance(example, Mapping) and (
        "input_ids" in example or isinstance(example.get("labels"), list)
    )


def collated_tokens(examples: list[Mapping[str, Any]]) -> Any:
    """Stack and pad such dicts. `default_collate` would make a list of columns of each list."""
    batch = {key: _token_column([each[key] for each in examples], key) for key in examples[0]}
    lengths = torch.tensor([[len(each.get("input_ids", ()))] for each in examples])
    if "attention_mask" not in batch and lengths.min() < lengths.max():
        batch["attention_mask"] = (torch.arange(int(lengths.max())) < lengths).long()
    # Such as a tokeniser's own kind of dict, whose keys are attributes too.
    kind: Any = type(examples[0])
    return kind(batch) if isinstance(examples[0], UserDict) else batch


def _token_column(values: list[Any], key: str) -> Any:
    if not isinstance(values[0], list | Tensor | np.ndarray):
        return default_collate(values)
    try:
        rows = [as_tensor(value, key) for value in values]
    except InputError:
        # Words stay as they are, and so do their numbers, which have gaps.
        is_plain = all(isinstance(part, str | int | None) for value in values for part in value)
        return values if is_plain else default_collate(values)
    # An empty list has no type.
    kind = next((row.dtype for row in rows if row.numel()), torch.int64)
    rows = [row if row.numel() else row.to(kind) for row in rows]
    return padded(rows, NO_LABEL if key == "labels" else 0, f"The examples' {key}")


def stacked_labels(labels: list[Tensor], where: str) -> Tensor:
    if labels[0].is_floating_point() and len({label.shape for label in labels}) > 1:
        raise InputError(
            f"{where} are floats of unequal shapes, and padding would count in the loss. Write an "
            "fl_dp.Task that masks it."
        )
    wide = [label if label.is_floating_point() else label.long() for label in labels]
    return padded(wide, NO_LABEL, where)


def flat_if_single(labels: Tensor) -> Tensor:
    """Flatten labels that are one whole number for each example, however wrapped."""
    if labels.is_floating_point():
        return labels
    return (labels[:, 0] if labels.shape[1:] == (1,) else labels).long()
