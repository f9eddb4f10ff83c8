"""Folders of images, with a folder for each class."""

import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.arrays.encoding import ImageEncoding
from fl_dp.data.images.pixels import IMAGE_SUFFIXES, Picture, class_order, image_files, stacked
from fl_dp.data.keys import folded
from fl_dp.data.limits import check_limit
from fl_dp.data.raw import PictureEncoding
from fl_dp.data.source import SCALING_CAVEAT, Inputs, Source, entries

_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def read_images(paths: Sequence[Path], config: DataConfig, *, raw: bool = False) -> Source:
    roots = [_class_folders(path) for path in paths]
    classes = config.class_names or tuple(
        unicodedata.normalize("NFC", roots[0][key].name)
        for key in sorted(roots[0], key=class_order)
    )
    keys = [*map(folded, classes)]
    if len(set(keys)) < len(keys):
        raise InputError("Two names in data.classes would be those of one folder. Give each once.")
    for root in roots:
        if unseen := sorted(root.keys() - keys):
            lister = "data.classes" if config.classes else paths[0]
            raise InputError(
                f"{root[unseen[0]]} is a class that {lister} lacks. Add it there, or rename or "
                "remove it."
            )
    parts = [_examples(root, keys) for root in roots]
    if not config.stratify:
        # Folder by folder, one label would shift the rows of others.
        parts[0].sort(key=lambda example: example[0])
    names, targets, files = zip(*(example for part in parts for example in part), strict=True)
    names = names[: len(parts[0])]
    inputs, caveats = image_inputs([(str(file), file) for file in files], config, paths[0], raw)
    if config.stratify:
        caveats += (Note("ordered_by_class"),)
    return Source(
        inputs,
        np.array(targets, dtype=np.int64),
        classes,
        len(files) - len(parts[0]),
        caveats=caveats,
        row_names=names,
    )


def _examples(folders: dict[str, Path], keys: Sequence[str]) -> list[tuple[str, int, Path]]:
    """Each image's name within its class's folder, its class and its file."""
    return [
        (unicodedata.normalize("NFC", file.relative_to(folders[key]).as_posix()), label, file)
        for label, key in enumerate(keys)
        if key in folders
        for file in image_files(folders[key])
    ]


def image_inputs(
    pictures: Sequence[Picture], config: DataConfig, root: Path, raw: bool
) -> tuple[Inputs, tuple[Note, ...]]:
    """With their caveats. `raw` ones are left for a pretrained model's own preprocessing."""
    if raw and config.channels:
        raise InputError("A pretrained model chooses its own channels. Leave data.channels out.")
    if raw:
        return partial(PictureEncoding(config.image_size).fit, pictures), ()
    pixels = stacked(pictures, config.image_size, root, config.channels)
    taken = "number of channels" if config.image_size else "size and number of channels"
    return partial(ImageEncoding(side=config.image_size).fit, pixels, config), (
        *[SCALING_CAVEAT] * config.normalize,
        *[Note("image_form", taken=taken)] * (config.channels is None),
    )


def _class_folders(root: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for entry in entries(root):
        if entry.is_dir():
            if (twin := folders.setdefault(folded(entry.name), entry)) != entry:
                raise InputError(f"{twin} and {entry} name one class. Merge them, or rename one.")
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            raise InputError(f"{entry} has no class. Put each image in its class's folder.")
    if not folders:
        raise InputError(
            f"{root} has no folders. Give it a folder of images for each class, or name a file."
        )
    if folders.keys() <= _SPLIT_NAMES:
        raise InputError(
            f"The folders in {root} are splits, not classes. Set data.path to the training "
            "folder, and data.test_path to the test folder."
        )
    check_limit("classes", len(folders), str(root), "Give it one folder for each class.")
    return folders
