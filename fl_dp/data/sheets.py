"""A workbook's sheets, streamed. Only the cells that hold something take memory."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from fl_dp.data.limits import check_archive, check_depth, check_table_size
from fl_dp.data.source import reading

# The depth of a cell: below the sheet, its data and a row.
_CELL_DEPTH = 3


@dataclass
class Sheet:
    """Rows and columns count from 1."""

    # For each column, the text in each row that has any.
    texts: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    # For each column, the rows that have a formula.
    formulas: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    # The column, the first row and the last row of each merged range.
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    # The rows with a cell of empty text, which is how pandas writes a missing value.
    emptied: set[int] = field(default_factory=set)


def read_sheets(path: Path, decimal: str | None) -> dict[str, Sheet]:
    import openpyxl

    # openpyxl warns of each style and extension that it skips.
    with reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        check_archive(path, markup=True)
        with closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as book:
            return {sheet.title: _sheet(path, sheet, decimal) for sheet in book.worksheets}


def _sheet(path: Path, stored: Any, decimal: str | None) -> Sheet:
    """openpyxl's own rows fill every gap, and show neither merged cells nor formulas' values."""
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet._reader import WorkSheetParser

    book, sheet = stored.parent, Sheet()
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
    """Each row as it begins, and each cell and merged range as it ends. None is kept."""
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
    """A typed number is spelled as `data.decimal` says the typed-in ones are."""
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
