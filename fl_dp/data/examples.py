"""Examples in memory or in a user's Dataset, a run's `Data`, and who holds which rows."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from xxhash import xxh32_intdigest, xxh64_intdigest

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.people import Persons
from fl_dp.data.splits import Slots
from fl_dp.privacy.copying.generators import reseed, seed_globals, state_of
from fl_dp.privacy.copying.template import ATOMS, Template

if TYPE_CHECKING:
    from fl_dp.data.source import Encoding, Source

# Reading these runs none of the user's code.
_PLAIN = frozenset({list, tuple, TensorDataset, Tensor, np.ndarray})


class Reader:
    """Reads its own copy of each Dataset behind `source`, or a new copy for each row if `apart`.

    A copy shares the bulk of the data. Its generators follow from torch's, if `seeded`.
    """

    def __init__(self, source: Any, *, apart: bool = False, seeded: bool = True) -> None:
        self._source, self._apart, self._seeded = source, apart, seeded
        self._templates: dict[int, Template[Any]] = {}
        self._copies: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the copies out, as another process makes its own."""
        return vars(self) | {"_templates": {}, "_copies": {}}

    def __getitem__(self, row: int) -> Any:
        dataset, place = located(self._source, row)
        if type(dataset) not in _PLAIN:
            dataset = self._own(dataset)
        # A collate or a model may write to it.
        return _copied(dataset[place])

    def _own(self, dataset: Any) -> Any:
        if self._apart:
            self._copies.clear()
        if (key := id(dataset)) not in self._templates:
            self._templates[key] = template_of(dataset)
        if key not in self._copies:
            template = self._templates[key]
            # Not by the row's number, which follows from the sizes of other clients.
            made = template.seeded_copy(len(self._copies)) if self._seeded else template.copy()[0]
            self._copies[key] = made
        return self._copies[key]


def each_apart(source: Any, salt: str) -> Iterator[Any]:
    """Read every row from a copy of its own, with draws that no other row can shift.

    It seeds the global generators, so the caller puts them back.
    """
    templates: dict[int, Template[Any]] = {}
    first_seed = xxh32_intdigest(salt.encode())
    for row in range(len(source)):
        dataset, place = located(source, row)
        if type(dataset) not in _PLAIN:
            if id(dataset) not in templates:
                templates[id(dataset)] = template_of(dataset)
            dataset, generators = templates[id(dataset)].copy()
            for generator, _ in generators:
                # Datasets that were seeded differently stay different.
                reseed(generator, [xxh64_intdigest(state_of(generator)), first_seed, row])
            seed_globals((first_seed + row) % 2**32)
        yield dataset[place]


def template_of(dataset: Any) -> Template[Any]:
    return Template(dataset, f"The Dataset {type(dataset).__name__}", shares_bulk=True)


def located(source: Any, row: int) -> tuple[Any, Any]:
    """Find the Dataset that holds `row`, and its place there, without copying any indices."""
    while type(source) in (ConcatDataset, Subset):
        if type(source) is Subset:
            source, row = source.dataset, source.indices[row]
            continue
        row = row + len(source) if row < 0 else row
        part = bisect_right(source.cumulative_sizes, row)
        source, row = source.datasets[part], row - (part and source.cumulative_sizes[part - 1])
    return source, row


def runs_code(source: Any, row: int) -> bool:
    return type(located(source, row)[0]) not in _PLAIN


def _copied(part: Any) -> Any:
    kind = type(part)
    if kind is Tensor:
        return part.clone()
    if kind in ATOMS or isinstance(part, np.number | np.bool_):
        return part
    if kind is tuple or kind is list:
        return kind(part if ATOMS.issuperset(map(type, part)) else map(_copied, part))
    if kind is dict:
        return {key: _copied(value) for key, value in part.items()}
    if kind in (np.ndarray, np.memmap) and not part.dtype.hasobject:
        return np.array(part)
    if isinstance(part, Image.Image):
        return part.copy()
    return Template(part, "An example").copy().value


