"""The model and the features that a folder describes. The folder may be a stranger's."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.errors import InputError, cause_of, is_out_of_memory
from fl_dp.factories import custom_object
from fl_dp.handover.preparation import Preparation, StoredModule, damaged, model_bytes
from fl_dp.learning.models import BUILT_IN, copy_of
from fl_dp.learning.precision import weight_type
from fl_dp.results.folder import MODEL


def state_in(stored: bytes, folder: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        state = None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and torch.is_tensor(t) and not t.is_meta for name, t in state.items()
    ):
        raise InputError(f"{folder / MODEL} is damaged, or holds more than tensors. Copy it again.")
    return state


def trained_model(folder: Path, preparation: Preparation, own: nn.Module | str | None) -> nn.Module:
    """`own` is the user's model, which is copied, or the name of its factory."""
    stored = model_bytes(folder)
    preparation.check_model(stored, folder)
    state, built_in = state_in(stored, folder), own is None and preparation.model.name is not None
    if built_in:
        model = _built_in(preparation, folder)
    elif isinstance(own, nn.Module):
        model = copy_of(own)
    else:
        model = custom_object("model", factory_settings("model", preparation.model, own), nn.Module)
    try:
        model.to(getattr(torch, weight_type(preparation.precision))).load_state_dict(
            state, assign=built_in
        )
    except RuntimeError as error:
        raise InputError(
            f"{folder / MODEL} does not fit the model. Give the one that was trained. "
            f"{' '.join(cause_of(error).split())[:400]}"
        ) from None
    return model.eval()


def factory_settings(group: str, stored: StoredModule, named: object) -> dict[str, Any]:
    """Only what the user has `named` is imported. The run's own factory gets its arguments."""
    if named is None:
        origin = "given in Python" if stored.factory is None else f"made by {stored.factory!r}"
        raise InputError(
            f"This run's {group} was {origin}, and fl-dp runs no code that a folder names. If you "
            f"have that code and trust it, name what builds it: --{group} my_file.make_{group}, or "
            f"{group}= in Python."
        )
    if not isinstance(named, str):
        raise InputError(
            f"{group}={named!r:.60} is not valid. Name a factory, such as 'my_file.make_{group}'."
        )
    if named != stored.factory:
        return {"_target_": named}
    if stored.withheld:
        raise InputError(
            f"The run gave {named} the arguments {stored.withheld}, which are not stored as they "
            f"may hold a path or code. Name a function that builds the same {group} without any."
        )
    return {"_target_": named, **stored.arguments}


def _built_in(preparation: Preparation, folder: Path) -> nn.Module:
    name, shape, outputs = preparation.model.name, preparation.input_shape, preparation.outputs
    if name not in BUILT_IN:
        raise InputError(f"{folder} holds the unknown model {name!r}. Upgrade fl-dp.")
    if shape is None or outputs is None:
        raise damaged(folder, "it lacks the model's shape")
    # Without memory, so that a false shape costs none.
    try:
        with torch.device("meta"):
            return BUILT_IN[name](tuple(shape), outputs)
    except (RuntimeError, TypeError):
        raise damaged(folder, "no model can have its shape") from None
