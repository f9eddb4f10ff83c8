"""LEAF's JSON, in which each user has lists `x` and `y`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.arrays.encoding import ArrayEncoding, arranged, check_inputs
from fl_dp.data.arrays.npz import label_columns, targets_of
from fl_dp.data.keys import COLUMN_TASKS, shown
from fl_dp.data.limits import check_depth, check_limit, naming_depth
from fl_dp.data.source import (
    SCALING_CAVEAT,
    Source,
    entries,
    is_leaf_file,
    read_within_limits,
    reading,
)

_FEMNIST = (1, 28, 28)


@dataclass(frozen=True)
class _Held:
    """What one user has in one file."""

    path: Path
    user: str
    inputs: NDArray[Any]
    labels: list[Any]

    @property
    def place(self) -> str:
        return f"{self.path}, user {shown(self.user)},"


def is_leaf(path: Path) -> bool:
    """A file, a folder of them, or a folder whose `train` is one."""
    return bool(_files(path) or _files(path / "train"))


def read_leaf(paths: Sequence[Path], config: DataConfig, task: str) -> Source:
    if not _files(paths[0]):
        paths = [paths[0] / "train", *(paths[1:] or filter(_files, [paths[0] / "test"]))]
    listed = [_users(path) for path in paths]
    sets = list(map(_with_examples, listed))
    inputs = _joined([held for users in sets for held in users])
    if inputs.shape[1:] == (784,) and inputs.dtype.kind == "f":
        inputs = inputs.reshape(-1, *_FEMNIST)
    labels = [
        label_columns(_labels(users, task), "y", path)
        for path, users in zip(paths, sets, strict=True)
    ]
    targets, classes, target_names = targets_of(labels, task, config)
    # A user with no examples is a client too, as their number may be private.
    names = tuple(dict.fromkeys(held.user for held in (sets if config.stratify else listed)[0]))
    index = {name: place for place, name in enumerate(names)}
    owners = [
        np.repeat([index.get(held.user, -1) for held in users], [len(h.inputs) for h in users])
        for users in sets
    ]
    # JSON has no type but that of its values.
    caveats: tuple[Note, ...] = () if inputs.dtype.kind == "f" else (Note("whole_inputs"),)
    return Source(
        partial(ArrayEncoding().fit, arranged(inputs), config),
        targets,
        classes,
        len(targets) - len(owners[0]),
        owners[0],
        (SCALING_CAVEAT,) if config.normalize else caveats,
        target_names,
        names,
        test_owners=owners[1] if owners[1:] else None,
    )


def leaf_inputs(path: Path) -> NDArray[Any]:
    return _joined(_with_examples(_users(path)))


def _files(path: Path) -> list[Path]:
    return [file for file in (entries(path) if path.is_dir() else [path]) if is_leaf_file(file)]


def _users(path: Path) -> list[_Held]:
    if not _files(path):
        raise InputError(f"{path} holds several sets. Name its folder `train` or `test`.")
    if path.is_dir() and (others := sorted(set(path.glob("[!.]*.json")) - set(_files(path)))):
        raise InputError(f"{others[0]} is not LEAF's JSON, as those beside it are. Move it away.")
    parts = {part for file in _files(path) for part in ("train", "test") if part in _words(file)}
    if path.is_dir() and len(parts) > 1:
        raise InputError(
            f"{path} has files for training and for testing. Move them to its folders `train` "
            "and `test`, or name one in data.path and one in data.test_path."
        )
    users, values = [], 0
    for file in _files(path):
        users += (found := _read(file))
        values += sum(held.inputs.size for held in found)
        check_limit("values", values, str(path), "Use a sample of it.")
    if not _with_examples(users):
        raise InputError(f"{path} has no examples. Check the path.")
    return users


def _with_examples(users: Sequence[_Held]) -> list[_Held]:
    return [held for held in users if len(held.inputs)]


def _words(file: Path) -> list[str]:
    return "".join(c if c.isalpha() else " " for c in file.name.lower()).split()


def _read(path: Path) -> list[_Held]:
    with reading(path, "LEAF's JSON, with `user_data` and its `x` and `y`"), naming_depth(path):
        content = json.loads(read_within_limits(path, by_line=False, markup=True).content)
        data = content["user_data"]
        if odd := set(map(str, content.get("users", data))) ^ set(data):
            raise InputError(
                f"{path} has the user {shown(min(odd))} in only one of `users` and `user_data`. "
                "Make the file again."
            )
        users = []
        for user in dict.fromkeys(map(str, content.get("users", data))):
            if data[user]["x"]:
                held = _Held(path, user, np.array(data[user]["x"]), list(data[user].get("y", ())))
                check_depth(path, held.inputs.ndim)
                if held.inputs.dtype.kind == "U":
                    raise InputError(
                        f"{held.place} has text in `x`. Only LEAF's sets of numbers are read, such "
                        "as FEMNIST and Synthetic. Replace the text with numbers."
                    )
                check_inputs(held.inputs, f"{held.place} x")
                users.append(held)
            else:
                users.append(_Held(path, user, np.empty(0), []))
    return users


def _joined(users: Sequence[_Held]) -> NDArray[Any]:
    for held in users:
        if held.inputs.shape[1:] != users[0].inputs.shape[1:]:
            raise InputError(
                f"{held.place} has inputs of shape {held.inputs.shape[1:]}, but {users[0].place} "
                f"has {users[0].inputs.shape[1:]}. Give all the same shape."
            )
    return np.concatenate([held.inputs for held in users])


def _labels(users: Sequence[_Held], task: str) -> NDArray[Any]:
    for held in users:
        if len(held.labels) != len(held.inputs):
            raise InputError(
                f"{held.place} has {len(held.inputs):,} in `x` but {len(held.labels):,} in `y`. "
                "Give each input a label."
            )
        if None in held.labels:
            raise InputError(f"{held.place} has a null in `y`. Fill it in or delete the example.")
    with reading(users[0].path, "LEAF's JSON, with labels of one shape"):
        labels = np.array([label for held in users for label in held.labels])
    if labels.dtype == object or (labels.size > len(labels) and task not in COLUMN_TASKS):
        raise InputError(
            f"{users[0].path} needs one number or name in `y` for each input. For lists of "
            "numbers, set task=multilabel or task=regression."
        )
    return labels
