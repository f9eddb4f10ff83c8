"""Reads `data.text` from any table: texts, pairs, chats or words, with any labels or tags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import TOKEN_TASKS, check_roles, folded, listed, not_found, shown
from fl_dp.data.limits import check_limit
from fl_dp.data.raw import as_objects
from fl_dp.data.source import Encoding, Source
from fl_dp.data.splits import Mask
from fl_dp.data.tables.columns import Column, Table, wanted_columns
from fl_dp.data.tables.encoding import warn_of_gaps
from fl_dp.data.tables.files import first_row, is_table, read_table
from fl_dp.data.tables.layouts import lacking
from fl_dp.data.tables.loading import Tables, finished_source, table_sets
from fl_dp.data.tables.text_cells import (
    BadCell,
    as_text,
    as_text_or_chat,
    as_words,
    flattened,
    tagged,
    tags_as_found,
    values_in,
)
from fl_dp.data.text_forms import tags_among

Cells = Literal["text", "chats", "words"]
READERS: dict[Cells, Callable[[Any], Any]] = {
    "text": as_text,
    "chats": as_text_or_chat,
    "words": as_words,
}
_NAMES = {"text": "text", "chats": "text or chats", "words": "text or lists of words"}


@dataclass(frozen=True)
class TextEncoding(Encoding):
    column: str = "text"
    # The training table's, if its first row did not name them.
    unheaded: tuple[str, ...] = ()
    public: bool = True
    kind: Literal["text"] = "text"
    # The other column of a pair that is classified.
    second: str | None = None
    cells: Cells = "text"

    @property
    def columns(self) -> list[str]:
        return [self.column] if self.second is None else [self.column, self.second]

    def as_json(self) -> dict[str, Any]:
        """Checkpoints hold a digest of this, so it has only what it must. A task sets `cells`."""
        unstored = ("cells",) if self.second else ("cells", "second")
        return {key: value for key, value in super().as_json().items() if key not in unstored}

    def inputs(self, path: Path) -> NDArray[Any]:
        if not is_table(path):
            raise InputError(f"The model takes text from a table, and {path} is none. Give it one.")
        config, names = DataConfig(name="file", text=self.columns), self.columns
        if self.unheaded and not (cells := first_row(path, config, names)).count(self.column):
            names = [*self.unheaded] if len(cells) > len(names) else names
            config = replace(config, header=False, columns=names)
        found = wanted_columns(
            read_table(path, config, names, keeps_blank=True), self.columns, "the model"
        )
        columns = [*map(flattened, found.values())]
        warn_of_gaps(columns, [column.missing(exact=True) for column in columns])
        return _rows([_read(READERS[self.cells], column) for column in columns])

    def encode(self, given: Any) -> NDArray[Any]:
        """Take the texts from a DataFrame with the columns, or from a list."""
        if hasattr(given, "columns"):
            names = {folded(str(name)): name for name in given.columns}
            for name in lacking([*names], self.columns):
                raise InputError(
                    f"The DataFrame has no column named {shown(name)}, which the model needs. It "
                    f"has {listed([*map(str, given.columns)])}."
                )
            parts = [given[names[folded(name)]].fillna("") for name in self.columns]
            given = parts[0] if self.second is None else [*zip(*parts, strict=True)]
        given = given.fillna("") if hasattr(given, "fillna") else given
        try:
            if not hasattr(given, "__len__") or isinstance(given, Mapping):
                raise BadCell
            return as_objects([*map(self._one, given)])
        except BadCell:
            what = f"pairs of texts, each as ({', '.join(self.columns)})" if self.second else None
            raise InputError(
                f"The model takes {what or _NAMES[self.cells]}. Give a path, a DataFrame or a list "
                "of those."
            ) from None

    def _one(self, given: Any) -> Any:
        if isinstance(given, Mapping):
            parts = [*map(given.get, self.columns)]
        else:
            parts = [*given] if self.second and isinstance(given, list | tuple) else [given]
        # pandas holds a list as an array.
        parts = [part.tolist() if isinstance(part, np.ndarray) else part for part in parts]
        if len(parts) != len(self.columns) or not all(isinstance(p, str | list) for p in parts):
            raise BadCell
        read = tuple(map(READERS[self.cells], parts))
        return read if self.second else read[0]


def cells_for(task: str) -> Cells:
    return "words" if task == "tagging" else "chats" if task == "language_model" else "text"


def with_roles(config: DataConfig, task: str) -> DataConfig:
    """Check that the columns suit `task`. A target that is named as the label becomes a text."""
    texts, labels = config.texts, config.labels
    if task == "seq2seq":
        if len(texts) + len(labels) != 2:
            raise InputError("task=seq2seq needs two columns, as data.text=[SOURCE,TARGET].")
        return replace(config, text=[*texts, *labels], label=None)
    if task == "language_model" and labels:
        raise InputError(
            "task=language_model predicts the text itself, and has no label. Leave data.label "
            "out, or set task=classification. For completions, set data.text=[PROMPT,COMPLETION]."
        )
    if task not in ("auto", "language_model") and not labels:
        raise InputError(f"task={task} needs data.label beside data.text. Name its column.")
    if task == "tagging" and (texts[1:] or labels[1:]):
        raise InputError("task=tagging needs one column of words, and one of tags as data.label.")
    if config.classes and not labels:
        raise InputError("data.classes needs data.label beside data.text. Name its column.")
    return config


def text_encoding(names: Sequence[str], task: str, unheaded: Sequence[str] = ()) -> TextEncoding:
    """What a model learns to write is none of its inputs."""
    second = names[1] if names[1:] and task not in TOKEN_TASKS else None
    return TextEncoding(names[0], tuple(unheaded), second=second, cells=cells_for(task))


def read_texts(paths: Sequence[Path], config: DataConfig, task: str) -> Source:
    config, sets = with_roles(config, task), table_sets(paths)
    files = [(file, sites is sets[0]) for sites in sets for file in sites.values()]
    found, names, levels = zip(*(_columns(f, config, training=t) for f, t in files), strict=True)
    whole = Tables([*found], len(sets[0]))
    tables = whole.without_gaps(config, [*map(folded, config.texts)], partial(_gaps, config, task))
    classes: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    targets = np.empty((sum(tables.sizes), 0), np.int64)
    if task == "tagging":
        examples, classes = _tagged(tables, config, config.class_names or levels[0])
    else:
        read = partial(_read, READERS[cells_for(task)])
        examples = _rows([[v for part in tables[n] for v in read(part)] for n in config.texts])
        if config.labels:
            _refuse_lists([part for name in config.labels for part in tables[name]])
            targets, classes, target_names = tables.targets(config, task)
    spelled = [tables[name][0].name for name in config.texts]
    encoding = text_encoding(spelled, task, () if config.header else names[0])
    source = Source(
        lambda rows, fitted: (examples[rows], encoding),
        targets,
        classes,
        tables.test_size,
        target_names=target_names,
        public_targets=task == "tagging" and bool(levels[0]),
        is_irregular=any(c.is_irregular for own in found[: len(sets[0])] for c in own.values()),
    )
    return finished_source(source, whole, tables, config, sets)


def _columns(
    file: Path, config: DataConfig, *, training: bool
) -> tuple[Table, tuple[str, ...], tuple[str, ...]]:
    """Read the columns that have a role, the names of all, and any that the file gives to tags."""
    columns = read_table(file, config, config.texts if config.header else [])
    names, source = [column.name for column in columns], f"the columns of {file}"
    for name in lacking(names, config.texts):
        raise not_found("data.text", name, names, source)
    if training:
        check_roles(config, names, source)
    client = [name for name in names if config.client and folded(name) == folded(config.client)]
    person = [name for name in names if config.person and folded(name) == folded(config.person)]
    wanted = [*config.texts, *config.labels, *client[:1], *person[:1], *config.groups]
    table = wanted_columns(columns, wanted, "the run")
    levels = table[folded(config.labels[0])].levels if config.labels else ()
    own = {key: flattened(table[key]) for key in map(folded, (*config.texts, *config.labels))}
    return table | own, tuple(names), levels


def _gaps(config: DataConfig, task: str, column: Column) -> Mask:
    """Find the missing cells. A text is missing only if empty: people do write NA and ?."""
    key = folded(column.name)
    if key not in map(folded, config.texts):
        exact = [*config.categorical, *(config.labels if task == "tagging" else ())]
        return column.missing(key in map(folded, exact))
    if (empty := column.missing(exact=True)).any() and config.missing == "refuse":
        raise column.refusal(
            empty,
            "is no text. Set data.missing=drop to leave such rows out, or data.missing=impute to "
            "keep them empty.",
        )
    return empty


def _read(read: Callable[..., Any], column: Column, *beside: Sequence[Any]) -> list[Any]:
    """Call `read` on each cell, after its row's values of any lists `beside` it."""
    found = []
    for row, cells in enumerate(zip(*beside, values_in(column), strict=True)):
        try:
            found.append(read(*cells))
        except BadCell as problem:
            raise column.refusal(np.arange(row + 1) == row, str(problem)) from None
    return found


def _rows(columns: Sequence[Sequence[Any]]) -> NDArray[Any]:
    return as_objects([*zip(*columns, strict=True)] if columns[1:] else columns[0])


def _tagged(
    tables: Tables, config: DataConfig, classes: tuple[str, ...]
) -> tuple[NDArray[Any], tuple[str, ...]]:
    words, tags = tables[config.texts[0]], tables[config.labels[0]]
    if not classes:
        rows = (row for part in tags[: tables.training] for row in _read(as_words, part))
        classes = tags_among(tags_as_found({tag for row in rows for tag in row}))
        check_limit("classes", len(classes), str(config.path), "Check data.label.")
    read = partial(tagged, classes=classes)
    parts = (_read(read, t, _read(as_words, w)) for w, t in zip(words, tags, strict=True))
    return as_objects([row for part in parts for row in part]), classes


def _refuse_lists(labels: Sequence[Column]) -> None:
    for column in (column for column in labels if column.is_json):
        raise column.refusal(
            np.array([isinstance(value, list | dict) for value in values_in(column)]),
            "is more than one label. If each word has one, set task=tagging.",
        )
