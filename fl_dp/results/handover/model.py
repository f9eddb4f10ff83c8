"""Rebuild the model that a folder describes, and read its outputs. It may be a stranger's."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.config.schema import (
    FinetuneConfig,
    LoraConfig,
    PretrainedConfig,
    validated,
)
from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.base.factories import custom_object
from fl_dp.results.folder import MODEL, spreadsheet_text
from fl_dp.results.handover.preparation import (
    Preparation,
    StoredBaseline,
    StoredModule,
    StoredTask,
    damaged,
    model_bytes,
)
from fl_dp.training.batch_norm import with_group_norm
from fl_dp.training.devices import is_mixed, narrow_frozen_matrices, weight_type
from fl_dp.training.models import BUILT_IN, copy_of
from fl_dp.training.pretrained import Base, build_pretrained

# A spreadsheet runs none of these: a number such as -1, or signs alone such as + and +/-.
_HARMLESS = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[+-][+/-]*")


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
    """Load the weights into the built-in model, or into `own`: a model to copy, or a factory."""
    stored = model_bytes(folder)
    preparation.check_model(stored, folder)
    return model_from(stored, folder, preparation, own)


def model_from(
    stored: bytes, folder: Path, preparation: Preparation, own: nn.Module | str | None
) -> nn.Module:
    state, built_in = state_in(stored, folder), own is None and preparation.model.name is not None
    if built_in:
        model = _built_in(preparation, folder)
    elif isinstance(own, nn.Module):
        model = copy_of(own)
    else:
        model = custom_object("model", factory_settings("model", preparation.model, own), nn.Module)
    model = with_group_norm(model) if preparation.group_norm else model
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
    """Return the settings of the factory that the user has `named`. No other is imported."""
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


def answers(outputs: Tensor, task: StoredTask) -> pd.DataFrame:
    """Turn `outputs`, with a row for each example, into a table of predictions."""
    if task.name is None:
        return pd.DataFrame(_columns("output", (), outputs))
    read = {
        "classification": _classes,
        "multilabel": _flags,
    }.get(task.name, _quantities)
    return pd.DataFrame(read(outputs.double(), task))


def as_csv(table: pd.DataFrame) -> tuple[str, list[str]]:
    """Return the CSV, and the texts that got an apostrophe so that no spreadsheet runs them."""
    guarded: dict[str, str] = {}
    for name in table.select_dtypes(exclude="number"):
        texts = (text for text in table[name].unique() if not _HARMLESS.fullmatch(text))
        guarded |= {text: safe for text in texts if (safe := spreadsheet_text(text)) != text}
    safe_table = table.replace(guarded) if guarded else table
    written = safe_table.to_csv(index=False, lineterminator="\n")
    # csv may quote a carriage return only if lines end in one. A bare one would begin a new row.
    if "\r" in written:
        written = safe_table.to_csv(index=False, lineterminator="\r\n")
    return written, list(guarded)


def _classes(outputs: Tensor, task: StoredTask) -> dict[str, Any]:
    if outputs.shape[1] == 1:
        is_second, chance = _yes_or_no(outputs, task)
        chosen, chances = is_second[:, 0].long(), torch.cat([1 - chance, chance], dim=1)
    else:
        chosen = outputs.argmax(dim=1)
        chances = outputs if task.probabilities else outputs.softmax(dim=1)
    names = output_names(task.classes, chances.shape[1])
    labels = class_labels(names)[chosen.numpy()]
    return {"prediction": labels} | _columns("probability", names, chances)


def class_labels(names: list[str]) -> NDArray[Any]:
    """Return whole numbers if all names are, so that they compare equal with a column of them."""
    # "007" would not come back as it was.
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
    return np.array([*map(int, names)], np.int64) if whole else np.array(names, object)


def _flags(outputs: Tensor, task: StoredTask) -> dict[str, Any]:
    yes, chances = _yes_or_no(outputs, task)
    names = output_names(task.target_names, outputs.shape[1])
    listed = ["|".join(n for n, on in zip(names, row, strict=True) if on) for row in yes.tolist()]
    return (
        {"prediction": yes[:, 0].long().numpy() if len(names) == 1 else listed}
        | _columns("prediction", names, yes.long())
        | _columns("probability", names, chances)
    )


def _quantities(outputs: Tensor, task: StoredTask) -> dict[str, Any]:
    if task.output_scale:
        means, deviations = torch.tensor(task.output_scale, dtype=torch.float64).T
        outputs = outputs * deviations + means
    if outputs.shape[1] == 1:
        return {"prediction": outputs[:, 0].numpy()}
    return _columns("prediction", task.target_names, outputs)


def with_survival(table: pd.DataFrame, task: StoredTask, times: Sequence[float]) -> pd.DataFrame:
    """Add each example's chance of having had no event by each of `times`."""
    unit = task.target_scale[0][1] if task.target_scale else 1.0
    baseline = task.baseline or StoredBaseline(times=[], hazards=[1 / unit], slope=1.0)
    starts, ends = np.array([0, *baseline.times]), np.array([*baseline.times, math.inf])
    ratios = np.exp((baseline.slope * table["prediction"].to_numpy()).clip(max=300))
    for time in times:
        cumulative = (ends.clip(max=time) - starts).clip(0) @ baseline.hazards
        table[f"survival_{time:.12g}"] = np.exp(-cumulative * ratios)
    return table


def _yes_or_no(outputs: Tensor, task: StoredTask) -> tuple[Tensor, Tensor]:
    return (outputs > 0.5, outputs) if task.probabilities else (outputs > 0, outputs.sigmoid())


def output_names(known: Sequence[str], count: int) -> list[str]:
    """Name each output. A user's model may have more than the data has names for."""
    return [*known, *map(str, range(len(known), count))]


def _columns(prefix: str, known: Sequence[str], values: Tensor) -> dict[str, Any]:
    columns = zip(output_names(known, values.shape[1]), values.numpy().T, strict=True)
    return {f"{prefix}_{name}": column for name, column in columns}


def model_and_base(
    folder: Path, preparation: Preparation, own: nn.Module | str | None
) -> tuple[nn.Module, Base | None]:
    """Rebuild the model, on the pretrained one that the run began from if there was one."""
    stored = preparation.base
    if stored is None:
        return trained_model(folder, preparation, own), None
    if isinstance(own, nn.Module) or not (own or stored.name):
        raise InputError(
            f"{folder / MODEL} holds only what was trained of a pretrained model. Name that "
            "model's folder with --model, or with model= in Python."
        )
    content = model_bytes(folder)
    preparation.check_model(content, folder)
    state, revision = state_in(content, folder), None if own else stored.revision
    base = Base.of(PretrainedConfig(pretrained=own or stored.name, revision=revision))
    finetune = FinetuneConfig(lora=validated(LoraConfig, stored.lora, "base.lora."))
    model, found = build_pretrained(base, stored.head, preparation.outputs or 0, finetune)
    if found.digest != stored.digest:
        raise InputError(
            f"{base.name} is not the model that this run began from, whose weights were others. "
            "Name that one with --model, or with model= in Python."
        )
    model = with_group_norm(model) if preparation.group_norm else model
    model.to(getattr(torch, weight_type(preparation.precision)))
    whole = model.state_dict()
    try:
        model.load_state_dict({name: whole[name] for name in found.supplied & {*whole}} | state)
    except RuntimeError as error:
        raise damaged(folder, f"its base does not suit {MODEL}: {error!s:.200}") from None
    if is_mixed(preparation.precision):
        narrow_frozen_matrices(model)
    return model.eval(), base
