"""Files that may be compressed, and what they hold."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fl_dp.data.limits import check_bytes, check_limit, check_table_size
from fl_dp.data.source import reading

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_LEAF_START = rb'(?s)[^[{]*\{.*"(users"\s*:\s*\[|num_samples"\s*:\s*\[|user_data"\s*:\s*\{)'
BLOCK_BYTES = 1 << 20
# A larger file is read twice, so that one which is refused has taken no memory.
_KEPT_BYTES = 1 << 27


class Text(NamedTuple):
    content: bytes
    lines: int
    # Of a line, where that is above `BLOCK_BYTES`.
    longest: int


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _CODECS else path.name


def format_suffix(path: Path) -> str:
    return Path(unpacked_name(path)).suffix.lower()


def unpacked(path: Path) -> pa.NativeFile:
    return pa.input_stream(path.open("rb"), compression=_CODECS.get(path.suffix.lower()))


def read_within_limits(path: Path, *, by_line: bool = True, markup: bool = False) -> Text:
    """Counting is far quicker than parsing. Unless `by_line`, the lines are not the rows."""
    stored = path.stat().st_size
    check_bytes(path, stored, stored)
    kept, size, lines, begun, longest = [], 0, 0, 0, 0
    with unpacked(path) as file:
        while block := file.read(BLOCK_BYTES):
            check_bytes(path, size := size + len(block), stored, markup=markup)
            if size <= _KEPT_BYTES:
                kept.append(block)
            if by_line:
                ends = [end for end in map(block.find, (b"\n", b"\r")) if end >= 0]
                longest = max(longest, begun := begun + min(ends, default=len(block)))
                source = f"{path}, row {lines + 1},"
                check_limit("bytes in one line", begun, source, "Shorten it, or delete it.")
                if ends:
                    begun = len(block) - 1 - max(map(block.rfind, (b"\n", b"\r")))
                check_table_size(path, (lines := lines + line_ends(block)) - 1, 1)
    if size <= _KEPT_BYTES:
        return Text(b"".join(kept), lines, longest)
    kept.clear()
    with unpacked(path) as file:
        return Text(file.read(size), lines, longest)


def line_ends(block: bytes) -> int:
    feeds = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    return feeds or block.count(b"\r")


def is_leaf_file(path: Path) -> bool:
    """LEAF's JSON shares its suffix with tables of records."""
    if format_suffix(path) != ".json" or not path.is_file():
        return False
    with reading(path, "JSON"), unpacked(path) as file:
        return re.match(_LEAF_START, file.read(1024)) is not None


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without what operating systems leave there."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".")
        and entry.name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")
    )
