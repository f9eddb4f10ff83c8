"""Excel's workbooks, as rows of text."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fl_dp.config.schema import DataConfig
from fl_dp.data.columns import Column
from fl_dp.data.grids import HEAD_ROWS, Grid, header_in
from fl_dp.data.keys import folded, listed, shown
from fl_dp.data.limits import check_bytes, check_empty_cells, check_table_size
from fl_dp.data.sheets import Sheet, read_sheets
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError


def open_grid(path: Path, config: DataConfig, names: Sequence[str]) -> Grid:
    """The one sheet that has cells, or else the one that has the header."""
    sheets = read_sheets(path, config.decimal)
    grids = {name: _grid(path, sheet, config) for name, sheet in sheets.items()}
    used = [name for name, grid in grids.items() if grid.head]
    if not used:
        raise InputError(f"{path} is empty. Give it a header and a row for each example.")
    if len(used) == 1:
        return grids[used[0]]
    headed = [name for name in used if config.header and header_in(grids[name].head, config, names)]
    if len(headed) != 1:
        raise InputError(
            f"{path} has the sheets {listed(used)}, and {len(headed) or 'none'} of them name "
            "data.label in a header. Save the table as a file of its own, or each site's sheet "
            "as a file in one folder."
        )
    warnings.warn(
        f"{path} has the sheets {listed(used)}. Only {shown(headed[0])} is read.", stacklevel=1
    )
    return grids[headed[0]]


def _grid(path: Path, sheet: Sheet, config: DataConfig) -> Grid:
    texts, width = sheet.texts, max(sheet.texts, default=0)
    held, last = sum(map(len, texts.values())), max(map(max, texts.values()), default=0)
    check_table_size(path, max([last, *sheet.emptied]), 1)
    _fill_merged(path, sheet, last)
    # A text is stored once, however many cells show it.
    size = sum(sum(map(len, column.values())) for column in texts.values())
    check_bytes(path, size, path.stat().st_size)
    used = sorted({row for cells in texts.values() for row, text in cells.items() if text.strip()})

    def body(start: int, header: list[str], keeps_blank: bool) -> tuple[list[Column], Rows]:
        if cell := _uncalculated(sheet, range(start, last + 1), header, config):
            raise InputError(
                f"{path} has formulas, such as in cell {cell}, but none of their values. Open it "
                "in a spreadsheet program and save it, or replace them with values."
            )
        rows = np.array(used, dtype=np.int64)
        if keeps_blank:
            # A note beside the table does not prolong it.
            named = [texts.get(place, {}) for place, name in enumerate(header, 1) if name.strip()]
            ends = [end(cells) for cells in (*named, sheet.emptied) if cells for end in (min, max)]
            rows = np.arange(min(ends, default=1), max(ends, default=0) + 1)
        rows = rows[rows >= start]
        # Without a name or a cell it is no column, so a stray cell far to the right costs nothing.
        places = [n for n, name in enumerate(header, 1) if name.strip() or n in texts]
        check_table_size(path, len(rows), len(places))
        check_empty_cells(path, len(rows) * len(places) - held)
        columns, numbers = [], rows.tolist()
        for place in places:
            cells = pa.array(list(map(texts.get(place, {}).get, numbers)), pa.string())
            whole = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
            name = header[place - 1].strip()
            columns.append(Column(name, whole, path, rows, config.decimal, place=place))
        return columns, rows

    places = range(1, width + 1)
    head = [(row, [texts.get(n, {}).get(row, "") for n in places]) for row in used[:HEAD_ROWS]]
    return Grid(path, head, body)


def _fill_merged(path: Path, sheet: Sheet, last: int) -> None:
    """Only downwards: a title that is merged across the columns must not pass for their names."""
    spans = [
        (column, range(first, min(end, last) + 1))
        for column, first, end in sheet.merged
        if column in sheet.texts
    ]
    check_empty_cells(path, sum(len(rows) for _, rows in spans))
    for column, rows in spans:
        cells = sheet.texts[column]
        sheet.formulas[column].difference_update(rows[1:])
        if rows.start in cells:
            cells.update(dict.fromkeys(rows, cells[rows.start]))
        else:
            cells.update(dict.fromkeys(filter(cells.__contains__, rows), ""))


def _uncalculated(sheet: Sheet, rows: range, header: list[str], config: DataConfig) -> str | None:
    """Scripts save formulas without values. Where others have one, a blank is a true result."""
    from openpyxl.utils import get_column_letter

    ignored = set(map(folded, config.ignore))
    formulas = [
        (row, place)
        for place, name in enumerate(header, 1)
        if folded(name) not in ignored
        for row in sheet.formulas.get(place, ())
        if row in rows
    ]
    if not formulas or any(sheet.texts.get(place, {}).get(row) for row, place in formulas):
        return None
    row, place = min(formulas)
    return f"{get_column_letter(place)}{row}"
