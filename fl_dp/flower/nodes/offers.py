"""What is public of a node's raw data: the names of a table's columns, or an array's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from fl_dp.base.config.schema import Count, Section
from fl_dp.base.errors import InputError
from fl_dp.data.arrays import arranged
from fl_dp.data.keys import folded, listed, not_found
from fl_dp.data.limits import LIMITS, check_limit
from fl_dp.data.tables.columns import is_unnamed
from fl_dp.data.tables.delimited import first_line_cells
from fl_dp.data.tables.files import format_of
from fl_dp.data.tables.layouts import is_number, lacking
from fl_dp.data.tables.parquet import parquet_schema
from fl_dp.flower.nodes.policy import Policy

# In a query, that the server wants it, and in the answer the offer as JSON.
OFFER = "offer"

Columns = Annotated[tuple[str, ...], Field(max_length=LIMITS["columns"])]


@dataclass(frozen=True)
class Offer(Section):
    # For a table: all its columns in their order, and those that a run may use.
    columns: Columns = ()
    features: Columns = ()
    labels: Columns = ()
    # For arrays, as they are saved.
    input_shape: Annotated[tuple[Count, ...], Field(max_length=8)] = ()
    pixels: bool = False
    classes: Annotated[int, Field(ge=2, le=LIMITS["classes"])] | None = None
    targets: Annotated[int, Field(ge=1, le=LIMITS["columns"])] = 1

    @property
    def is_table(self) -> bool:
        return bool(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one input as the model gets it: an image has its channels first."""
        empty = np.empty((0, *self.input_shape), np.uint8 if self.pixels else np.float64)
        return arranged(empty).shape[1:]

    @property
    def described(self) -> str:
        if self.is_table:
            return f"a table with the label {listed(self.labels)}"
        labels = f"classes={self.classes}" if self.classes else f"targets={self.targets}"
        kind = "pixels" if self.pixels else "numbers"
        return f"{kind} with input_shape={list(self.input_shape)} and {labels}"

    def check(self) -> None:
        used = [*map(folded, (*self.features, *self.labels))]
        if self.is_table and (not self.features or len({*used}) < len(used)):
            raise InputError("A table needs a column beside its label, and a name for each once.")
        if self.is_table == bool(self.input_shape) or lacking(self.columns, used):
            raise InputError("The offer is neither of a table nor of arrays.")
        size = math.prod(self.input_shape)
        check_limit("pixels in one input", size, "input_shape", "Use smaller inputs.")

    def is_like(self, other: "Offer") -> bool:
        """Whether they differ in no more than their features and other columns."""
        return self._form == other._form

    def check_covers(self, asked: "Offer") -> None:
        """Refuse a run that would read what is not offered. The server may read the error."""
        asked.check()
        if not self.is_like(asked):
            raise InputError(
                f"The node offers {self.described}, and the run has {asked.described}."
            )
        if absent := lacking(self.features, asked.features):
            raise InputError(f"The node offers no column {listed(absent)}. Add it to data.ignore.")

    def arranged(self, path: Path, inputs: NDArray[Any]) -> NDArray[Any]:
        """Check the type and the shape of a file's raw `inputs`, and give them the model's."""
        has_type = inputs.dtype == np.uint8 if self.pixels else inputs.dtype.kind in "biuf"
        if not has_type or inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"{path}: x holds {inputs.dtype} of shape {inputs.shape}, and the policy has "
                f"{self.described}. Correct either. Pixels are saved as uint8."
            )
        with np.errstate(over="ignore"):
            return arranged(inputs if self.pixels else inputs.astype(np.float64))

    @property
    def _form(self) -> tuple[object, ...]:
        labels = [*map(folded, self.labels)]
        return labels, self.input_shape, self.pixels, self.classes, self.targets


def offer_of(policy: Policy) -> Offer:
    """It follows from the policy and, unless that lists the columns, from the file's header."""
    if policy.raw:
        shape, pixels = tuple(policy.input_shape or ()), policy.raw == "pixels"
        offer = Offer((), (), (), shape, pixels, policy.class_count, policy.targets or 1)
    else:
        path, ignored = Path(policy.data or ""), policy.ignore or []
        columns = policy.columns or _header(path, policy.labels)
        ids = [*filter(None, [policy.person])]
        for key, names in (("label", policy.labels), ("ignore", ignored), ("person", ids)):
            for name in lacking(columns, names):
                raise not_found(key, name, columns, f"the columns of {path}")
        features = lacking([*policy.labels, *ignored, *ids], columns)
        offer = Offer(tuple(columns), tuple(features), tuple(policy.labels))
    offer.check()
    return offer


def _header(path: Path, labels: Sequence[str]) -> list[str]:
    """Read the columns' names, where no row has a say in them. The server is told them."""
    names: list[str] = []
    if format_of(path) == "parquet":
        schema = parquet_schema(path)
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        if not any(map(pa.types.is_nested, schema.types)):
            names = [name for name in schema.names if name not in index or name in labels]
    elif format_of(path) == "text":
        names = first_line_cells(path, labels)
        # It may be an example.
        if lacking(names, labels) or any(map(is_number, names)):
            raise InputError(
                f"The first line of {path} must name its columns with words, {listed(labels)} "
                "among them. Check the key label, or list the names in the key columns, with "
                "header = false if the file has none."
            )
    if not names:
        raise InputError(
            f"Only a text table or flat Parquet names its columns apart from its rows, and {path} "
            "is neither. List them in the policy's key columns."
        )
    return [name.strip() for name in names if not is_unnamed(folded(name))]
