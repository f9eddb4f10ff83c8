"""NumPy's files, read without running anything in them."""

import math
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fl_dp.data.keys import folded, shown
from fl_dp.data.limits import check_bytes, check_limit
from fl_dp.errors import InputError

LABEL_NAMES = ("y", "label", "labels", "target", "targets")
_SET = "(train|test|val|valid|validation)"


def array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist()]


def set_and_stem(name: str) -> tuple[str, str]:
    """x_test is the array x of the set "test". Other sets are "train" and "val"."""
    key = folded(name)
    if found := re.search(f"^{_SET}_|_{_SET}$", key):
        part = found[1] or found[2]
        return "val" if part.startswith("val") else part, key[: found.start()] + key[found.end() :]
    return "train", key


def archived_array(archive: zipfile.ZipFile, path: Path, name: str) -> NDArray[Any]:
    source, member = f"{path}, array {shown(name)},", archive.getinfo(f"{name}.npy")
    check_bytes(source, member.file_size, path.stat().st_size)
    with archive.open(member) as file:
        return safe_array(file, source)


def safe_array(file: IO[bytes], source: str, *, may_be_empty: bool = False) -> NDArray[Any]:
    """The array, once its header shows that it is safe to load."""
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


def check_inputs(inputs: NDArray[Any], source: str) -> None:
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {inputs.dtype}. Save inputs as numbers.")
    if inputs.dtype.kind == "f" and not (finite := np.isfinite(inputs)).all():
        place = list(map(int, np.unravel_index(finite.argmin(), finite.shape)))
        raise InputError(f"{source}{place} is missing or infinite. Fill it in, or delete that row.")
