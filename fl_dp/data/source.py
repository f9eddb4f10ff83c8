"""Opens a user's files within the limits, and defines the `Source` that every loader returns."""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fl_dp.base.config.schema import Section
from fl_dp.base.errors import InputError, cause_of
from fl_dp.base.notes import Note
from fl_dp.data.limits import LIMITS, check_bytes, check_limit, check_table_size
from fl_dp.data.people import Persons
from fl_dp.data.splits import Rows, Slots

if TYPE_CHECKING:
    from fl_dp.data.tables.columns import Column
    from fl_dp.data.tables.schema import Range

SCALING_CAVEAT = Note("scaled_inputs")
BLOCK_BYTES = 1 << 20
# A larger file is read twice, so that one which is refused has taken no memory.
_KEPT_BYTES = 1 << 27
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_LEAF_START = rb'(?s)[^[{]*\{.*"(users"\s*:\s*\[|num_samples"\s*:\s*\[|user_data"\s*:\s*\{)'
# A line that holds only these is blank, in any dialect.
_BLANK = b"\t;,| "


class Encoding(Section):
    """How a user's files become a model's inputs: a frozen dataclass, stored for `predict`."""

    # Whether nothing in it was taken from the data.
    public: bool

    def inputs(self, path: Path) -> NDArray[Any]:
        """Return each example in `path`, in its order, exactly as training would have had it."""
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        """Return plain values, with the `kind` that `encoding_from` knows it by, and no path."""
        return dict(TypeAdapter(type(self)).dump_python(self, mode="json"))

    def check(self, stored: Mapping[str, Any]) -> None:
        """Raise an `InputError` if the `stored` values that this was made of do not agree."""


# inputs(rows, n) gives those rows and their encoding, which is fitted on the first n. Text, and
# pictures that are left raw, come as an array of objects.
Inputs = Callable[[Rows, int], tuple[NDArray[Any], Encoding | None]]


@dataclass(frozen=True)
class Source:
    """What a loader found: the rows of `data.path`, and then those of any test set."""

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
    # For private preparation: the arrays as they were read, or each feature's column in each
    # table, and the label's. None where a schema or a pretrained model says how to prepare them.
    features: "NDArray[Any] | Sequence[Sequence[Column]] | None" = None
    labels: "Sequence[Column]" = ()
    # Whether some training rows, and no header or type, settled how all were read.
    is_irregular: bool = False
    # As in `Data`, for the rows of `data.path` and of the test set.
    persons: Persons | None = None
    test_persons: Persons | None = None
    repeated_id: str | None = None

    @property
    def has_one_class_each(self) -> bool:
        """Tags are classes too, but lie among the inputs, and leave `targets` without a column."""
        return bool(self.classes) and self.targets.ndim == 1


class Text(NamedTuple):
    content: bytes
    lines: int
    # Of a line, where that is above `BLOCK_BYTES`.
    longest: int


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


def entries(folder: Path) -> list[Path]:
    """List a folder, without what operating systems leave there."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".")
        and entry.name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")
    )


def unpacked(path: Path) -> pa.NativeFile:
    """Open a file, and decompress it if its suffix says so."""
    return pa.input_stream(path.open("rb"), compression=_CODECS.get(path.suffix.lower()))


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _CODECS else path.name


def format_suffix(path: Path) -> str:
    return Path(unpacked_name(path)).suffix.lower()


def is_leaf_file(path: Path) -> bool:
    """Tell LEAF's JSON from a table of records, which has the same suffix."""
    if format_suffix(path) != ".json" or not path.is_file():
        return False
    with reading(path, "JSON"), unpacked(path) as file:
        return re.match(_LEAF_START, file.read(1024)) is not None


def read_within_limits(path: Path, *, by_line: bool = True, markup: bool = False) -> Text:
    """Read a whole file, and check its size and lines before anything parses it.

    Unless `by_line`, its lines are not its rows, and are not counted.
    """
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
                check_table_size(path, (lines := lines + _line_ends(block)) - 1, 1)
    if size <= _KEPT_BYTES:
        return Text(b"".join(kept), lines, longest)
    kept.clear()
    with unpacked(path) as file:
        return Text(file.read(size), lines, longest)


def lines_apart(path: Path, width: int, *, limits_bytes: bool) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not blank. No line's content can stop it.

    Bytes that are not UTF-8 become U+FFFD, and a line past the limit becomes empty. The number of
    lines is first held to the limits for a table of this `width`.
    """
    limit = LIMITS["bytes in one line"]
    with reading(path, "text"):
        _check_lines(path, width, limits_bytes)
        # In Latin-1 a character is a byte, and the wrapper finds line ends of every kind.
        with io.TextIOWrapper(unpacked(path), "latin-1") as file:
            pieces = iter(partial(file.readline, limit + 1), "")
            for number, piece in enumerate(pieces, 1):
                line = piece.removesuffix("\n").encode("latin-1")
                if len(line) > limit:
                    next((rest for rest in pieces if rest.endswith("\n")), None)
                    yield number, ""
                elif (line := line.removeprefix(codecs.BOM_UTF8 * (number == 1))).strip(_BLANK):
                    yield number, line.decode(errors="replace")


def _check_lines(path: Path, width: int, limits_bytes: bool) -> None:
    size, lines, last, stored = 0, 0, b"\n", path.stat().st_size
    with unpacked(path) as file:
        while block := file.read(BLOCK_BYTES):
            # Blank lines are no rows, and so must not decide whether the others are read.
            marks = last + block.translate(None, _BLANK)
            ends, last = np.isin(np.frombuffer(marks, np.uint8), (10, 13)), marks[-1:]
            lines += int(np.count_nonzero(ends[:-1] & ~ends[1:]))
            check_table_size(path, lines - 1, width)
            if limits_bytes:
                check_bytes(path, size := size + len(block), stored)


def _line_ends(block: bytes) -> int:
    feeds = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    return feeds or block.count(b"\r")
