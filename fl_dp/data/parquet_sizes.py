"""What Parquet files hold once they are decoded, found without decoding them."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fl_dp.data.limits import check_bytes, check_depth, check_limit

_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}
# Text that cannot pass this is not measured.
_LITTLE = 1 << 20


def check_contents(source: Path, files: Sequence[Path]) -> None:
    stored, values, size = sum(file.stat().st_size for file in files), 0, 0
    for file in files:
        metadata = pq.read_metadata(file)
        _check_types(source, metadata.schema.to_arrow_schema().types)
        repeated = []
        for group in range(metadata.num_row_groups):
            for place in range(metadata.num_columns):
                chunk, column = metadata.row_group(group).column(place), metadata.schema[place]
                count, packed = chunk.num_values, chunk.total_uncompressed_size
                values += count
                size += max(packed, count * (column.length or _WIDTHS.get(chunk.physical_type, 4)))
                is_coded = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
                if is_coded and count * packed > _LITTLE:
                    repeated.append((group, column.path, packed))
        check_limit("values", values, str(source), "Use fewer rows or columns.")
        check_bytes(source, size, stored)
        # A text is stored once, however many rows hold it, and no header tells its length.
        with pq.ParquetFile(file, read_dictionary={name for _, name, _ in repeated}) as coded:
            for group, name, packed in repeated:
                columns = coded.read_row_group(group, [name]).columns
                decoded = sum(_text_bytes(chunk) for cells in columns for chunk in cells.chunks)
                check_bytes(source, size := size + max(0, decoded - packed), stored)


def _check_types(source: Path, kinds: Sequence[pa.DataType]) -> None:
    depth = 0
    while kinds:
        check_depth(source, depth := depth + 1)
        kinds = [kind.field(place).type for kind in kinds for place in range(kind.num_fields)]


def _text_bytes(cells: pa.Array) -> int:
    if pa.types.is_dictionary(cells.type):
        return pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
    if pa.types.is_struct(cells.type):
        return sum(map(_text_bytes, cells.flatten()))
    return _text_bytes(cells.values) if hasattr(cells, "values") else 0
