"""How a run turned its table into inputs, to do the same for new rows."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from fl_dp.config.schema import DataConfig, Section
from fl_dp.data.columns import Column
from fl_dp.data.fields import MISSING, UNLISTED, Choice, Field, encoded, numbers_or_gaps
from fl_dp.data.grids import is_number
from fl_dp.data.keys import folded, listed
from fl_dp.data.missing import warn_of_gaps
from fl_dp.data.named_columns import lacking_columns, wanted_columns
from fl_dp.data.records import arrow_cells
from fl_dp.data.table_files import first_row, is_table, read_table
from fl_dp.data.typed import typed_columns
from fl_dp.errors import InputError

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
