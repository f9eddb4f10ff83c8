"""A model's outputs in the user's own labels or units, read as the task's scores read them."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fl_dp.handover.preparation import StoredTask
from fl_dp.results.metrics import spreadsheet_text

# A spreadsheet runs none of these: a number such as -1, or signs alone such as + and +/-.
_HARMLESS = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[+-][+/-]*")


def answers(outputs: Tensor, task: StoredTask) -> pd.DataFrame:
    """`outputs` has a row for each example."""
    if task.name is None:
        return pd.DataFrame(_columns("output", (), outputs))
    read = {"classification": _classes, "multilabel": _flags, "regression": _quantities}[task.name]
    return pd.DataFrame(read(outputs.double(), task))


def as_csv(table: pd.DataFrame) -> tuple[str, list[str]]:
    """With the texts that got an apostrophe, lest a spreadsheet run them as formulas."""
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
    names = _names(task.classes, chances)
    # Then they compare equal with a column of numbers. "007" would not come back as it was.
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
    labels = pd.Series([*map(int, names)] if whole else names)
    return {"prediction": labels.to_numpy()[chosen.numpy()]} | _columns(
        "probability", names, chances
    )


def _flags(outputs: Tensor, task: StoredTask) -> dict[str, Any]:
    yes, chances = _yes_or_no(outputs, task)
    names = _names(task.target_names, outputs)
    listed = ["|".join(n for n, on in zip(names, row, strict=True) if on) for row in yes.tolist()]
    return (
        {"prediction": yes[:, 0].long().numpy() if len(names) == 1 else listed}
        | _columns("prediction", names, yes.long())
        | _columns("probability", names, chances)
    )


def _quantities(outputs: Tensor, task: StoredTask) -> dict[str, Any]:
    if task.target_scale:
        means, deviations = torch.tensor(task.target_scale, dtype=torch.float64).T
        outputs = outputs * deviations + means
    if outputs.shape[1] == 1:
        return {"prediction": outputs[:, 0].numpy()}
    return _columns("prediction", task.target_names, outputs)


def _yes_or_no(outputs: Tensor, task: StoredTask) -> tuple[Tensor, Tensor]:
    return (outputs > 0.5, outputs) if task.probabilities else (outputs > 0, outputs.sigmoid())


def _names(known: Sequence[str], values: Tensor) -> list[str]:
    """A model of the user's own may have more outputs than the data has names for."""
    return [*known, *map(str, range(len(known), values.shape[1]))]


def _columns(prefix: str, known: Sequence[str], values: Tensor) -> dict[str, Any]:
    columns = zip(_names(known, values), values.numpy().T, strict=True)
    return {f"{prefix}_{name}": column for name, column in columns}
