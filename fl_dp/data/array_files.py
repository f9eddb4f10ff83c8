"""Reads arrays safely from NumPy's .npy and .npz files, and from LEAF's JSON."""

import json
import math
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fl_dp.base.errors import InputError
from fl_dp.data.keys import COLUMN_TASKS, folded, listed, shown
from fl_dp.data.limits import check_bytes, check_depth, check_limit, naming_depth
from fl_dp.data.source import entries, is_leaf_file, read_within_limits, reading

LABEL_NAMES = ("y", "label", "labels", "target", "targets")
_SET = "(train|test|val|valid|validation)"


def safe_array(file: IO[bytes], source: str, *, may_be_empty: bool = False) -> NDArray[Any]:
    """Load an array, once its header shows that this is safe."""
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"Cannot read {source} as it holds Python objects, and loading them could run code. "
            "Save it after .astype(float) or .astype(str)."
        )
    if not shape or (0 in shape and not may_be_empty):
        raise InputError(f"{source} has shape {shape}. Give it a row for each example.")
    check_limit("rows", shape[0], source, "Use a sample of it.")
    check_limit("values", math.prod(shape), source, "Use a sample of it.")
    check_limit("bytes", math.prod(shape) * dtype.itemsize, source, "Use a sample of it.")
    file.seek(0)
    values = npy.read_array(file, allow_pickle=False)
    return values.astype(dtype.newbyteorder("="), copy=False)


def archived_array(archive: zipfile.ZipFile, path: Path, name: str) -> NDArray[Any]:
    source, member = f"{path}, array {shown(name)},", archive.getinfo(f"{name}.npy")
    check_bytes(source, member.file_size, path.stat().st_size)
    with archive.open(member) as file:
        return safe_array(file, source)


def saved_inputs(path: Path, stem: str) -> NDArray[Any]:
    """Read new inputs: an .npy file, or an archive's array `stem`, by preference its test set's."""
    if path.suffix.lower() == ".npy":
        with reading(path, "an .npy array"), path.open("rb") as file:
            return safe_array(file, str(path))
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        places = {name: set_and_stem(name) for name in array_names(archive)}
        found = [name for name, place in places.items() if place[1] == stem] or [
            name for name, place in places.items() if place[1] not in LABEL_NAMES
        ]
        chosen = [name for name in found if places[name][0] == "test"] or found
        if len(chosen) != 1:
            raise InputError(
                f"{path} has the arrays {listed([*places])}. Name the inputs {shown(stem)}, or "
                "save them alone."
            )
        if found[1:]:
            warnings.warn(
                f"{path} has {listed(found)}. Only {shown(chosen[0])} is read.", stacklevel=1
            )
        return archived_array(archive, path, chosen[0])


def is_array_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".npy", ".npz")


def array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist()]


def set_and_stem(name: str) -> tuple[str, str]:
    """Split a name such as x_test into its set ("train", "val" or "test") and its stem."""
    key = folded(name)
    if found := re.search(f"^{_SET}_|_{_SET}$", key):
        part = found[1] or found[2]
        return "val" if part.startswith("val") else part, key[: found.start()] + key[found.end() :]
    return "train", key


def check_inputs(inputs: NDArray[Any], source: str) -> None:
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {inputs.dtype}. Save inputs as numbers.")
    if inputs.dtype.kind == "f" and not (finite := np.isfinite(inputs)).all():
        place = list(map(int, np.unravel_index(finite.argmin(), finite.shape)))
        raise InputError(f"{source}{place} is missing or infinite. Fill it in, or delete that row.")


@dataclass(frozen=True)
class LeafUser:
    """What one user has in one file."""

    path: Path
    user: str
    inputs: NDArray[Any]
    labels: list[Any]

    @property
    def place(self) -> str:
        return f"{self.path}, user {shown(self.user)},"


def is_leaf(path: Path) -> bool:
    """Tell whether `path` is LEAF's: a file, a folder of them, or a folder whose `train` is one."""
    return bool(leaf_files(path) or leaf_files(path / "train"))


def leaf_users(path: Path) -> list[LeafUser]:
    """Read what each user has in each file of one set."""
    if not leaf_files(path):
        raise InputError(f"{path} holds several sets. Name its folder `train` or `test`.")
    if path.is_dir() and (others := sorted(set(path.glob("[!.]*.json")) - set(leaf_files(path)))):
        raise InputError(f"{others[0]} is not LEAF's JSON, as those beside it are. Move it away.")
    parts = {
        part for file in leaf_files(path) for part in ("train", "test") if part in _words(file)
    }
    if path.is_dir() and len(parts) > 1:
        raise InputError(
            f"{path} has files for training and for testing. Move them to its folders `train` "
            "and `test`, or name one in data.path and one in data.test_path."
        )
    users, values = [], 0
    for file in leaf_files(path):
        users += (found := _read_users(file))
        values += sum(held.inputs.size for held in found)
        check_limit("values", values, str(path), "Use a sample of it.")
    if not with_examples(users):
        raise InputError(f"{path} has no examples. Check the path.")
    return users


def leaf_inputs(users: Sequence[LeafUser]) -> NDArray[Any]:
    for held in users:
        if held.inputs.shape[1:] != users[0].inputs.shape[1:]:
            raise InputError(
                f"{held.place} has inputs of shape {held.inputs.shape[1:]}, but {users[0].place} "
                f"has {users[0].inputs.shape[1:]}. Give all the same shape."
            )
    return np.concatenate([held.inputs for held in users])


def leaf_labels(users: Sequence[LeafUser], task: str) -> NDArray[Any]:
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


def with_examples(users: Sequence[LeafUser]) -> list[LeafUser]:
    return [held for held in users if len(held.inputs)]


def leaf_files(path: Path) -> list[Path]:
    return [file for file in (entries(path) if path.is_dir() else [path]) if is_leaf_file(file)]


def _words(file: Path) -> list[str]:
    return "".join(c if c.isalpha() else " " for c in file.name.lower()).split()


def _read_users(path: Path) -> list[LeafUser]:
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
                held = LeafUser(
                    path, user, np.array(data[user]["x"]), list(data[user].get("y", ()))
                )
                check_depth(path, held.inputs.ndim)
                if held.inputs.dtype.kind == "U":
                    raise InputError(
                        f"{held.place} has text in `x`. Only LEAF's sets of numbers are read, such "
                        "as FEMNIST and Synthetic. Replace the text with numbers."
                    )
                check_inputs(held.inputs, f"{held.place} x")
                users.append(held)
            else:
                users.append(LeafUser(path, user, np.empty(0), []))
    return users
