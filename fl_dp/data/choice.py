"""Loads the data that a config names: chooses the reader, and splits the rows that it finds."""

import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from fl_dp.base.atomic import expanded
from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import library, loading
from fl_dp.base.notes import Note
from fl_dp.data.array_files import is_leaf
from fl_dp.data.arrays import read_arrays, read_leaf
from fl_dp.data.examples import Data, Examples, Unprepared
from fl_dp.data.images.files import image_column
from fl_dp.data.images.loading import read_image_table, read_images
from fl_dp.data.images.public import load_public
from fl_dp.data.keys import (
    COLUMN_TASKS,
    TOKEN_TASKS,
    SurveyedConfig,
    check_survival,
    folded,
    listed,
    refuse_column_task,
    unread_keys,
    without,
)
from fl_dp.data.raw import as_pictures, as_records
from fl_dp.data.source import Source
from fl_dp.data.splits import (
    Rows,
    Slots,
    Split,
    Units,
    check_sides,
    held_out_name,
    places_among,
    rows_by_name,
    split,
)
from fl_dp.data.tables.encoding import publicly_scaled, scale_of
from fl_dp.data.tables.files import holds_tables, is_table, table_suffixes
from fl_dp.data.tables.labels import (
    TARGET_SCALING_CAVEAT,
    Scale,
    standardised,
    time_scale,
    warn_of_constants,
)
from fl_dp.data.tables.loading import read_tables
from fl_dp.data.tables.texts import read_texts

_TABLE, _ARCHIVE, _IMAGES = "a table", "an .npz archive", "a folder of images"
_LEAF, _IMAGE_TABLE, _TEXT = "LEAF's JSON", "a table of images", "a table of text"
_FOR_EVERY_FILE = ("path", "test_path", "split", "test_fraction")
# The other keys that each kind heeds.
_KEYS = {
    _TABLE: (
        *("label", "client", "ignore", "categorical", "decimal"),
        *("header", "columns", "schema", "groups", "missing", "classes"),
        *("person", "person_sites", "time"),
    ),
    _ARCHIVE: ("label", "client", "ignore", "classes"),
    _IMAGES: ("classes", "image_size", "channels"),
    _IMAGE_TABLE: ("label", "client", "ignore", "categorical", "classes", "image_size", "channels"),
    _LEAF: ("classes",),
    _TEXT: (
        *("text", "max_length", "label", "client", "ignore", "categorical", "decimal"),
        *("header", "columns", "groups", "classes", "missing", "person", "person_sites"),
    ),
}
_READERS = {
    _TABLE: read_tables,
    _ARCHIVE: read_arrays,
    _LEAF: read_leaf,
    _TEXT: read_texts,
}
_LABEL_CAVEAT = Note("found_labels")
_CLIENT_CAVEAT = Note("found_clients")
# Each is evaluated apart, and has a row in the result.
_MOST_SCORED_CLIENTS = 1000
_HELD_OUT = ("test", "validation")


def load_data(
    config: DataConfig, task: str = "auto", *, pictures: bool = False, unprepared: bool = False
) -> Data:
    """Load the data that `config` names. Its tensors may be shared: do not change them in place.

    With `pictures`, it is images, which are left for a pretrained model's own preprocessing.
    Preparation is exact. With `unprepared`, the result keeps what a private one needs.
    """
    config = replace(config, normalize=False) if pictures else config
    config = SurveyedConfig(**vars(config)) if unprepared else config
    if config.name == "file":
        data = _load_file(config, task, pictures=pictures)
    elif config.name == "huggingface":
        data = _load_hub_set(config, task, pictures=pictures)
    else:
        unread = unread_keys(config, (), f"data={config.name}")
        refuse_column_task(task, f"data={config.name}")
        data = load_public(without(config, unread))
    data = data if unprepared and not pictures else replace(data, unprepared=None)
    return as_pictures(data, config.path or config.name) if pictures else data


