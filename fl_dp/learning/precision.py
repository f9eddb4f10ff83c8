"""`precision`: the type of the weights that train, and of the arithmetic."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from fl_dp.pretrained.libraries import is_conv1d

_MATRIX_LAYERS = nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d


def is_mixed(precision: str) -> bool:
    """Whether the arithmetic is coarser than the weights that train."""
    return precision == "bfloat16"


def weight_type(precision: str) -> str:
    return "float32" if is_mixed(precision) else precision


def arithmetic(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """For forward passes. Clipping and noise must stay outside it."""
    if not is_mixed(precision):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def narrow_frozen_matrices(model: nn.Module) -> None:
    """Biases and norms are small, and stay as they are."""
    for layer in model.modules():
        is_matrix = isinstance(layer, _MATRIX_LAYERS) or is_conv1d(layer)
        weight = layer._parameters.get("weight") if is_matrix else None
        if weight is not None and not weight.requires_grad:
            weight.data = weight.data.bfloat16()
