"""Finds images in folders and Parquet tables, and decodes them to pixels that keep their levels."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, shown
from fl_dp.data.limits import check_limit
from fl_dp.data.source import entries, reading
from fl_dp.data.tables.columns import Column
from fl_dp.data.tables.files import format_of, read_table
from fl_dp.data.tables.layouts import is_image
from fl_dp.data.tables.parquet import parquet_schema

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# 255 times this is white in 16 bits.
_WIDENED = 257
_WHITE = 65535
_PHOTOMETRIC = 262
# The share of red, green and blue in a grey, by ITU-R BT.601.
_LUMA = (0.299, 0.587, 0.114)

# What messages call an image, and its file or that file's content.
Picture = tuple[str, Path | bytes]


def images_in(path: Path) -> list[Picture]:
    """Return the new images in a file, a folder or a Parquet table."""
    if name := image_column(path, DataConfig()):
        columns = read_table(path, DataConfig())
        return pictures_in(next(c for c in columns if folded(c.name) == folded(name)))
    return [(str(file), file) for file in new_image_files(path)]


def new_image_files(path: Path) -> list[Path]:
    """List new images in the order of training. Notes may lie beside their folders."""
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


def image_files(folder: Path) -> list[Path]:
    files = []
    for entry in entries(folder):
        if entry.is_dir():
            files += image_files(entry)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            files.append(entry)
        else:
            raise InputError(
                f"{entry} is not an image ({', '.join(IMAGE_SUFFIXES)}). Convert it, or move it "
                "away."
            )
    if not files:
        raise InputError(f"{folder} has no images. Add some, or remove it.")
    return files


def class_order(name: str) -> tuple[int, int, str]:
    """Sort folders that are named by numbers first, and by size."""
    key = folded(name)
    return (0, int(key), key) if key.isdecimal() else (1, 0, key)


def image_column(path: Path, config: DataConfig) -> str | None:
    """Name the first column of images in a Parquet table that `data.ignore` leaves."""
    ignored = set(map(folded, config.ignore))
    fields = parquet_schema(path) if format_of(path) == "parquet" else ()
    return next(
        (f.name for f in fields if is_image(f.type) and folded(f.name) not in ignored), None
    )


def pictures_in(column: Column) -> list[Picture]:
    if not is_image(column.cells.type):
        raise InputError(f"{column.path}, column {shown(column.name)}, has no images. Add them.")
    pictures: list[Picture] = []
    for row, content in enumerate(pc.struct_field(column.cells, "bytes").to_pylist(), 1):
        place = f"{column.path}, row {row}, column {shown(column.name)},"
        if content is None:
            raise InputError(
                f"{place} has no image, or only its path. Save the table with the images' bytes "
                "in it, or delete the row."
            )
        pictures.append((place, content))
    return pictures


def stacked_pixels(
    pictures: Sequence[Picture], side: int | None, root: Path, channels: int | None = None
) -> NDArray[Any]:
    """Decode to N×C×H×W, in 8 bits if no image has more. C is 1 if none has colour."""
    check_limit("rows", len(pictures), str(root), "Use a sample of it.")
    height, width = decoded(pictures[0], side, is_input=True).shape[1:]
    remedy = "Set data.image_size to shrink the images, or use fewer."
    shape = len(pictures), channels or 1, height, width
    check_limit("values", math.prod(shape), str(root), remedy)
    pixels: NDArray[Any] = np.zeros(shape, dtype=np.uint8)
    for row, picture in enumerate(pictures):
        image = decoded(picture, side, is_input=True)
        if image.shape[1:] != (height, width):
            raise InputError(
                f"{picture[0]} is {image.shape[2]}×{image.shape[1]}, but {pictures[0][0]} is "
                f"{width}×{height}. Set data.image_size to resize them all."
            )
        if channels == 1 and len(image) > 1:
            image = greyed(widened(image))
        if len(image) > pixels.shape[1]:
            check_limit("values", 3 * pixels.size, str(root), remedy)
            pixels = pixels.repeat(3, axis=1)
        if image.dtype != pixels.dtype:
            pixels, image = widened(pixels), widened(image)
        pixels[row] = image
    return pixels


def widened(pixels: NDArray[Any]) -> NDArray[Any]:
    """Widen to 16 bits. As a share of white, each pixel stays exactly what it was."""
    return pixels * np.uint16(_WIDENED) if pixels.dtype == np.uint8 else pixels


def greyed(image: NDArray[Any]) -> NDArray[Any]:
    return np.rint(np.tensordot(_LUMA, image, 1)).astype(image.dtype)[None]


def decoded(picture: Picture, side: int | None, *, is_input: bool = False) -> NDArray[Any]:
    """Decode to C×H×W in 8 or 16 bits, upright and on white. With `is_input`, limit its size."""
    name, source = picture
    unwarned = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with reading(Path(name), "an image"), unwarned:
        # From memory, as Pillow scrambles a rotated TIFF that it maps from a file.
        content = source if isinstance(source, bytes) else source.read_bytes()
        stored = _opened(name, content)
        if is_input and not side:
            remedy = "Set data.image_size to shrink the images."
            check_limit("pixels in one input", math.prod(stored.size), name, remedy)
        # A camera's MPO file is a JPEG with a preview.
        frames = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
        deep = _deep_levels(stored, content)
        if frames > 1 or stored.mode == "F" or (deep is not None and _is_beyond_16_bits(deep)):
            raise InputError(
                f"{name} has several frames, or pixels that are not whole numbers from 0 to "
                f"{_WHITE:,}. Save it as one image of 8 or 16 bits, or put the arrays in an .npz "
                "file."
            )
        channels = _shallow(stored, side) if deep is None else _deep(deep, side)
    return channels[:1] if (channels == channels[0]).all() else channels


def _opened(name: str, content: bytes) -> Image.Image:
    """Read only the header, and check the size that it states."""
    remedy = "Shrink it, or cut it into tiles."
    try:
        stored = Image.open(io.BytesIO(content))
    except Image.DecompressionBombError:
        check_limit("pixels", 2 * (Image.MAX_IMAGE_PIXELS or 0), name, remedy)
        raise
    check_limit("pixels", math.prod(stored.size), name, remedy)
    return stored


def _is_beyond_16_bits(levels: NDArray[Any]) -> bool:
    return bool(levels.min() < 0 or levels.max() > _WHITE)


def _shallow(stored: Image.Image, side: int | None) -> NDArray[Any]:
    image = ImageOps.exif_transpose(stored)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    # In colour, a grey image would take four times the memory.
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    if side:
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _deep(levels: NDArray[Any], side: int | None) -> NDArray[Any]:
    """Flatten and resize 16-bit levels, which Pillow's own conversions would clip at 255."""
    planes = levels.transpose(2, 0, 1).astype(np.float32)
    if len(planes) in (2, 4):
        opacity = planes[-1] / _WHITE
        planes = planes[:-1] * opacity + _WHITE * (1 - opacity)
    if side:
        size, bilinear = (side, side), Image.Resampling.BILINEAR
        planes = np.stack([np.asarray(Image.fromarray(p).resize(size, bilinear)) for p in planes])
    return np.rint(planes).astype(np.uint16)


