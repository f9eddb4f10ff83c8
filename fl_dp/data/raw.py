"""Keeps text and pictures as they are, for a pretrained model's own preparation."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from fl_dp.base.errors import InputError
from fl_dp.data.array_files import is_array_file, saved_inputs
from fl_dp.data.arrays import ArrayEncoding, ImageEncoding, arranged
from fl_dp.data.examples import AnyExamples, Data, Examples, Records
from fl_dp.data.images.files import Picture, decoded, images_in
from fl_dp.data.source import Encoding
from fl_dp.data.splits import Rows


@dataclass(frozen=True)
class PictureEncoding(Encoding):
    """Leaves each image as the bytes of its file, or as its pixels."""

    side: Annotated[int, Field(ge=1, le=4096)] | None = None
    public: bool = True
    kind: Literal["pictures"] = "pictures"

    def fit(
        self, pictures: Sequence[Picture], rows: Rows, fitted: int
    ) -> tuple[NDArray[Any], "PictureEncoding"]:
        return as_objects([_content(pictures[row]) for row in rows.tolist()]), self

    def inputs(self, path: Path) -> NDArray[Any]:
        if is_array_file(path):
            return self.encode(saved_inputs(path, "x"))
        return as_objects([*map(_content, images_in(path))])

    def names(self, path: Path) -> list[str] | None:
        return ImageEncoding().names(path)

    def encode(self, images: Any) -> NDArray[Any]:
        if isinstance(images, list | tuple) and all(isinstance(i, Image.Image) for i in images):
            return as_objects(images)
        pixels = images.numpy(force=True) if isinstance(images, Tensor) else np.asarray(images)
        if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4):
            raise InputError(
                f"These images are {pixels.dtype} of shape {pixels.shape}. Give uint8 pixels with "
                "an image along the first dimension, or a list of Pillow's images."
            )
        return as_objects([*arranged(pixels)])


def as_objects(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def as_records(inputs: Sequence[Any], targets: Tensor) -> Records:
    """Pair the inputs with their targets, or leave them alone if `targets` has no column."""
    return Records.of([*zip(inputs, targets, strict=True)] if targets.numel() else [*inputs])


def tidy_text(text: str) -> str:
    """Remove what differs between ways of saving one text: line ends, Unicode form, margins."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n")).strip()


def as_pictures(data: Data, source: str | os.PathLike[str]) -> Data:
    """Turn `data` that was read as shares of white back into pixels."""
    if isinstance(data.encoding, PictureEncoding):
        return data
    if not isinstance(data.encoding, ArrayEncoding) or data.encoding.dtype != "pixels":
        raise InputError(
            f"This model classifies images, and {source} holds none. Give it a folder of images, "
            "a Parquet table of them, or an .npz file of uint8 pixels."
        )

    def pictures(examples: AnyExamples) -> Records:
        assert isinstance(examples, Examples)
        pixels = (examples.inputs * 255).round_().to(torch.uint8)
        return as_records([*pixels], examples.targets)

    return replace(
        data,
        train=pictures(data.train),
        held_out=pictures(data.held_out),
        labels=data.known_labels,
        encoding=PictureEncoding(),
    )


def rgb_image(given: Image.Image | Tensor, side: int | None = None) -> Image.Image:
    """Make an RGB image of one of Pillow's, of a file's bytes in one dimension, or of pixels."""
    if isinstance(given, Image.Image):
        return given.convert("RGB")
    values = given.numpy()
    if values.dtype != np.uint8 or not 1 <= values.ndim <= 3:
        raise InputError(f"An image is {values.dtype} of shape {values.shape}. Give uint8 pixels.")
    if values.ndim == 1:
        planes = decoded(("An image", values.tobytes()), side)
        planes = planes if planes.dtype == np.uint8 else (planes >> 8).astype(np.uint8)
    else:
        planes = arranged(values[None])[0]
    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    return Image.fromarray(pixels).convert("RGB")


def _content(picture: Picture) -> NDArray[np.uint8]:
    """Return an image's file, which is far smaller than its pixels, once it proves readable."""
    decoded(picture, 1)
    source = picture[1]
    return np.frombuffer(source if isinstance(source, bytes) else source.read_bytes(), np.uint8)