@dataclass(frozen=True)
class Examples:
    """Inputs and their targets in memory, an example a row."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | slice | NDArray[np.int64]) -> "Examples":
        if isinstance(rows, np.ndarray):
            rows = torch.from_numpy(rows.copy())
        if isinstance(rows, slice) or rows.dim() != 1 or rows.dtype != torch.int64:
            return Examples(self.inputs[rows], self.targets[rows])
        # Several times faster than indexing.
        rows = rows.to(self.inputs.device)
        return Examples(self.inputs.index_select(0, rows), self.targets.index_select(0, rows))


@dataclass(frozen=True)
class Records:
    """Some rows of a Dataset, in any form. They are read only when they are needed."""

    source: Any
    rows: NDArray[np.int64]
    reader: Reader

    @classmethod
    def of(cls, source: Any) -> "Records":
        """Take all rows of `source`. Slices share one copy of it until they are `opened`."""
        return cls(source, np.arange(len(source)), Reader(source, seeded=False))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice | NDArray[np.int64]) -> "Records":
        chosen = self.rows[rows.numpy() if isinstance(rows, Tensor) else rows]
        return Records(self.source, chosen, self.reader)

    def opened(self, *, apart: bool = False) -> "Records":
        """Give one client or evaluation its own copy of the Dataset, or each row if `apart`."""
        return Records(self.source, self.rows, Reader(self.source, apart=apart))

    @property
    def are_listed(self) -> bool:
        """Whether they lie in plain lists, so that reading runs no code and draws nothing."""
        return all(type(each) is list for each in getattr(self.source, "datasets", [self.source]))

    def read(self) -> list[Any]:
        """Read the examples, each as a copy."""
        return [self.reader[row] for row in self.rows.tolist()]


AnyExamples = Examples | Records


def opened(examples: AnyExamples, *, apart: bool = False) -> AnyExamples:
    return examples.opened(apart=apart) if isinstance(examples, Records) else examples


@dataclass(frozen=True)
class Unprepared:
    """What `Data` was made from, so that it can be prepared again without looking at it."""

    source: "Source"
    # The source's training rows, and then those that are held out.
    rows: NDArray[np.int64]
    config: DataConfig


@dataclass(frozen=True)
class Data:
    """What a run trains and evaluates on."""

    train: AnyExamples
    held_out: AnyExamples
    classes: tuple[str, ...]
    # "validation" when `held_out` was cut from the training set, else "test".
    held_out_name: str = "test"
    # The client of each training example, numbered from 0, where the source names one.
    owners: NDArray[np.int64] | None = None
    # What was taken from private data, and so lies outside the guarantee.
    caveats: tuple[Note, ...] = ()
    # The columns of a regression's or a multilabel task's targets.
    target_names: tuple[str, ...] = ()
    # Each column's (mean, std), where they were standardised: the user's value is std·t + mean.
    target_scale: tuple[tuple[float, float], ...] = ()
    # For `Records`: each training example's label, or of a lazy set perhaps just a few.
    labels: Tensor | None = None
    # The clients' ids, where they came as a mapping.
    client_ids: tuple[str, ...] = ()
    # What a file calls each of `owners`.
    owner_names: tuple[str, ...] = ()
    # Each named client's rows of `held_out`, where that is known.
    held_out_clients: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    # Where those are meant to be the training clients' own, which no single row decides: each
    # row's client as in `owners`, or -1 for one that does not train.
    held_out_sites: NDArray[np.int64] | None = None
    # A number for each row's client, where `held_out` was cut from clients' data.
    held_out_owners: NDArray[np.int64] | None = None
    # The rows of `held_out` for each value of each column of `data.groups`.
    held_out_groups: dict[str, dict[str, NDArray[np.int64]]] = field(default_factory=dict)
    # How the inputs were made from files, if they were.
    encoding: "Encoding | None" = None
    # Those of a Dataset given as `test_data`, which no ε covers, or of a lazy one just a few.
    test_labels: Tensor | None = None
    # Those of the training rows, where some may have been dropped.
    slots: Slots | None = None
    # Numbers from 0, which training rows share if only their labels tell them apart.
    namesakes: NDArray[np.int64] | None = None
    # The config's keys that its kind of source does not read, each with the reason.
    unread: dict[str, str] = field(default_factory=dict)
    # Only until private preparation has replaced what was taken from the data.
    unprepared: Unprepared | None = None
    # Where the inputs were whitened, which each machine rounds its own way: their digest before.
    plain_digest: str | None = None
    # Under `data.person`. A test set need not name them.
    persons: Persons | None = None
    held_out_persons: Persons | None = None
    # A column that looks like people's ids, and is not `data.person`.
    repeated_id: str | None = None

    @property
    def client_names(self) -> tuple[str, ...]:
        """The clients' names, or none where they have only their numbers."""
        return self.client_ids or self.owner_names

    @property
    def known_labels(self) -> Tensor | None:
        return self.train.targets if isinstance(self.train, Examples) else self.labels

    def tensors(self, purpose: str) -> tuple[Examples, Examples]:
        """Return the training and held-out sets, for a `purpose` that needs them in memory."""
        if isinstance(self.train, Examples) and isinstance(self.held_out, Examples):
            return self.train, self.held_out
        raise InputError(
            f"{purpose} needs (input, label) pairs of one shape that are read once. These examples "
            "are lazy, or of another form."
        )


@dataclass(frozen=True)
class Partition:
    """Client `i` holds the training rows, or people, `rows[offsets[i]:offsets[i + 1]]`."""

    rows: NDArray[np.int64]
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, client: int) -> NDArray[np.int64]:
        return self.rows[self.offsets[client] : self.offsets[client + 1]]

    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def holders(self) -> NDArray[np.int64]:
        """Return the client of each of `rows`."""
        return np.arange(len(self)).repeat(self.sizes())

    def of_rows(self, persons: Persons) -> "Partition":
        """Turn a partition of `persons` into that of their rows."""
        people = persons.holding(None)[self.rows]
        return Partition(people.rows, np.append(0, people.counts.cumsum())[self.offsets])
