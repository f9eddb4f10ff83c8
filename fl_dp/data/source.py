"""What all readers of a user's files share: opening a file, compressed or not, and the result."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fl_dp.base.errors import InputError, cause_of
from fl_dp.base.notes import Note
from fl_dp.data.encoding import Encoding
from fl_dp.data.limits import check_bytes, check_limit, check_table_size
from fl_dp.data.slots import Slots
from fl_dp.data.splits import Rows

if TYPE_CHECKING:
    from fl_dp.data.tables.schema import Range

SCALING_CAVEAT = Note("scaled_inputs")
# inputs(rows, n) gives those rows and their encoding, which is fitted on the first n. Text, and
# pictures that are left raw, come as an array of objects.
Inputs = Callable[[Rows, int], tuple[NDArray[Any], Encoding | None]]


@dataclass(frozen=True)
class Source:
    """The rows of `data.path`, followed by those of a test set if there is one."""

    inputs: Inputs
    # Class indices, or with no `classes` a column for each of `target_names`.
    targets: NDArray[Any]
    classes: tuple[str, ...]
    test_size: int
    owners: Rows | None = None
    caveats: tuple[Note, ...] = ()
    target_names: tuple[str, ...] = ()
    owner_names: tuple[str, ...] = ()
    # The owner of each row of the test set, where that is known, and otherwise -1.
    test_owners: Rows | None = None
    # Whether each owner is a file of its own.
    by_site: bool = False
    # For each column of `data.groups`, the index of each row's value, and those values.
    groups: dict[str, tuple[Rows, tuple[str, ...]]] = field(default_factory=dict)
    # Whether the user stated the classes, and the ranges that a schema gave a regression's targets.
    public_targets: bool = False
    target_ranges: tuple["Range", ...] = ()
    # For the rows of `data.path`: their slots, where some may have been dropped, and as in `Units`.
    slots: Slots | None = None
    row_names: tuple[str, ...] = ()


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Name the file in whatever error a library raises over it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(cause_of(error).split())[:200]
        raise InputError(
            f"Cannot read {path} as {kind} ({reason}). Check the file, or save it again."
        ) from None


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
