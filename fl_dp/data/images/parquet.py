"""Parquet tables whose one feature is a column of images, as Hugging Face writes them."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.compute as pc

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.arrays.npz import targets_of
from fl_dp.data.images.files import image_inputs
from fl_dp.data.images.pixels import Picture
from fl_dp.data.keys import check_roles, folded, listed, not_found, shown
from fl_dp.data.source import Source
from fl_dp.data.tables.columns import Column
from fl_dp.data.tables.labels import named_owners
from fl_dp.data.tables.parquet import is_parquet, parquet_schema, read_parquet
from fl_dp.data.tables.typed import is_image


def is_image_table(path: Path, config: DataConfig) -> bool:
    return image_column(path, config) is not None


def image_column(path: Path, config: DataConfig) -> str | None:
    """The name of the first column of images that `data.ignore` leaves."""
    ignored = set(map(folded, config.ignore))
    fields = parquet_schema(path) if is_parquet(path) else ()
    return next(
        (f.name for f in fields if is_image(f.type) and folded(f.name) not in ignored), None
    )


def pictures_of(path: Path, name: str) -> list[Picture]:
    return _pictures(_named(path, DataConfig())[folded(name)])


def read_image_table(
    paths: Sequence[Path], config: DataConfig, task: str, *, raw: bool = False
) -> Source:
    tables = [_named(path, config) for path in paths]
    train, source = tables[0], f"the columns of {paths[0]}"
    names = [column.name for column in train.values()]
    if config.label is None:
        raise not_found("data.label", None, names, source)
    check_roles(config, names, source)
    image, labels = folded(image_column(paths[0], config) or ""), [*map(folded, config.labels)]
    client, exact = folded(config.client or ""), set(map(folded, config.categorical))
    used = {image, *labels, client, *map(folded, config.ignore)}
    if others := [column.name for key, column in train.items() if key not in used]:
        raise InputError(
            f"{paths[0]} has the images {shown(train[image].name)} and other features: "
            f"{listed(others)}. A model takes one or the other, so drop the rest with data.ignore."
        )
    if lacking := [key for key in (image, *labels) if key not in tables[-1]]:
        raise InputError(f"{paths[-1]} lacks the column {shown(train[lacking[0]].name)}. Add it.")
    sets = [[table[label] for label in labels] for table in tables]
    targets, classes, target_names = targets_of(sets, task, config, labels[0] in exact)
    pictures = [picture for table in tables for picture in _pictures(table[image])]
    inputs, caveats = image_inputs(pictures, config, paths[0], raw)
    owners, owner_names = named_owners([train[client]], client in exact) if client else (None, ())
    return Source(
        inputs,
        targets,
        classes,
        len(targets) - len(train[image]),
        owners,
        caveats,
        target_names,
        owner_names,
    )


def _named(path: Path, config: DataConfig) -> dict[str, Column]:
    return {folded(column.name): column for column in read_parquet(path, config)}


def _pictures(column: Column) -> list[Picture]:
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
