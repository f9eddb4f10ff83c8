"""`data.text`: a column of text in any table, with a label for each row or with none."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig, Section, validated
from fl_dp.base.errors import InputError
from fl_dp.data.arrays.npz import targets_of
from fl_dp.data.keys import check_roles, folded, listed, not_found, shown
from fl_dp.data.raw import as_objects, tidy_text
from fl_dp.data.source import Source
from fl_dp.data.tables.columns import Column, Table, wanted_columns
from fl_dp.data.tables.files import first_row, is_table, read_table
from fl_dp.data.tables.rows import (
    Mask,
    Tables,
    absent,
    finished_source,
    kept_rows,
    table_sets,
    warn_of_gaps,
)


@dataclass(frozen=True)
class TextEncoding(Section):
    column: str = "text"
    # The training table's, if its first row did not name them.
    unheaded: tuple[str, ...] = ()
    public: bool = True
    kind: Literal["text"] = "text"

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "TextEncoding":
        return validated(cls, stored, "encoding.")

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"unheaded": list(self.unheaded)}

    def inputs(self, path: Path) -> NDArray[Any]:
        if not is_table(path):
            raise InputError(f"The model takes text from a table, and {path} is none. Give it one.")
        config, names = DataConfig(name="file", text=self.column), [self.column]
        if self.unheaded and not (cells := first_row(path, config, names)).count(self.column):
            names = [*self.unheaded] if len(cells) > 1 else names
            config = replace(config, header=False, columns=names)
        columns = read_table(path, config, names, keeps_blank=True)
        (column,) = wanted_columns(columns, [self.column], "the model").values()
        warn_of_gaps([column], [absent(_plain(column), exact=True)])
        return as_objects(_texts(column))

    def encode(self, given: Any) -> NDArray[Any]:
        """From a DataFrame with the column, or from a list of texts."""
        if hasattr(given, "columns"):
            names = {folded(str(name)): name for name in given.columns}
            if folded(self.column) not in names:
                raise InputError(
                    f"The DataFrame has no column named {shown(self.column)}, which the model "
                    f"needs. It has {listed([*map(str, given.columns)])}."
                )
            given = given[names[folded(self.column)]]
        texts = given.fillna("") if hasattr(given, "fillna") else given
        if not hasattr(texts, "__len__") or not all(isinstance(text, str) for text in texts):
            raise InputError("The model takes text. Give a path, a DataFrame or a list of texts.")
        return as_objects([*map(tidy_text, texts)])


def read_texts(paths: Sequence[Path], config: DataConfig, task: str) -> Source:
    assert config.text is not None
    if task == "language_model" and config.labels:
        raise InputError(
            "task=language_model predicts the text itself, and has no label. Leave data.label "
            "out, or set task=classification."
        )
    if task not in ("auto", "language_model") and not config.labels:
        raise InputError(f"task={task} needs data.label beside data.text. Name its column.")
    if config.classes and not config.labels:
        raise InputError("data.classes needs data.label beside data.text. Name its column.")
    sets = table_sets(paths)
    read = [
        _columns(file, config, training=sites is sets[0])
        for sites in sets
        for file in sites.values()
    ]
    whole = Tables([table for table, _ in read], len(sets[0]))
    tables = whole.only([_kept(t, config, n < whole.training) for n, t in enumerate(whole.tables)])
    texts = as_objects([text for column in tables[config.text] for text in _texts(column)])
    targets, classes, target_names = _targets(tables, config, task, len(texts))
    encoding = TextEncoding(tables[config.text][0].name, () if config.header else read[0][1])
    source = Source(
        lambda rows, fitted: (texts[rows], encoding),
        targets,
        classes,
        tables.test_size,
        target_names=target_names,
    )
    return finished_source(source, whole, tables, config, sets)


def _columns(file: Path, config: DataConfig, *, training: bool) -> tuple[Table, tuple[str, ...]]:
    """Those that have a role, and the names of all. Any others play no part."""
    assert config.text is not None
    columns = read_table(file, config, [config.text] if config.header else [])
    names, source = [column.name for column in columns], f"the columns of {file}"
    if folded(config.text) not in map(folded, names):
        raise not_found("data.text", config.text, names, source)
    if training:
        check_roles(config, names, source)
    client = [name for name in names if config.client and folded(name) == folded(config.client)]
    wanted = [config.text, *config.labels, *client[:1], *config.groups]
    return wanted_columns(columns, wanted, "the run"), tuple(names)


def _kept(table: Table, config: DataConfig, training: bool) -> Mask:
    """A text is missing only if it is empty: NA and ? are things that people write."""
    exact, text = set(map(folded, config.categorical)), folded(config.text or "")
    essential = [
        *map(folded, [*config.labels, *([config.client] if config.client and training else [])])
    ]
    gaps = {key: absent(table[key], key in exact) for key in essential}
    empty = absent(_plain(table[text]), exact=True)
    if config.missing == "refuse" and empty.any():
        raise table[text].refusal(
            empty,
            "is no text. Set data.missing=drop to leave such rows out, or data.missing=impute to "
            "keep them empty.",
        )
    return kept_rows(table, gaps | {text: empty}, essential, config.missing)


def _targets(
    tables: Tables, config: DataConfig, task: str, rows: int
) -> tuple[NDArray[Any], tuple[str, ...], tuple[str, ...]]:
    if not config.labels:
        return np.empty((rows, 0), np.int64), (), ()
    sets = list(zip(*(tables[label] for label in config.labels), strict=True))
    exact = folded(config.labels[0]) in map(folded, config.categorical)
    return targets_of(sets, task, config, exact, tables.training)


def _texts(column: Column) -> list[str]:
    return [*map(tidy_text, _plain(column).text().to_pylist())]


def _plain(column: Column) -> Column:
    if pa.types.is_nested(column.cells.type):
        raise InputError(
            f"{column.path}, column {shown(column.name)}, holds {column.cells.type}, and no plain "
            "text. Join each row's parts into one text."
        )
    return column
