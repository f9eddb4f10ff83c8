"""`fl_dp.predict`: prepares new examples as a run did its own, and applies the run's model."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.atomic import expanded
from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.base.notes import NO_WHOLE_MODEL
from fl_dp.data.array_files import is_array_file, saved_inputs
from fl_dp.data.arrays import ArrayEncoding
from fl_dp.data.encoding import encoding_from
from fl_dp.data.images.features import features_of
from fl_dp.data.source import Encoding
from fl_dp.data.tables.columns import DecimalMarkError
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.files import holds_tables, is_table, site_tables
from fl_dp.privacy.copying.generators import seeded
from fl_dp.results.folder import CHECKPOINT, MODEL, RESULT
from fl_dp.results.handover.fed import fed_predictions, is_fed
from fl_dp.results.handover.model import (
    answers,
    factory_settings,
    trained_model,
    with_survival,
)
from fl_dp.results.handover.preparation import PREPARATION, Preparation, damaged, read_preparation
from fl_dp.training.devices import arithmetic, choose_device, weight_type
from fl_dp.training.tasks.supervised import Supervised

# As in evaluation, because a product of another size may round otherwise.
_BATCH = 500


def predict(
    run: str | os.PathLike[str],
    data: Any,
    *,
    model: nn.Module | str | None = None,
    features: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    times: Sequence[float] = (),
) -> pd.DataFrame:
    """Predict for new examples with the model of a run or an export.

    The examples are prepared as the run prepared its own. No code that the folder names is
    imported, so a model or features of your own must be passed again.

    Args:
        run: The folder of a run or of an export.
        data: A path, a DataFrame, an array or a list, as raw as the data that the run was given.
        model: For a model of your own, an `nn.Module`, which is copied, or the name of its
            factory. Under `model=huggingface` it may name another place of the base model.
        features: Under `features=custom`, the name of that factory.
        decimal: "point" or "comma", for a table whose numbers are spelled unlike the run's.
        times: Under `task=survival`, the times for which to add the chance of no event so far.

    Returns:
        A row for each example, in order, with its `prediction` in your own labels or units.

    Raises:
        ValueError: If the folder holds no finished model, or `data` does not suit it.
    """
    if not isinstance(run, str | os.PathLike):
        raise InputError("run must be the path of a folder, such as a result's `folder`.")
    folder = expanded(run)
    preparation, device = _preparation_in(folder), choose_device("auto")
    settings = feature_settings(preparation, features)
    times = _checked_times(times, preparation)
    with seeded(0, device), torch.no_grad():
        if is_fed(preparation):
            table, files = fed_predictions(folder, preparation, data, model, device)
            return _placed(table, files, data)
        network = trained_model(folder, preparation, model).to(device)
        inputs, files = new_inputs(data, preparation, folder, decimal)
        table = answers_for(inputs, network, settings, preparation, folder, device)
    if preparation.task.name is None:
        warnings.warn(
            "Only this run's own task or loss knows what the model's outputs mean, so they are "
            "given as they are.",
            stacklevel=2,
        )
    return _placed(with_survival(table, preparation.task, times) if times else table, files, data)


def _checked_times(times: Any, preparation: Preparation) -> list[float]:
    values = np.ravel(times)
    if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"times={times!r:.60} is not valid. Give numbers from 0 up.")
    if len(values) and preparation.task.name != "survival":
        raise InputError("Times are for a model of task=survival. Leave them out.")
    return [*map(float, values)]


def feature_settings(preparation: Preparation, named: str | None) -> dict[str, Any]:
    stored = preparation.features
    if stored.name is not None and named is not None:
        raise InputError(f"This run has features={stored.name}, and none of yours. Leave them out.")
    return {"name": stored.name} if stored.name else factory_settings("features", stored, named)


def answers_for(
    inputs: Tensor,
    network: nn.Module,
    features: dict[str, Any],
    preparation: Preparation,
    folder: Path,
    device: torch.device,
) -> pd.DataFrame:
    """Take encoded `inputs` through the features and the network, to a table of predictions."""
    inputs = as_trained(features_of(inputs, features, device), preparation)
    batches = (batch.to(device, copy=True) for batch in inputs.split(_BATCH))
    with arithmetic(preparation.precision, device):
        outputs = torch.cat([_outputs(network, batch, preparation) for batch in batches])
    try:
        return answers(outputs, preparation.task)
    except (IndexError, RuntimeError, ValueError) as error:
        raise damaged(folder, f"its task does not suit the model: {error}") from None


def _preparation_in(folder: Path) -> Preparation:
    if preparation := read_preparation(folder):
        # A run that goes on removes its result first.
        if (folder / CHECKPOINT).exists() and not (folder / RESULT).exists():
            raise InputError(
                f"The run in {folder} was resumed and has not ended, so its {MODEL} is of an "
                f"earlier round. Wait for it or, if it was killed, finish it with resume={folder}."
            )
        if preparation.personal_layers:
            raise InputError(f"The run in {folder} has no whole model. {NO_WHOLE_MODEL}")
        return preparation
    if (folder / CHECKPOINT).exists():
        raise InputError(
            f"{folder} has no {PREPARATION}: its run has not ended, or is older than that file. "
            f"`fl-dp resume={folder}` writes it, and so does fl_dp.run with the same objects."
        )
    if (folder / MODEL).exists():
        raise InputError(
            f"{folder} has no {PREPARATION}, which says how to feed its model. Copy the whole "
            f"folder, or load {MODEL} into your own model."
        )
    raise InputError(f"There is no {PREPARATION} in {folder}. Name a run's or an export's folder.")


def new_inputs(
    data: Any,
    preparation: Preparation,
    folder: Path,
    decimal: Literal["point", "comma"] | None = None,
) -> tuple[Tensor, list[str] | None]:
    """Encode `data`. For images or a folder of tables, return each example's file too."""
    try:
        encoding = None if preparation.encoding is None else encoding_from(preparation.encoding)
    except InputError as error:
        raise InputError(f"{folder / PREPARATION}: {error}") from None
    if decimal is not None:
        if decimal not in ("point", "comma"):
            raise InputError(f"decimal={decimal!r} is not valid. Use 'point' or 'comma'.")
        if not isinstance(encoding, TableEncoding):
            raise InputError("The model was not trained on a table. Leave out the decimal mark.")
        encoding = replace(encoding, decimal=decimal)
    try:
        return _read(data, encoding)
    except DecimalMarkError as error:
        raise InputError(
            f"{error.finding} If it is a number, name the table's decimal mark with "
            "--decimal point (1,234.5) or --decimal comma (1.234,5). In Python, pass decimal."
        ) from None


