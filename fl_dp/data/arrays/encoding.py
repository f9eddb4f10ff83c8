"""The encodings of arrays and of images: their shape, their type and their scaling."""

import json
import math
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal, Self

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from fl_dp.base.config.schema import DataConfig, Section, validated
from fl_dp.base.errors import InputError
from fl_dp.data.images.pixels import (
    IMAGE_SUFFIXES,
    Picture,
    class_order,
    decoded,
    greyed,
    image_files,
    widened,
)
from fl_dp.data.keys import folded, listed, shown
from fl_dp.data.limits import check_bytes, check_limit
from fl_dp.data.source import entries, reading
from fl_dp.data.splits import Rows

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


_CHANNELS = (1, 3, 4)

Length = Annotated[int, Field(ge=1)]
Divisor = Annotated[float, Field(gt=0)]
# What to subtract, and then two numbers to divide by in turn.
Steps = tuple[float, Divisor, Divisor]


def arranged(inputs: NDArray[Any]) -> NDArray[Any]:
    """With a channel axis for grey pixels, and that axis first."""
    if inputs.ndim == 1 or (inputs.ndim == 3 and inputs.dtype == np.uint8):
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] in _CHANNELS and inputs.shape[1] not in _CHANNELS:
        return inputs.transpose(0, 3, 1, 2)
    return inputs