def _load_file(config: DataConfig, task: str, *, pictures: bool) -> Data:
    """Read the user's files, split their rows, and encode both sides."""
    if not (name := config.path):
        raise InputError(
            "data=file needs data.path: a table, an .npz file, or a folder of tables or images."
        )
    try:
        kind = _kind(expanded(name), "data.path", config)
        unread = _unread(config, kind)
        config = without(config, unread)
        source = _read(config, name, kind, task, pictures)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or config.path}: {error.strerror}. Check data.path and "
            "data.test_path, and the permissions."
        ) from None
    size, has_test = len(source.targets), source.test_size > 0
    if source.classes and not (config.schema or config.classes):
        _check_classes(source, size - source.test_size, name)
    slots = persons = held_persons = None
    if source.persons is None:
        cut, slots = _split(source, config, name)
    else:
        cut, persons, held_persons = source.persons.split(
            source.owner_names, config, has_test=has_test, source=name
        )
    train, caveats = cut.train, [*cut.caveats]
    held_out = np.arange(size - source.test_size, size) if cut.held_out is None else cut.held_out
    rows = np.concatenate([train, held_out])
    with np.errstate(over="ignore", invalid="ignore"):
        inputs, encoding = source.inputs(rows, len(train))
    is_raw = inputs.dtype == object
    if not is_raw and not np.isfinite([inputs.min(), inputs.max()]).all():
        raise InputError(f"{config.path} has inputs too large for float32. Rescale them.")
    targets, scale = _targets(source, rows, len(train), config, task)
    if (source.classes or scale) and not (source.public_targets or config.classes):
        caveats.insert(0, TARGET_SCALING_CAVEAT if scale else _LABEL_CAVEAT)
    if source.owners is not None and not source.by_site:
        caveats.append(_CLIENT_CAVEAT)
    if (config.keeps_rows_apart or config.texts) and source.is_irregular:
        caveats.append(Note("found_form"))
    owners, names, sites = _clients(source, cut, held_out, config)
    has_own = source.test_owners is not None if cut.held_out is None else config.split == "rows"
    is_scored = len(names) <= _MOST_SCORED_CLIENTS
    labels = torch.from_numpy(targets)
    training, scored = (
        as_records([*inputs[part]], labels[part])
        if is_raw
        else Examples(torch.from_numpy(inputs[part]), labels[part])
        for part in (slice(len(train)), slice(len(train), None))
    )
    return Data(
        training,
        scored,
        source.classes,
        held_out_name(config, has_test=has_test),
        owners,
        (*source.caveats, *caveats),
        target_names=source.target_names,
        target_scale=scale,
        labels=labels[: len(train)] if is_raw and labels.numel() else None,
        owner_names=names,
        held_out_clients=rows_by_name(sites, names) if sites is not None and is_scored else {},
        held_out_sites=sites if has_own else None,
        held_out_owners=None
        if source.owners is None or cut.held_out is None
        else source.owners[cut.held_out],
        held_out_groups={
            column: rows_by_name(codes[held_out], values)
            for column, (codes, values) in source.groups.items()
        },
        encoding=encoding,
        slots=slots,
        unread=unread,
        unprepared=None if source.features is None else Unprepared(source, rows, config),
        namesakes=None if config.stratify else _namesakes(source.row_names, train),
        persons=persons,
        held_out_persons=source.test_persons if cut.held_out is None else held_persons,
        repeated_id=source.repeated_id,
    )


def _kind(path: Path, key: str, config: DataConfig) -> str:
    """Tell which kind of source `path` is, which chooses its reader."""
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"{key}={path}: there is no such file or folder. Check the path.")
    if config.text is not None and (is_table(path) or (path.is_dir() and holds_tables(path))):
        return _TEXT
    if is_table(path):
        return _IMAGE_TABLE if image_column(path, config) else _TABLE
    if is_leaf(path):
        return _LEAF
    if path.is_dir():
        # Folders of images may have a table of notes beside them.
        has_folders = any(entry.is_dir() for entry in path.glob("[!.]*"))
        wants_tables = config.label is not None or config.schema is not None
        # Any two of these signs settle it.
        return _TABLE if holds_tables(path) + wants_tables + (not has_folders) >= 2 else _IMAGES
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"{key}={path} is of an unknown type. Save it as one of "
            f"{', '.join(table_suffixes())} or .npz."
        )
    return _ARCHIVE


def _unread(config: DataConfig, kind: str) -> dict[str, str]:
    if kind == _TABLE and config.classes and config.schema:
        raise InputError("data.classes does not apply beside data.schema. List them there.")
    unread = unread_keys(config, (*_FOR_EVERY_FILE, *_KEYS[kind]), kind)
    # Under data=huggingface it is the set that says whether it has one.
    return unread | ({"data.test_fraction": "there is a test set."} if config.test_path else {})


