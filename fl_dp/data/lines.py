"""A node's text file, in which each line is one row and is cut into cells by itself."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from fl_dp.data.grids import HEAD_ROWS, reach
from fl_dp.data.keys import folded
from fl_dp.data.limits import LIMITS, check_bytes, check_table_size
from fl_dp.data.named_columns import lacking_columns
from fl_dp.data.packing import BLOCK_BYTES, format_suffix, unpacked
from fl_dp.data.quoting import csv_rows
from fl_dp.data.source import reading
from fl_dp.errors import InputError

_SEPARATORS = "\t;,| "
_JSON_LINES = (".jsonl", ".ndjson")
_BATCH_CHARACTERS = 1 << 24

# A line's number and the cells that are needed, or None if it cannot be cut into them.
Line = tuple[int, list[str] | None]


def check_size(path: Path, width: int, *, rows_apart: bool) -> None:
    size, lines, last = 0, 0, b"\n"
    with reading(path, "text"), unpacked(path) as file:
        stored = path.stat().st_size
        while block := file.read(BLOCK_BYTES):
            # Blank lines are no rows, and so must not decide whether the others are read.
            marks = last + block.translate(None, _SEPARATORS.encode())
            ends, last = np.isin(np.frombuffer(marks, np.uint8), (10, 13)), marks[-1:]
            lines += int(np.count_nonzero(ends[:-1] & ~ends[1:]))
            check_table_size(path, lines - 1, width)
            if not rows_apart:
                check_bytes(path, size := size + len(block), stored)


def cut_lines(
    path: Path, columns: Sequence[str], needed: Sequence[str], header: bool
) -> Iterator[Line]:
    """`columns` are those of a file without a `header`."""
    lines, keys = _texts(path), list(map(folded, needed))
    if format_suffix(path) in _JSON_LINES:
        yield from ((number, _record(line, keys)) for number, line in lines)
        return
    names, separators = list(map(folded, columns)), _SEPARATORS
    if header:
        separators, names = _header(path, (line for _, line in islice(lines, HEAD_ROWS)), needed)
    places, width = [names.index(key) for key in keys], reach(names)
    for number, line in lines:
        cuts = (_cut(line, separator) for separator in separators)
        cells = next((cut for cut in cuts if len(cut) >= width and _fits(cut, len(names))), None)
        chosen = None if cells is None else [cells[place] for place in places]
        # Files that were joined end to end repeat the header.
        if chosen is None or folded(chosen[-1]) != keys[-1] or [*map(folded, chosen)] != keys:
            yield number, chosen


def in_batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """So that the file's text is never held whole. The last may be empty."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += sum(len(cell) + 1 for cell in line[1] or [""])
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _texts(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank. One past the limit is passed over in pieces, and is empty."""
    limit, mark = LIMITS["bytes in one line"], codecs.BOM_UTF8
    # In Latin-1 a character is a byte.
    with reading(path, "text"), io.TextIOWrapper(unpacked(path), "latin-1") as file:
        pieces = iter(partial(file.readline, limit + 1), "")
        for number, piece in enumerate(pieces, 1):
            line = piece.removesuffix("\n").encode("latin-1")
            if len(line) > limit:
                next((rest for rest in pieces if rest.endswith("\n")), None)
                yield number, ""
            elif (line := line.removeprefix(mark * (number == 1))).strip(_SEPARATORS.encode()):
                yield number, line.decode(errors="replace")


def _fits(cells: list[str], width: int) -> bool:
    return not "".join(cells[width:]).strip()


def _header(path: Path, lines: Iterable[str], needed: Sequence[str]) -> tuple[str, list[str]]:
    """The first line that names every column, so that no row below it has a say."""
    fewest = list(needed)
    for line in lines:
        for separator in _SEPARATORS:
            names = list(map(folded, _cut(line, separator)[: LIMITS["columns"]]))
            lacking = [name for name in needed if folded(name) not in names]
            if not lacking:
                for name in (name for name in needed if names.count(folded(name)) > 1):
                    raise InputError(f"{path} has two columns named {name!r}. Rename one.")
                return separator, names
            fewest = min(fewest, lacking, key=len)
    raise InputError(f"{lacking_columns(path, fewest, 'the schema')} The file must be UTF-8.")


def _cut(line: str, separator: str) -> list[str]:
    try:
        return next(csv_rows([line], separator))
    except csv.Error:
        return []


def _record(line: str, keys: Sequence[str]) -> list[str] | None:
    try:
        record = json.loads(line, parse_float=str, parse_int=str, parse_constant=str)
        cells = {folded(key): value for key, value in record.items() if value is not None}
        return [str(cells.get(key, "")).encode(errors="replace").decode() for key in keys]
    except (ValueError, AttributeError, RecursionError):
        return None
