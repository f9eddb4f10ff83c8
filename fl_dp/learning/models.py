"""The built-in networks, and the user's own."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fl_dp.copying.tensors import scripted_copy
from fl_dp.errors import InputError, cause_of, is_out_of_memory
from fl_dp.factories import builtin_name, custom_object
from fl_dp.privacy.randomness import seeded_generator

Shape = tuple[int, ...]

# The server holds several float64 copies of the weights, 16 GB each at this size.
MAX_PARAMETERS = 2_000_000_000
# The convolutions and pools leave nothing of a smaller image.
_LEAST_CNN_SIDE = 16


def linear(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )


def cnn(shape: Shape, classes: int) -> nn.Module:
    """The network of Tramèr and Boneh (2021): 26,010 parameters for 28×28 digits."""
    if len(shape) != 3 or min(shape[1:]) < _LEAST_CNN_SIDE:
        raise InputError(
            f"model=cnn needs images of at least {_LEAST_CNN_SIDE}×{_LEAST_CNN_SIDE} pixels, but "
            f"an example has the shape {shape}. Use model=mlp or model=linear."
        )
    body = nn.Sequential(
        nn.Conv2d(shape[0], 16, kernel_size=8, stride=2, padding=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, kernel_size=4, stride=2),
        nn.Tanh(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
    )
    width = body(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(*body, nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, classes))


BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {"mlp": mlp, "cnn": cnn, "linear": linear}


def build_model(settings: Mapping[str, Any], shape: Shape, classes: int, seed: int) -> nn.Module:
    """The configured model for inputs of `shape`, with starting weights that follow `seed`."""
    name = builtin_name("model", settings, BUILT_IN)
    with seeded_weights(seed):
        if name is None:
            return custom_object("model", settings, nn.Module)
        if not classes:
            raise InputError(
                f"model={name} gives one row of outputs for one tensor of inputs, which does not "
                "suit these examples. Give a model of your own."
            )
        # Sized without memory first, so that a model beyond the limit is refused at once.
        with torch.device("meta"):
            check_size(BUILT_IN[name](shape, classes))
        return BUILT_IN[name](shape, classes)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seeded_generator(seed, "model").integers(2**32)))
        yield


def check_size(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("model has lazy layers of unknown size. Call it on one input first.")
    for name in (name for name, weight in model.named_parameters() if weight.is_complex()):
        raise InputError(f"model: {name} is complex. Store it as real numbers, with view_as_real.")
    size = sum(parameter.numel() for parameter in model.parameters())
    if size > MAX_PARAMETERS:
        raise InputError(
            f"model has {size:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Use a smaller one, or move its frozen part to features=custom."
        )


def copy_of(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    check_size(model)
    # Pruning and the old `weight_norm` keep a computed weight, which cannot be copied as it is.
    computed: Mapping[int, Any] = {
        id(value): value.detach().clone()
        for layer in model.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    scripted = (layer for layer in model.modules() if isinstance(layer, torch.jit.ScriptModule))
    try:
        return copy.deepcopy(model, {**computed, **{id(s): scripted_copy(s) for s in scripted}})
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"model cannot be copied, and a run trains a copy: {cause_of(error)}. Remove from it "
            "whatever copy.deepcopy refuses."
        ) from error