def _read(config: DataConfig, name: str, kind: str, task: str, pictures: bool) -> Source:
    paths = [expanded(name)]
    if config.test_path is not None:
        paths.append(expanded(config.test_path))
        if _kind(paths[1], "data.test_path", config) != kind:
            raise InputError(f"data.path is {kind}, so data.test_path must be {kind} too.")
        if paths[0].samefile(paths[1]):
            raise InputError(
                "data.test_path is the same as data.path, so scores would be on training "
                "examples. Leave it out, and a test split is held back."
            )
    if task in TOKEN_TASKS and kind != _TEXT:
        raise InputError(f"task={task} needs a table, and data.text to name its text.")
    check_survival(config, task, is_table=kind == _TABLE)
    if kind == _IMAGES:
        refuse_column_task(task, kind)
        return read_images(paths, config, raw=pictures)
    if config.labels[1:] and task not in (*COLUMN_TASKS, *TOKEN_TASKS):
        raise InputError(
            f"data.label names {len(config.labels)} targets, and an example has only one class. "
            "Set task=multilabel if each is a yes or a no, or task=regression if they are "
            "quantities."
        )
    if kind == _IMAGE_TABLE:
        return read_image_table(paths, config, task, raw=pictures)
    return _READERS[kind](paths, config, task)


def _split(source: Source, config: DataConfig, name: str) -> tuple[Split, Slots | None]:
    """Split the rows of `data.path`, and return the slots of the training rows too."""
    size = len(source.targets) - source.test_size
    strata = source.targets[:size] if source.has_one_class_each else np.zeros(size, dtype=np.int64)
    slots, has_test = source.slots, source.test_size > 0
    units = Units(size, source.owners, source.owner_names, source.by_site, source.row_names)
    if slots is None:
        return split(units, strata, config, has_test=has_test, source=name), None
    units = replace(units, size=len(slots), owners=slots.owners)
    cut = split(units, strata, config, has_test=has_test, source=name)
    train, held_out = slots.rows(cut.train), None
    if cut.held_out is not None:
        held_out = slots.rows(cut.held_out)
        check_sides(train, held_out, config, name)
    owners = None if slots.owners is None else np.searchsorted(cut.clients, slots.owners[cut.train])
    return replace(cut, train=train, held_out=held_out), Slots(slots.filled[cut.train], owners)


def _check_classes(source: Source, size: int, name: str) -> None:
    if len(source.classes) < 2:
        raise InputError(
            f"{name} has only the class {listed(source.classes)}. Check data.label, or add "
            "examples of another class."
        )
    counts = np.bincount(source.targets[:size].ravel())
    if lone := [source.classes[index] for index in np.flatnonzero(counts == 1)]:
        warnings.warn(
            f"{name} has only one example of {listed(lone)}. Check for a mistyped label or a row "
            "of totals.",
            stacklevel=1,
        )


def _targets(
    source: Source, rows: Rows, fitted: int, config: DataConfig, task: str
) -> tuple[NDArray[Any], Scale]:
    """Return the targets of `rows`, scaled by the schema or by the first `fitted` of them."""
    targets = source.targets[rows]
    if task not in COLUMN_TASKS:
        return targets, ()
    warn_of_constants(targets[:fitted], source.target_names, str(config.path))
    scale: Scale = ()
    if task == "survival":
        longest = source.target_ranges[0].high if source.target_ranges else None
        scale = time_scale(longest or 2 * float(targets[:fitted, 0].mean()) or 1.0)
        targets = targets / np.transpose(scale)[1]
    elif source.target_ranges:
        targets = publicly_scaled(targets, source.target_ranges, fitted, config.normalize)
        scale = scale_of(source.target_ranges) if config.normalize else ()
    elif task == "regression" and config.normalize:
        targets, scale = standardised(targets, fitted)
    if np.abs(targets).max() > np.finfo(np.float32).max:
        raise InputError(f"{config.path} has held-out targets too large for float32. Correct them.")
    return targets.astype(np.float32), scale


