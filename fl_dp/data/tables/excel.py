"""Reads Excel's workbooks as rows of text."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, iterparse

import numpy as np
import pyarrow as pa

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.keys import folded, listed, shown
from fl_dp.data.limits import (
    check_archive,
    check_bytes,
    check_depth,
    check_empty_cells,
    check_table_size,
)
from fl_dp.data.source import reading
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import Column
from fl_dp.data.tables.layouts import HEAD_ROWS, Grid, header_in

# The depth of a cell: below the sheet, its data and a row.
_CELL_DEPTH = 3


@dataclass
class _Sheet:
    """The cells of a sheet. Rows and columns count from 1."""

    # For each column, the text in each row that has any.
    texts: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    # For each column, the rows that have a formula.
    formulas: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    # The column, the first row and the last row of each merged range.
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    # The rows with a cell of empty text, which is how pandas writes a missing value.
    emptied: set[int] = field(default_factory=set)


def read_workbook(path: Path, config: DataConfig, names: Sequence[str]) -> Grid:
    """Open the one sheet that has cells, or else the one that has the header."""
    sheets = _sheets(path, config.decimal)
    grids = {name: _grid(path, sheet, config, names) for name, sheet in sheets.items()}
    used = [name for name, grid in grids.items() if grid.head]
    if not used:
        raise InputError(f"{path} is empty. Give it a header and a row for each example.")
    if len(used) == 1:
        return grids[used[0]]
    headed = [name for name in used if config.header and grids[name].header]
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


def _grid(path: Path, sheet: _Sheet, config: DataConfig, names: Sequence[str]) -> Grid:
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
    return Grid(path, head, header_in(head, config, names), body)


def _fill_merged(path: Path, sheet: _Sheet, last: int) -> None:
    """Fill merged cells, but only downwards: a wide title must not pass for a header."""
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


def _uncalculated(sheet: _Sheet, rows: range, header: list[str], config: DataConfig) -> str | None:
    """Name a formula's cell if no formula has a value, as when a script saved them."""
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


def _sheets(path: Path, decimal: str | None) -> dict[str, _Sheet]:
    import openpyxl

    # openpyxl warns of each style and extension that it skips.
    with reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        check_archive(path, markup=True)
        with closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as book:
            return {sheet.title: _sheet(path, sheet, decimal) for sheet in book.worksheets}


def _sheet(path: Path, stored: Any, decimal: str | None) -> _Sheet:
    """Parse a sheet. openpyxl's own rows fill every gap, and hide merged cells and formulas."""
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet._reader import WorkSheetParser

    book, sheet = stored.parent, _Sheet()
    formats = book._date_formats, book._timedelta_formats
    parser = WorkSheetParser(None, stored._shared_strings, True, book.epoch, *formats)
    for name, element in _elements(path, stored):
        if name == "row":
            parser.row_counter = int(float(element.get("r", parser.row_counter + 1)))
            parser.col_counter = 0
        elif name == "mergeCell":
            column, first, _, last = range_boundaries(element.get("ref", ""))
            sheet.merged.append((column or 1, first or 1, last or 2**20))
        else:
            cell = parser.parse_cell(element)
            row, column = cell["row"], cell["column"]
            if column not in sheet.texts:
                check_table_size(path, 0, column)
            if text := _text(cell["value"], cell["data_type"], decimal):
                sheet.texts[column][row] = text
            elif cell["data_type"] in ("s", "inlineStr"):
                sheet.emptied.add(row)
            if any(part.tag.endswith("}f") for part in element):
                sheet.formulas[column].add(row)
    return sheet


def _elements(path: Path, stored: Any) -> Iterator[tuple[str, Element]]:
    """Yield each row as it begins, and each cell and merged range as it ends. None is kept."""
    parents: list[Element] = []
    with stored._get_source() as source:
        for event, element in iterparse(source, ("start", "end")):
            name = element.tag.rpartition("}")[2]
            if event == "start":
                parents.append(element)
                if len(parents) > _CELL_DEPTH + 2:
                    check_depth(path, len(parents))
                if (name, len(parents)) == ("row", _CELL_DEPTH):
                    yield name, element
                continue
            parents.pop()
            if (name, len(parents)) in (("c", _CELL_DEPTH), ("mergeCell", _CELL_DEPTH - 1)):
                yield name, element
            if 0 < len(parents) <= _CELL_DEPTH:
                del parents[-1][:]


def _text(value: Any, kind: str, decimal: str | None) -> str:
    """Spell a cell as text, and a number with the decimal mark of `data.decimal`."""
    if value is None:
        return ""
    if kind == "e":
        return "nan"
    if isinstance(value, float):
        text = str(int(value) if value.is_integer() else value)
        return text.replace(".", ",") if decimal == "comma" else text
    if isinstance(value, timedelta):
        # As the sheet shows it. "3 days" would pass for a category.
        return "{}:{:02}".format(*divmod(value // timedelta(minutes=1), 60))
    return str(value)
