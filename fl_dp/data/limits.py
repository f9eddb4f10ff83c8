"""Limits the size of a user's own files, since all of their data is held in memory."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_dp.base.errors import InputError

LIMITS = {
    "rows": 20_000_000,
    "columns": 50_000,
    "classes": 10_000,
    "categories": 1_000,
    # Examples times the inputs of one: 8 GB in float32.
    "values": 2_000_000_000,
    # Those that a file leaves out, and that its table must still hold.
    "empty cells": 50_000_000,
    "bytes": 32_000_000_000,
    # These two rise to `_EXPANSION` times the file's size. JSON and XML grow tenfold when parsed.
    "bytes after decompression": 2_000_000_000,
    "bytes of JSON or XML after decompression": 100_000_000,
    "bytes in one line": 16_000_000,
    # A schema, with its aliases written out, or a policy.
    "bytes of settings": 10_000_000,
    "levels of nesting": 32,
    # Just below the number at which Pillow refuses an image.
    "pixels": 175_000_000,
    "pixels in one input": 25_000_000,
}
# Real data seldom shrinks by more, so a large file is not refused for being compressed.
_EXPANSION = 100


def check_limit(what: str, count: int, source: str, remedy: str) -> None:
    if count > LIMITS[what]:
        raise _past(what, count, source, remedy)


def check_table_size(path: Path, rows: int, columns: int) -> None:
    check_limit("columns", columns, str(path), "Keep only the columns that you need.")
    check_limit("rows", rows, str(path), "Use a sample of it.")
    check_limit("values", rows * columns, str(path), "Use fewer rows or columns.")


def check_empty_cells(path: Path, count: int) -> None:
    check_limit("empty cells", count, str(path), "Delete the rows and columns that hold little.")


def check_bytes(source: Path | str, count: int, stored: int, *, markup: bool = False) -> None:
    """Check `count` unpacked bytes, which take `stored` on disk."""
    check_limit("bytes", count, str(source), "Use a sample of it.")
    if count > _EXPANSION * stored:
        what = "bytes of JSON or XML after decompression" if markup else "bytes after decompression"
        remedy = (
            f"That holds for a file which grows over {_EXPANSION} times. If it is meant to be so "
            "large, save it without compression, or a table as plain CSV."
        )
        check_limit(what, count, str(source), remedy)


def check_archive(path: Path, *, markup: bool = False) -> None:
    """Check the sizes in a zip file's directory. No member is read past its size there."""
    with zipfile.ZipFile(path) as archive:
        count = sum(member.file_size for member in archive.infolist())
    check_bytes(path, count, path.stat().st_size, markup=markup)


def check_settings_size(source: Path | str, count: int) -> None:
    check_limit("bytes of settings", count, str(source), "Check that it is the right file.")


def check_depth(source: Path | str, depth: int) -> None:
    check_limit("levels of nesting", depth, str(source), "Flatten it.")


def check_nesting(source: Path | str, value: Any) -> None:
    """Check the depth of mappings and lists. One that is there many times is seen once."""
    level, depth = [value], 0
    while nested := {id(v): v for v in level if isinstance(v, Mapping | list)}:
        check_depth(source, depth := depth + 1)
        level = [x for v in nested.values() for x in (v if isinstance(v, list) else v.values())]


@contextmanager
def naming_depth(source: Path | str) -> Iterator[None]:
    """Report the `RecursionError` of a parser as nesting past the limit."""
    try:
        yield
    except RecursionError:
        what = "levels of nesting"
        raise _past(what, LIMITS[what] + 1, str(source), "Flatten it.") from None


def _past(what: str, count: int, source: str, remedy: str) -> InputError:
    return InputError(
        f"{source} has at least {count:,} {what}, and the limit is {LIMITS[what]:,}. {remedy}"
    )
