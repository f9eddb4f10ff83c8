"""`data=huggingface`: a set from the hub or from a folder, through the `datasets` library.

Its splits go through Parquet, so every key means what it does for a file.
"""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from fl_dp.atomic import expanded
from fl_dp.config.schema import DataConfig
from fl_dp.data.examples import Data
from fl_dp.data.files import load_file
from fl_dp.data.keys import folded, listed
from fl_dp.errors import InputError
from fl_dp.pretrained.libraries import library, loading

_HELD_OUT = ("test", "validation")


def load_hub_set(config: DataConfig, task: str, *, pictures: bool) -> Data:
    if not config.path:
        raise InputError("data=huggingface needs data.path: a set's name on the hub, or a folder.")
    splits = _splits(config.path, config.subset)
    if "train" not in splits and len(splits) > 1:
        raise InputError(
            f"{config.path} has the splits {listed([*splits])}, and none is named train. Save the "
            "one for training alone, or rename it."
        )
    training = "train" if "train" in splits else next(iter(splits))
    tests = splits if config.test_path is None else _splits(config.test_path, config.subset)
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
        data = load_file(as_file, task, pictures=pictures)
    return replace(data, unread={k: why for k, why in data.unread.items() if k != "data.subset"})


def _splits(name: str, subset: str | None) -> dict[str, Any]:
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
    """The hub marks labels that it keeps secret, as in GLUE's test sets, with -1."""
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
    """Errors and warnings name the set and its split, and not a file that is gone."""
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