def _clients(
    source: Source, cut: Split, held_out: Rows, config: DataConfig
) -> tuple[Rows | None, tuple[str, ...], Rows | None]:
    """Return each training row's client, the clients' names, and each held-out row's client."""
    if source.owners is None:
        return None, (), None
    # Under data.stratify, a client that is left no rows takes no part.
    taking_part = np.unique(source.owners[cut.train]) if config.stratify else cut.clients
    owners = np.searchsorted(taking_part, source.owners[cut.train])
    names = tuple(source.owner_names[owner] for owner in taking_part)
    tested = np.full(source.test_size, -1) if source.test_owners is None else source.test_owners
    held = np.concatenate([source.owners, tested])[held_out]
    return owners, names, places_among(held, taking_part)


def _namesakes(names: Sequence[str], train: Rows) -> Rows | None:
    """Number the training images so that files of one name share a number, if any do."""
    if len(set(names)) == len(names):
        return None
    return np.unique(np.array(names)[train], return_inverse=True)[1]


def _load_hub_set(config: DataConfig, task: str, *, pictures: bool) -> Data:
    """Load a Hugging Face set through Parquet, so that keys mean what they do for a file."""
    if not config.path:
        raise InputError("data=huggingface needs data.path: a set's name on the hub, or a folder.")
    splits = _hub_splits(config.path, config.subset)
    if "train" not in splits and len(splits) > 1:
        raise InputError(
            f"{config.path} has the splits {listed([*splits])}, and none is named train. Save the "
            "one for training alone, or rename it."
        )
    training = "train" if "train" in splits else next(iter(splits))
    tests = splits if config.test_path is None else _hub_splits(config.test_path, config.subset)
    names = [name for name in _HELD_OUT if name in tests and tests[name] is not splits[training]]
    names = [name for name in names if _has_labels(tests[name], config)]
    if config.test_path is not None and not names:
        if len(tests) > 1:
            raise InputError(f"{config.test_path} has no labelled split named test or validation.")
        names = [*tests]
    with tempfile.TemporaryDirectory() as folder, _named_as_given(folder, config):
        path = _saved(splits[training], Path(folder, "path", f"{training}.parquet"))
        test = (
            _saved(tests[names[0]], Path(folder, "test", f"{names[0]}.parquet")) if names else None
        )
        as_file = replace(config, name="file", path=path, test_path=test, subset=None)
        data = _load_file(as_file, task, pictures=pictures)
    return replace(data, unread={k: why for k, why in data.unread.items() if k != "data.subset"})


def _hub_splits(name: str, subset: str | None) -> dict[str, Any]:
    datasets, folder = library("datasets"), expanded(name)
    if folder.is_file():
        raise InputError(f"{name} is a file. Read it with data=file.")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name}: there is no such folder. Check the path.")
    remedy = "Give the name of a set on the hub or a folder, and data.subset if it has several."
    with loading(f"the data set {name}", remedy), _without_bars(datasets):
        if any((folder / file).is_file() for file in ("dataset_dict.json", "state.json")):
            found = datasets.load_from_disk(str(folder))
        else:
            found = datasets.load_dataset(str(folder) if folder.is_dir() else name, subset)
    return dict(found) if isinstance(found, dict) else {"train": found}


def _has_labels(split: Any, config: DataConfig) -> bool:
    """Tell whether labels are given. The hub marks secret ones, as GLUE's, with -1."""
    columns = [name for name in split.column_names if folded(name) in map(folded, config.labels)]
    return not any({*split.data[name].slice(0, 100).to_pylist()} <= {-1, None} for name in columns)


def _saved(split: Any, path: Path) -> str:
    path.parent.mkdir()
    # An image may be there only as the path of its file.
    pq.write_table(
        library("datasets.table").embed_table_storage(split.with_format("arrow")[:]), path
    )
    return str(path)


@contextmanager
def _without_bars(datasets: Any) -> Iterator[None]:
    shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()


@contextmanager
def _named_as_given(folder: str, config: DataConfig) -> Iterator[None]:
    """Have errors and warnings name the set and its split, and not a temporary file."""
    sources = {"path": config.path, "test": config.test_path or config.path}

    def renamed(message: object) -> str:
        pattern = rf"{re.escape(folder)}/(path|test)/([^/]*?)\.parquet"
        return re.sub(pattern, lambda found: f"{sources[found[1]]} ({found[2]})", str(message))

    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    except InputError as error:
        raise InputError(renamed(error)) from None
    for warning in caught:
        warnings.warn(renamed(warning.message), warning.category, stacklevel=1)
