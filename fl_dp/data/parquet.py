"""Parquet files, as columns."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column
from fl_dp.data.keys import folded, shown
from fl_dp.data.limits import check_table_size
from fl_dp.data.source import reading
from fl_dp.errors import InputError


def read_parquet(path: Path, config: DataConfig) -> list[Column]:
    with reading(path, "Parquet"), pq.ParquetFile(path) as file:
        check_table_size(path, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    if not table.num_rows:
        raise InputError(f"{path} has no rows. Add the examples.")
    ignored = set(map(folded, config.ignore))
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level_"):
            continue
        column = Column(name.strip(), cells, path, decimal=config.decimal)
        if not column.is_typed_number and folded(name) not in ignored:
            try:
                cells.cast(pa.string())
            except pa.ArrowException:
                raise InputError(
                    f"{path}, column {shown(name)}, holds {cells.type}, which is neither numbers "
                    "nor text. Spread it over plain columns, or drop it with data.ignore."
                ) from None
        columns.append(column)
    return columns
