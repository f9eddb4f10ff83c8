"""Modules that the config names: `model` and `features`."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from hydra.utils import instantiate
from torch import nn

from fl_dp.config.schema import unknown_key
from fl_dp.errors import InputError, cause_of


def builtin_name(group: str, settings: Mapping[str, Any], known: Collection[str]) -> str | None:
    """The built-in that `settings` choose, or None when they name the user's own factory."""
    if "_target_" in settings:
        return None
    for key in settings.keys() - {"name"}:
        raise unknown_key(f"{group}.{key}")
    name = settings.get("name")
    if not isinstance(name, str) or name not in known:
        raise InputError(f"{group}.name={name!r} is not valid. Choose one of {', '.join(known)}.")
    return name


def custom_module(group: str, settings: Mapping[str, Any]) -> nn.Module:
    """Call `_target_`, which may live in the current directory, with the other settings."""
    target = settings["_target_"]
    if not isinstance(target, str):
        raise InputError(f"{group}=custom needs {group}._target_, such as my_file.make_network.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = instantiate(dict(settings), _convert_="all")
    except Exception as error:
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise InputError(
            f"{group}._target_={target} failed with {cause_of(error)}. Name a class or function "
            f"that can be imported from here, and give its arguments as +{group}.NAME=VALUE."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{group}._target_={target} returned {type(module).__name__}. It must return a "
            "torch.nn.Module."
        )
    return module