def _deep_levels(stored: Any, content: bytes) -> NDArray[Any] | None:
    """Return H×W×C, upright, for an image of more than 8 bits a channel."""
    if stored.mode.startswith("I"):
        # Pillow heeds a TIFF's "white is zero", as X-rays have it, only up to 8 bits.
        is_negative = stored.format == "TIFF" and stored.tag_v2.get(_PHOTOMETRIC) == 0
        levels = np.asarray(ImageOps.exif_transpose(stored))[..., None]
        return _WHITE - levels if is_negative else levels
    arguments = stored.tile[0][3] if stored.tile else None
    layout = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    if layout == "LA;16B":
        return _unpacked_as(content, "RGBA").view(">u2")
    if found := re.fullmatch(r"(RGBA?);16([BLN])", layout):
        # Pillow keeps the high byte of each colour. In the other byte order, that is the low one.
        low = _unpacked_as(content, f"{found[1]};16{'L' if found[2] == 'B' else 'B'}")
        return _unpacked_as(content, layout).astype(np.uint16) << 8 | low
    return None


def _unpacked_as(content: bytes, layout: str) -> NDArray[Any]:
    image: Any = Image.open(io.BytesIO(content))
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in image.tile
    ]
    return np.array(ImageOps.exif_transpose(image))
