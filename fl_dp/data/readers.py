"""Reading a Dataset such that no reader changes what another gets."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from xxhash import xxh32_intdigest, xxh64_intdigest

from fl_dp.copying.generators import reseed, state_of
from fl_dp.copying.global_generators import seed_globals
from fl_dp.copying.template import ATOMS, Template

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
        """Another process makes its own copies."""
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
    """Every row from a copy of its own, with draws that no other row can shift.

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
    """The Dataset that holds `row`, and its place there. So no list of indices is copied."""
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
