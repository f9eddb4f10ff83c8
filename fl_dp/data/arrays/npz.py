"""NumPy's .npz archives."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.arrays.encoding import (
    LABEL_NAMES,
    ArrayEncoding,
    archived_array,
    arranged,
    array_names,
    check_inputs,
    set_and_stem,
)
from fl_dp.data.keys import COLUMN_TASKS, check_roles, folded, listed, not_found, shown
from fl_dp.data.limits import check_limit
from fl_dp.data.source import SCALING_CAVEAT, Source, reading
from fl_dp.data.tables.columns import Column
from fl_dp.data.tables.labels import named_owners, read_labels, read_targets, stated_labels

_ONE_CLASS_EACH = (
    " (for one-hot labels, their argmax). For several targets, set task=multilabel or "
    "task=regression"
)


@dataclass(frozen=True)
class _Part:
    name: str
    inputs: NDArray[Any]
    labels: list[Column]
    owners: Column | None


def read_arrays(paths: Sequence[Path], config: DataConfig, task: str) -> Source:
    parts = [part for path in paths for part in _parts(path, config, task, path is paths[0])]
    if len(parts) > 2:
        raise InputError(
            f"{paths[0]} and data.test_path hold more than one test set between them. "
            "Leave data.test_path out, or save one set in each file."
        )
    train, last = parts[0], parts[-1]
    forms = [f"{part.inputs.dtype} of shape {part.inputs.shape[1:]}" for part in (train, last)]
    # Bytes mean pixels, and so have another scale than other numbers.
    if len({(part.inputs.shape[1:], part.inputs.dtype == np.uint8) for part in parts}) > 1:
        raise InputError(
            f"{paths[-1]}: a test input is {forms[1]}, but a training input is {forms[0]}. "
            "Save both in the same way."
        )
    if len(last.labels) != len(train.labels):
        raise InputError(
            f"{paths[-1]}: a test example has {len(last.labels)} targets, but a training example "
            f"has {len(train.labels)}. Save both in the same way."
        )
    targets, classes, target_names = targets_of([part.labels for part in parts], task, config)
    inputs = np.concatenate([part.inputs for part in parts]) if parts[1:] else train.inputs
    owners, owner_names = named_owners([train.owners], False) if train.owners else (None, ())
    return Source(
        partial(ArrayEncoding(array=set_and_stem(train.name)[1]).fit, arranged(inputs), config),
        targets,
        classes,
        len(targets) - len(train.inputs),
        owners,
        (SCALING_CAVEAT,) if config.normalize else (),
        target_names,
        owner_names,
    )


def targets_of(
    sets: Sequence[Sequence[Column]],
    task: str,
    config: DataConfig,
    exact: bool = False,
    training: int = 1,
) -> tuple[NDArray[Any], tuple[str, ...], tuple[str, ...]]:
    """The targets of so many `training` sets and any for tests, the classes, and their names."""
    if task in COLUMN_TASKS:
        return read_targets(sets, task), (), tuple(column.name for column in sets[0])
    labels = [columns[0] for columns in sets]
    if classes := config.class_names:
        return stated_labels(labels, classes, exact), classes, ()
    return *read_labels(labels, exact, task, training), ()


def label_columns(values: NDArray[Any], name: str, path: Path) -> list[Column]:
    """A column for each target in `values`, which has a value or a row for each example."""
    table, rows = values.reshape(len(values), -1), np.arange(len(values))
    check_limit("columns", table.shape[1], f"{path}, array {shown(name)},", "Use fewer targets.")
    names = [f"{name}[{i}]" for i in range(table.shape[1])] if table.shape[1] > 1 else [name]
    return [
        Column(each, pa.chunked_array([cells]), path, rows)
        for each, cells in zip(names, table.T, strict=True)
    ]


def _parts(path: Path, config: DataConfig, task: str, for_training: bool) -> list[_Part]:
    """One set of examples, or two where the names say so: x_train and x_test, say."""
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        names = array_names(archive)
        ignored = set(map(folded, config.ignore))
        places = {name: set_and_stem(name) for name in names}
        stems = {stem for part, stem in places.values() if part == "train"}
        sets: dict[str, dict[str, str]] = {"train": {}, "test": {}, "val": {}}
        for name, (part, stem) in places.items():
            if part == "val" and stems and stem not in stems:
                part, stem = "train", folded(name)
            if ignored.isdisjoint((stem, folded(name))):
                if sets[part].setdefault(stem, name) != name:
                    raise InputError(
                        f"{path} has both {listed([sets[part][stem], name])}. "
                        "Drop one with data.ignore."
                    )
            else:
                names = [*names, stem]
        if for_training:
            check_roles(
                config, list(dict.fromkeys([*names, *sets["train"]])), f"the arrays of {path}"
            )
        # A validation set stands in only where there is no test set.
        if sets["test"] or (for_training and config.test_path):
            del sets["val"]
        found = [arrays for arrays in sets.values() if arrays]
        if not found:
            raise InputError(f"{path} has no arrays to use. Save np.savez(path, x=..., y=...).")
        return [
            _part(archive, path, arrays, config, task, for_training and arrays is found[0])
            for arrays in found
        ]


def _part(
    archive: zipfile.ZipFile,
    path: Path,
    arrays: dict[str, str],
    config: DataConfig,
    task: str,
    owned: bool,
) -> _Part:
    def named(wanted: str) -> str | None:
        return arrays.get(re.sub(r"^train_|_train$", "", folded(wanted)))

    def label_array(wanted: str | None) -> str:
        found = next(filter(None, map(named, [wanted] if wanted else LABEL_NAMES)), None)
        if found is None:
            raise not_found("data.label", wanted, [*arrays.values()], f"the arrays of {path}")
        return found

    labels = [*map(label_array, config.labels)] or [label_array(None)]
    client = named(config.client) if config.client else None
    if owned and config.client and client is None:
        raise not_found("data.client", config.client, [*arrays.values()], f"the arrays of {path}")
    rest = [name for name in arrays.values() if name not in (*labels, client)]
    if len(rest) != 1:
        raise InputError(
            f"{path} needs one array of inputs beside {listed(labels)}, and has "
            f"{listed(rest) or 'none'}. Save one, and name any others in data.ignore."
        )
    inputs = archived_array(archive, path, rest[0])
    check_inputs(inputs, f"{path}: {rest[0]}")

    def columns(name: str, remedy: str, several: bool = False) -> list[Column]:
        values = archived_array(archive, path, name)
        width = values.shape[-1] if several and values.ndim == 2 else 1
        if values.shape not in ((len(inputs),), (len(inputs), width)):
            raise InputError(
                f"{path}: {shown(name)} has shape {values.shape}. Save one "
                f"{'value or row' if several else 'value'} for each of the {len(inputs):,} "
                f"inputs{remedy}."
            )
        return label_columns(values, name, path)

    several = task in COLUMN_TASKS
    remedy = "" if several else _ONE_CLASS_EACH
    targets = [column for name in labels for column in columns(name, remedy, several)]
    return _Part(rest[0], inputs, targets, columns(client, "")[0] if client and owned else None)
