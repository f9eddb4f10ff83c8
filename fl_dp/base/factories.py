"""Objects that the config names, such as the model, the task and the algorithm."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from hydra.utils import instantiate

from fl_dp.base.config.schema import unknown_key
from fl_dp.base.errors import InputError, cause_of

Made = TypeVar("Made")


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


def custom_object(group: str, settings: Mapping[str, Any], kind: type[Made]) -> Made:
    """Call `_target_`, which may live in the current directory, with the other settings."""
    target = settings["_target_"]
    if not isinstance(target, str):
        raise InputError(f"{group}=custom needs {group}._target_, such as my_file.make_{group}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        made = instantiate(dict(settings), _convert_="all")
    except Exception as error:
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise InputError(
            f"{group}._target_={target} failed with {cause_of(error)}. Name a class or function "
            f"that can be imported from here, and give its arguments as +{group}.NAME=VALUE."
        ) from error
    if not isinstance(made, kind):
        home = "torch.nn" if kind.__module__.startswith("torch") else "fl_dp"
        raise InputError(
            f"{group}._target_={target} returned {type(made).__name__}. It must return a "
            f"{home}.{kind.__name__}."
        )
    return made