@dataclass(frozen=True)
class ArrayEncoding(Section):
    # Of one input, as the model gets it.
    shape: tuple[Length, ...] = ()
    # "pixels" are shares of white in float32. Other numbers are scaled in the type named.
    dtype: Literal["pixels", "int64", "float32", "float64"] = "pixels"
    # For each column or channel, or one for all values, or none.
    scaling: tuple[Steps, ...] = ()
    public: bool = False
    # What an archive calls the inputs.
    array: str = "x"
    # The length to which both sides of an image are resized.
    side: Annotated[int, Field(ge=1, le=4096)] | None = None
    kind: Literal["arrays", "images"] = "arrays"

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Either class opens either kind."""
        if lacking := [key for key in asdict(cls()) if key not in stored]:
            raise InputError(f"encoding.{lacking[0]} is missing. Copy the file from the run again.")
        found = validated(cls, stored, "encoding.")
        groups = found.shape[0] if len(found.shape) in (1, 3) else 1
        if (
            not found.shape
            or len(found.scaling) not in (0, 0 if found.dtype == "int64" else groups)
            or (found.dtype == "pixels" and len(found.shape) != 3)
        ):
            raise InputError(
                "encoding.shape does not agree with encoding.dtype and encoding.scaling. Copy the "
                "file from the run again."
            )
        return found

    def as_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return plain

    def fit(
        self, inputs: NDArray[Any], config: DataConfig, rows: Rows, fitted: int
    ) -> tuple[NDArray[Any], Self]:
        """Those `rows` for a model, and the encoding that the first `fitted` of them give."""
        dtype: Any = "float64" if config.normalize and inputs.itemsize == 8 else "float32"
        if self.kind == "images" or (inputs.ndim == 4 and inputs.dtype == np.uint8):
            dtype = "pixels"
        elif inputs.dtype.kind in "iu" and not config.normalize:
            dtype = "int64"
        public = (self.kind == "arrays" or config.channels is not None) and not config.normalize
        unscaled = replace(self, shape=inputs.shape[1:], dtype=dtype, public=public)
        values = unscaled._typed(inputs[rows])
        scaling = tuple(_standardise(g, fitted) for g in _groups(values) if config.normalize)
        return _narrowed(values), replace(unscaled, scaling=scaling)

    def inputs(self, path: Path) -> NDArray[Any]:
        """From .npy, .npz or LEAF's JSON; or an image, or a folder or a Parquet table of them."""
        from fl_dp.data.arrays.leaf import is_leaf, leaf_inputs

        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder. Check the path.")
        if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
            return self.encode(self.loaded(path), str(path))
        if is_leaf(path):
            return self.encode(leaf_inputs(path), str(path))
        if self.dtype != "pixels" or self.shape[0] not in (1, 3):
            raise InputError(f"The run was trained on arrays. Save {path} as .npy or .npz.")
        return self._of_images(images_in(path), path)

    def names(self, path: Path) -> list[str] | None:
        """Each image's file within `path`, in the order of `inputs`, where they are files."""
        from fl_dp.data.arrays.leaf import is_leaf
        from fl_dp.data.tables.parquet import is_parquet_folder

        if not path.is_dir():
            return [path.name] if path.suffix.lower() in IMAGE_SUFFIXES else None
        if is_leaf(path) or is_parquet_folder(path):
            return None
        return [file.relative_to(path).as_posix() for file in _image_files(path)]

    def encode(self, examples: ArrayLike, source: str = "The array") -> NDArray[Any]:
        """Examples in memory, or a single one, in any layout that training would take."""
        try:
            values = np.asarray(examples)
        except ValueError:
            raise InputError(f"{source} has rows of different lengths. Pad them to one.") from None
        check_inputs(values, source)
        if not values.size:
            raise InputError(f"{source} is empty. Give it a row for each example.")
        if self.dtype == "pixels":
            values = _as_pixels(values, source, deep=self.kind == "images")
        elif self.dtype == "int64" and (values % 1).any():
            raise InputError(f"{source} has fractions, but the run had whole numbers. Correct it.")
        elif values.dtype == np.uint8 and len(self.shape) == 3:
            raise InputError(
                f"{source} holds uint8 pixels, but the run had other numbers, whose scale may "
                "differ. Convert it as the training inputs were."
            )
        return self._scaled(self._shaped(values, source), source)

    def _shaped(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        flat, grey = (math.prod(self.shape),), len(self.shape) == 3 and self.shape[0] == 1
        for batch in (values, values[None]):
            if batch.ndim and arranged(batch).shape[1:] == self.shape:
                return arranged(batch)
            if grey and batch.shape[1:] in (self.shape[1:], flat):
                return batch.reshape(-1, *self.shape)
        raise InputError(
            f"{source} has shape {values.shape}, but each input of the run has shape "
            f"{self.shape}. Save it as the training inputs were, a row for each example."
        )

    def _typed(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.dtype != "pixels":
            return values.astype(self.dtype, order="C", copy=False)
        shares = values.astype(np.float32, order="C")
        shares /= np.iinfo(values.dtype).max
        return shares

    def _scaled(self, examples: NDArray[Any], source: str) -> NDArray[Any]:
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._typed(examples.copy())
            for group, (shift, peak, spread) in zip(_groups(values), self.scaling, strict=False):
                group -= np.float64(shift)
                group /= np.float64(peak)
                group /= np.float64(spread)
            values = _narrowed(values)
        if not np.isfinite(values).all():
            raise InputError(f"{source} has inputs too large for float32. Rescale them.")
        return values

    def _of_images(self, pictures: Sequence[Picture], root: Path) -> NDArray[Any]:
        check_limit("values", len(pictures) * math.prod(self.shape), str(root), "Use fewer.")
        pixels, coloured = np.empty((len(pictures), *self.shape), dtype=np.uint16), []
        for row, picture in enumerate(pictures):
            image = widened(decoded(picture, self.side))
            if image.shape[1:] != self.shape[1:]:
                raise InputError(
                    f"{picture[0]} is {image.shape[2]}×{image.shape[1]}, but the run's images "
                    f"were {self.shape[2]}×{self.shape[1]}. Resize it."
                )
            if len(image) > self.shape[0]:
                coloured.append(picture[0])
                image = greyed(image)
            pixels[row] = image
        if coloured:
            warnings.warn(
                f"The run's images were grey, so {len(coloured):,} in colour, such as "
                f"{coloured[0]}, were turned grey.",
                stacklevel=1,
            )
        return self._scaled(pixels, str(root))

    def loaded(self, path: Path) -> NDArray[Any]:
        if path.suffix.lower() == ".npy":
            with reading(path, "an .npy array"), path.open("rb") as file:
                return safe_array(file, str(path))
        with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
            places = {name: set_and_stem(name) for name in array_names(archive)}
            found = [name for name, (_, stem) in places.items() if stem == self.array] or [
                name for name, (_, stem) in places.items() if stem not in LABEL_NAMES
            ]
            chosen = [name for name in found if places[name][0] == "test"] or found
            if len(chosen) != 1:
                raise InputError(
                    f"{path} has the arrays {listed([*places])}. Name the inputs "
                    f"{shown(self.array)}, or save them alone."
                )
            if found[1:]:
                warnings.warn(
                    f"{path} has {listed(found)}. Only {shown(chosen[0])} is read.", stacklevel=1
                )
            return archived_array(archive, path, chosen[0])


@dataclass(frozen=True)
class ImageEncoding(ArrayEncoding):
    kind: Literal["arrays", "images"] = "images"


def images_in(path: Path) -> list[Picture]:
    """Those of a file, a folder or a Parquet table."""
    from fl_dp.data.images.parquet import image_column, pictures_of

    if name := image_column(path, DataConfig()):
        return pictures_of(path, name)
    return [(str(file), file) for file in _image_files(path)]


def _image_files(path: Path) -> list[Path]:
    """As in training, notes may lie beside the folders, and the folders are in the same order."""
    if not path.is_dir():
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(
                f"The run was trained on images, and {path} is none. Give an image "
                f"({', '.join(IMAGE_SUFFIXES)}), a folder of them, or an .npy or .npz file."
            )
        return [path]
    with reading(path, "a folder of images"):
        inside = entries(path)
        files = [e for e in inside if e.is_file() and e.suffix.lower() in IMAGE_SUFFIXES]
        folders = sorted((e for e in inside if e.is_dir()), key=lambda e: class_order(e.name))
        if not folders:
            return image_files(path)
        return files + [file for folder in folders for file in image_files(folder)]


def _as_pixels(values: NDArray[Any], source: str, deep: bool) -> NDArray[Any]:
    if deep and values.dtype == np.uint16:
        return values
    # Zeros and ones in floats may be black and white.
    doubtful = values.dtype.kind not in "iu" and ((values % 1).any() or values.max() == 1)
    if doubtful or values.min() < 0 or values.max() > 255:
        raise InputError(
            f"{source} holds {values.dtype} from {values.min()} to {values.max()}, but the run "
            "takes raw pixels, and scales them itself. Save them as uint8, from 0 to 255."
        )
    return values.astype(np.uint8)


def _groups(values: NDArray[Any]) -> Any:
    """Views of each column or channel, or of all the values as one."""
    return values.swapaxes(0, 1) if values.ndim in (2, 4) else [values]


def _standardise(values: NDArray[Any], fitted: int) -> tuple[float, float, float]:
    """In place, by the first `fitted` rows, giving the steps taken. A constant becomes 0."""
    sample = values[:fitted]
    if (least := sample.min()) == sample.max():
        values -= least
        return float(least), 1.0, 1.0
    values -= (shift := sample.mean(dtype=np.float64))
    # Dividing by the peak first keeps the squares from overflowing or vanishing.
    values /= (peak := max(sample.max(), -sample.min()))
    values /= (spread := np.sqrt(np.square(sample).mean(dtype=np.float64)))
    return float(shift), float(peak), float(spread)


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Wide floats kept their digits until the mean was gone."""
    return values if values.dtype == np.int64 else values.astype(np.float32, copy=False)