def _read(data: Any, encoding: Encoding | None) -> tuple[Tensor, list[str] | None]:
    files = None
    if isinstance(data, str | os.PathLike):
        path = expanded(data)
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder. Check the path.")
        inputs, files = _from_path(path, encoding)
    elif isinstance(encoding, TableEncoding):
        inputs = encoding.frame_inputs(_frame(data))
    else:
        inputs = _numbers(data)
        inputs = encoding.encode(inputs) if isinstance(encoding, ArrayEncoding) else inputs
    if not len(inputs):
        raise InputError("There are no examples to predict for. Give at least one.")
    if (bad := ~np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)).any():
        raise InputError(f"Example {bad.argmax()}, counted from 0, is not finite. Correct it.")
    return torch.from_numpy(np.array(inputs, order="C")), files


def _from_path(path: Path, encoding: Encoding | None) -> tuple[NDArray[Any], list[str] | None]:
    if encoding is None:
        return _saved_as_they_are(path), None
    if isinstance(encoding, ArrayEncoding):
        return encoding.inputs(path), encoding.names(path)
    if path.is_file() or is_table(path) or not holds_tables(path):
        return encoding.inputs(path), None
    parts = {table.name: encoding.inputs(table) for table in site_tables(path).values()}
    return np.concatenate([*parts.values()]), [name for name, part in parts.items() for _ in part]


def _frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        frame = data
    elif isinstance(data, Tensor | np.ndarray | list) and np.ndim(data) == 2:
        frame = pd.DataFrame(data.numpy(force=True) if isinstance(data, Tensor) else data)
    else:
        raise InputError(
            "The model was trained on a table. Give a path, a DataFrame, or an array with a row "
            "for each example."
        )
    if frame.empty:
        raise InputError("There are no examples to predict for. Give at least one.")
    return frame


def _numbers(data: Any) -> NDArray[Any]:
    try:
        values = data.numpy(force=True) if isinstance(data, Tensor) else np.asarray(data)
    except (TypeError, ValueError):
        values = np.array(None)
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise InputError(
            f"This {type(data).__name__} is no array of numbers. Give the model's inputs without "
            "their labels, an example along the first dimension."
        )
    return values


def _saved_as_they_are(path: Path) -> NDArray[Any]:
    if not is_array_file(path):
        raise InputError(
            f"This run was given its examples ready for the model, so fl-dp does not know how to "
            f"prepare {path}. Prepare them likewise, and save them as an .npy file or as x in an "
            ".npz file."
        )
    return _numbers(saved_inputs(path, "x"))


def as_trained(inputs: Tensor, preparation: Preparation) -> Tensor:
    shape, found = preparation.input_shape, list(inputs.shape[1:])
    if shape is not None and found != shape:
        raise InputError(
            f"The model takes examples of the shape {tuple(shape)}, and these have {tuple(found)}. "
            "Give them as in training, one along the first dimension even if it is alone."
        )
    if preparation.integer_inputs:
        if (inputs != inputs.long()).any():
            raise InputError("The model takes whole numbers, and these examples hold others.")
        return inputs.long()
    if shape is None and not inputs.is_floating_point():
        return inputs
    return inputs.to(getattr(torch, weight_type(preparation.precision)))


def _outputs(network: nn.Module, batch: Tensor, preparation: Preparation) -> Tensor:
    try:
        outputs = Supervised(output=preparation.task.output).predictions(network(batch))
        if len(outputs) != len(batch):
            raise ValueError(f"it gave {len(outputs)} rows")
        outputs = outputs.reshape(len(batch), -1).cpu()
        outputs = outputs.float() if outputs.dtype == torch.bfloat16 else outputs
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model failed on a batch of shape {tuple(batch.shape)}: {cause_of(error)}. If it "
            f"takes more than one tensor, load {MODEL} into it and call it yourself."
        ) from error
    if not outputs.isfinite().all():
        raise InputError(
            "The model gives NaN or infinity for these examples. Check them for extreme values, "
            "and that the run ended with a finite loss."
        )
    return outputs


def _placed(table: pd.DataFrame, files: list[str] | None, data: Any) -> pd.DataFrame:
    """Add each row's file, or the index of the DataFrame that it came from."""
    if files:
        table.insert(0, "file", files)
    return table.set_axis(data.index) if isinstance(data, pd.DataFrame) else table
