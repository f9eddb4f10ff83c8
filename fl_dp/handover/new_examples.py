"""New examples, from a file or from memory, as the run's own were prepared."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.atomic import expanded
from fl_dp.data.archives import archived_array, safe_array
from fl_dp.data.array_encoding import ArrayEncoding
from fl_dp.data.columns import DecimalMarkError
from fl_dp.data.encoding import Encoding
from fl_dp.data.sites import holds_tables, site_tables
from fl_dp.data.source import reading
from fl_dp.data.stored_encoding import encoding_from
from fl_dp.data.table_encoding import TableEncoding
from fl_dp.data.table_files import is_table
from fl_dp.errors import InputError
from fl_dp.handover.preparation import PREPARATION, Preparation


def read_new(
    data: Any, preparation: Preparation, folder: Path, decimal: Literal["point", "comma"] | None
) -> tuple[Tensor, list[str] | None]:
    """The inputs and, for images or a folder of tables, each one's file."""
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
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"This run was given its examples ready for the model, so fl-dp does not know how to "
            f"prepare {path}. Prepare them likewise, and save them as an .npy file or as x in an "
            ".npz file."
        )
    with reading(path, "an array, or an archive with the array x"), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            return _numbers(safe_array(file, str(path)))
        with zipfile.ZipFile(file) as archive:
            return _numbers(archived_array(archive, path, "x"))
