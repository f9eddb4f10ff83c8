"""`finetune.weights`: a state dict, alone or in a trainer's checkpoint."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fl_dp.data.keys import listed
from fl_dp.errors import InputError, cause_of

# Where Lightning, timm, torchvision's scripts and torch's tutorials keep it.
_KEYS = ("state_dict", "model_state_dict", "model")


class _Unread:
    """Stands in for a class that a checkpoint names, such as a config's, so that none is run."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _UnreadDict:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def stored_weights(path: str, names: Collection[str]) -> Any:
    """What the file holds of a model whose tensors have these `names`."""
    stored = _loaded(path)
    if not isinstance(stored, Mapping):
        return stored
    stored = next((stored[key] for key in _KEYS if isinstance(stored.get(key), Mapping)), stored)
    if not set(stored).isdisjoint(names):
        return stored
    # A trainer holds the model as an attribute, beside such things as its loss.
    first = next(iter(names))
    starts = (key.removesuffix(first) for key in map(str, stored) if key.endswith(f".{first}"))
    whole = [start for start in starts if all(start + name in stored for name in names)]
    if whole[1:]:
        raise InputError(
            f"finetune.weights={path} holds several such models, under {listed(whole)}. Save the "
            "one that you mean with torch.save(model.state_dict(), PATH)."
        )
    if not whole:
        return stored
    return {k.removeprefix(whole[0]): v for k, v in stored.items() if k.startswith(whole[0])}


def load_weights(model: nn.Module, path: str, state: Any = None) -> None:
    """`state` stands for the file's, where the caller has added to that."""
    state = stored_weights(path, model.state_dict()) if state is None else state
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        detail = " ".join(cause_of(error).split())
        raise InputError(f"finetune.weights={path} does not fit the model. {detail}") from error


def _loaded(path: str) -> Any:
    try:
        with torch.serialization.safe_globals(_stand_ins(path)):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(stored, _Unread):
            raise TypeError("It is an object, such as a whole model.")
    except OSError as error:
        raise InputError(f"finetune.weights={path} cannot be read: {error.strerror}.") from error
    except Exception as error:
        raise InputError(
            f"finetune.weights={path} is damaged, or holds more than tensors. "
            "Save it with torch.save(model.state_dict(), PATH)."
        ) from error
    return stored


def _stand_ins(path: str) -> list[Any]:
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except ValueError:
        # Of the format before torch 1.6.
        return []
    return [(_UnreadDict if name.lower().endswith("dict") else _Unread, name) for name in named]
