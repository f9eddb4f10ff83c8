"""What each reader of a user's files gives back, before any split."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fl_dp.data.encoding import Encoding
from fl_dp.data.slots import Slots
from fl_dp.data.splits import Rows
from fl_dp.errors import InputError, cause_of
from fl_dp.notes import Note

if TYPE_CHECKING:
    from fl_dp.data.schema import Range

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
