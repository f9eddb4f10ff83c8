"""How a table's rows become inputs and targets, in training and for new rows."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from fl_dp.base.config.schema import DataConfig, Section
from fl_dp.base.errors import InputError
from fl_dp.data.keys import COLUMN_TASKS, folded, listed, not_found, shown
from fl_dp.data.tables.columns import Column, lacking_columns, wanted_columns
from fl_dp.data.tables.fields import (
    MISSING,
    UNLISTED,
    Choice,
    Field,
    codes_of,
    encoded,
    numbers_or_gaps,
    public_field,
)
from fl_dp.data.tables.files import first_row, is_table, read_table
from fl_dp.data.tables.grids import is_number
from fl_dp.data.tables.json_records import arrow_cells
from fl_dp.data.tables.labels import Scale, yes_or_no
from fl_dp.data.tables.rows import warn_of_gaps
from fl_dp.data.tables.schema import Listed, Range, Schema
from fl_dp.data.tables.typed import typed_columns


@dataclass(frozen=True)
class PublicTable:
    schema: Schema
    fields: tuple[Field, ...]
    labels: dict[str, Range | Listed]
    # "classification", or one of COLUMN_TASKS.
    task: str
    normalize: bool

    @classmethod
    def of(
        cls,
        schema: Schema,
        labels: Sequence[str] = (),
        task: str = "auto",
        *,
        unused: Sequence[str] = (),
        normalize: bool = True,
    ) -> "PublicTable":
        """Without `labels`, they are the columns that have classes. `unused` are no features."""
        names = {folded(name): name for name in schema.columns}
        source = f"the columns of the schema {schema.path}"
        if not (labels := labels or schema.labels):
            raise not_found("data.label", None, [*schema.columns], source)
        for label in (label for label in labels if folded(label) not in names):
            raise not_found("data.label", label, [*schema.columns], source)
        if labels[1:] and task not in COLUMN_TASKS:
            raise InputError(
                f"{schema.path} has classes for {listed(labels)}, and an example has only one "
                "class. Choose one with data.label, or set task=multilabel."
            )
        task = task if task in COLUMN_TASKS else "classification"
        targets = {names[key]: _target(schema, names[key], task) for key in map(folded, labels)}
        left_out = set(map(folded, (*labels, *unused)))
        fields = tuple(
            public_field(name, kind, normalize)
            for name, kind in schema.columns.items()
            if kind is not None and folded(name) not in left_out
        )
        if not fields:
            raise InputError(f"{schema.path} leaves no feature columns. Describe some in it.")
        return cls(schema, fields, targets, task, normalize)

    @property
    def width(self) -> int:
        """How many inputs a row has."""
        return sum(field.width for field in self.fields)

    @property
    def classes(self) -> tuple[str, ...]:
        kind, *_ = self.labels.values()
        return kind.names if self.task == "classification" and isinstance(kind, Listed) else ()

    @property
    def target_names(self) -> tuple[str, ...]:
        return () if self.classes else tuple(self.labels)

    @property
    def target_ranges(self) -> tuple[Range, ...]:
        return tuple(kind for kind in self.labels.values() if isinstance(kind, Range))

    @property
    def target_scale(self) -> Scale:
        return scale_of(self.target_ranges) if self.normalize else ()

    @property
    def digest(self) -> str:
        """Equal for schemas that give the same inputs and targets, however they are written."""
        meaning = [
            [asdict(field) | {"name": folded(field.name)} for field in self.fields],
            [[folded(name), asdict(kind)] for name, kind in self.labels.items()],
            [self.task, self.normalize],
        ]
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()

    def target_values(self, name: str, column: Column) -> NDArray[np.float64]:
        """Quantities, class indices, or 0 and 1. NaN where a cell is none of them."""
        kind = self.labels[name]
        if isinstance(kind, Range):
            return column.numbers()
        meanings = _flags_of(kind) if self.task == "multilabel" else np.arange(len(kind.names))
        codes = codes_of(column, kind.values)
        return np.where(codes < 0, np.nan, meanings[codes.clip(0)])

    def targets(self, values: Sequence[NDArray[np.float64]]) -> NDArray[Any]:
        """From the `target_values` of each label, neither clamped nor scaled."""
        return values[0].astype(np.int64) if self.classes else np.column_stack(values)


def scale_of(ranges: Sequence[Range]) -> Scale:
    return tuple((span.middle, span.deviation) for span in ranges)


def publicly_scaled(
    targets: NDArray[np.float64], ranges: Sequence[Range], clamped: int, normalize: bool
) -> NDArray[np.float64]:
    """Only the first `clamped` rows are clamped: errors are measured against the true values."""
    scaled = targets.copy()
    scaled[:clamped] = scaled[:clamped].clip([r.low for r in ranges], [r.high for r in ranges])
    if normalize:
        middles, deviations = np.transpose(scale_of(ranges))
        scaled = (scaled - middles) / deviations
    return scaled


def _target(schema: Schema, name: str, task: str) -> Range | Listed:
    kind = schema.columns[name]
    problem = f"{schema.path} must give the label {shown(name)}"
    if task == "regression":
        if not isinstance(kind, Range):
            raise InputError(f"{problem} a range under task=regression. Correct it, or the task.")
        return kind
    if not isinstance(kind, Listed) or len(kind.names) < 2:
        raise InputError(
            f"{problem} its classes, as in {{classes: [no, yes]}}. To predict a quantity, give it "
            "a range and set task=regression."
        )
    if task == "multilabel" and len(kind.names) != 2:
        raise InputError(f"{problem} two classes under task=multilabel: a no, and then a yes.")
    return kind


def _flags_of(kind: Listed) -> NDArray[np.float64]:
    """The second class is the yes, unless their names say otherwise."""
    names = Column("", pa.chunked_array([list(kind.names)]), Path())
    return np.array([1.0, 0.0] if yes_or_no(names).tolist() == [1, 0] else [0.0, 1.0])


# Fewer numbers than this could be the columns' own numbers by chance.
_FEWEST_NUMBERED_COLUMNS = 5


@dataclass(frozen=True)
class TableEncoding(Section):
    fields: tuple[Field, ...]
    # All the columns of the training table, in its order, and those that were its labels.
    columns: tuple[str, ...]
    labels: tuple[str, ...]
    header: bool = True
    decimal: Literal["point", "comma"] | None = None
    public: bool = False
    kind: Literal["table"] = "table"

    @property
    def width(self) -> int:
        """How many inputs a row has."""
        return sum(field.width for field in self.fields)

    @property
    def features(self) -> list[str]:
        return [field.name for field in self.fields]

    def as_json(self) -> dict[str, Any]:
        return dict(TypeAdapter(TableEncoding).dump_python(self, mode="json"))

    @classmethod
    def from_json(cls, stored: Any) -> "TableEncoding":
        try:
            encoding = TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        else:
            known = encoding._keys.intersection(map(folded, encoding.features))
            if encoding.width and len(known) == len(encoding.fields):
                return encoding
            fault = "each field must be another of its columns"
        raise InputError(f"The stored encoding of the table is damaged ({fault}). Copy it again.")

    def inputs(self, path: Path) -> NDArray[np.float32]:
        if not path.exists():
            raise InputError(f"{path}: there is no such file. Check the path.")
        if not is_table(path):
            raise InputError(f"The model was trained on a table, and {path} is none. Give it one.")
        config = DataConfig(name="file", decimal=self.decimal)
        first = first_row(path, config, self.features)
        if self._are_names(first):
            found = set(map(folded, first))
            if lacking := [name for name in self.features if folded(name) not in found]:
                raise lacking_columns(path, lacking, "the model")
            return self._of(read_table(path, config, self.features, keeps_blank=True))
        layout = self._layout(len(first), path)
        columns = read_table(path, replace(config, header=False), layout, keeps_blank=True)
        return self._of(self._named(columns))

    def frame_inputs(self, frame: Any) -> NDArray[np.float32]:
        """As `inputs`, for a pandas DataFrame."""
        index = {folded(str(name)) for name in frame.index.names if name not in frame.columns}
        if any(frame.index.names) and index & set(map(folded, self.features)):
            frame = frame.reset_index()
        cells = [arrow_cells(values) for _, values in frame.items()]
        table = pa.table(cells, names=list(map(str, frame.columns)))
        config = DataConfig(name="file", decimal=self.decimal)
        columns = typed_columns(table, Path("The DataFrame"), config, self.features)
        columns = self._named(columns)
        # pandas has lost how numbers and truth values were spelled.
        parsed = {
            folded(c.name) for c in columns if c.is_typed_number or c.cells.type == pa.bool_()
        }
        fields = tuple(
            replace(f, exact=False) if isinstance(f, Choice) and folded(f.name) in parsed else f
            for f in self.fields
        )
        return replace(self, fields=fields)._of(columns)

    @property
    def _keys(self) -> set[str]:
        return set(map(folded, self.columns))

    def _are_names(self, row: list[str]) -> bool:
        cells, features = set(map(folded, row)), set(map(folded, self.features))
        if not all(map(is_number, features)):
            values = {
                folded(value)
                for field in self.fields
                if isinstance(field, Choice)
                for category in field.categories
                for value in category
            }
            return features <= cells or not all(map(is_number, cells & features - values))
        if self.header:
            return len(cells) == len(row) and len(cells & features) > len(features) / 2
        return cells <= self._keys and len(cells) == len(row) >= _FEWEST_NUMBERED_COLUMNS

    def _layout(self, width: int, path: Path) -> list[str]:
        """The names of `width` columns that have none: the run's, perhaps without some."""
        labels, features = set(map(folded, self.labels)), set(map(folded, self.features))
        for kept in (self._keys, self._keys - labels, features | labels, features):
            if len(kept) == width:
                return [name for name in self.columns if folded(name) in kept]
        raise InputError(
            f"{path} has {width} columns, and its first row does not name them. Add a header, or "
            f"give it the model's {len(features)} columns in their order: "
            f"{listed([name for name in self.columns if folded(name) in features], most=60)}."
        )

    def _named(self, columns: list[Column]) -> list[Column]:
        """Columns that come with names of their own match by place if none is the run's."""
        keys, features = {folded(c.name) for c in columns}, set(map(folded, self.features))
        numbered = [column.name for column in columns] == list(map(str, range(len(columns))))
        if features <= keys or (keys & features and not numbered):
            return columns
        names = self._layout(len(columns), columns[0].path)
        return [replace(column, name=name) for column, name in zip(columns, names, strict=True)]

    def _of(self, columns: list[Column]) -> NDArray[np.float32]:
        table = wanted_columns(columns, self.features, "the model")
        remedy = (
            "Correct it, or empty it. Without a header that names them, columns match by place."
        )
        values = [
            _known_codes(field, column)
            if isinstance(field, Choice)
            else numbers_or_gaps(column, remedy, clamped=field.bounds is not None)
            for field, column in zip(self.fields, table.values(), strict=True)
        ]
        gaps = [
            read == MISSING if isinstance(field, Choice) else np.isnan(read)
            for field, read in zip(self.fields, values, strict=True)
        ]
        warn_of_gaps([*table.values()], gaps)
        with np.errstate(over="ignore"):
            inputs = encoded(self.fields, values, np.arange(len(columns[0])))
        if not np.isfinite(inputs).all():
            raise InputError(f"{columns[0].path} has inputs too large for float32. Correct them.")
        return inputs


def _known_codes(field: Choice, column: Column) -> NDArray[Any]:
    codes = field.read(column)
    if (unseen := codes == UNLISTED).any():
        problem = "is not among the model's categories, and sets no input."
        warnings.warn(str(column.refusal(unseen, problem)), stacklevel=1)
    return codes
