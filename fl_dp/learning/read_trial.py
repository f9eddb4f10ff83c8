"""The trial of a user's Dataset, before anything is read from it."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset

from fl_dp.copying.global_generators import seeded
from fl_dp.copying.surroundings import Surroundings, Watch, digest
from fl_dp.copying.template import Copy
from fl_dp.data.datasets import is_indexable
from fl_dp.data.readers import located, runs_code, template_of
from fl_dp.errors import InputError
from fl_dp.learning.passing import refuse

_ROWS_READ, _ROWS_LOOKED_AT = 24, 1024
# Of each row, a digest of the example and one of its whole numbers.
_Reads = list[tuple[str, str]]
_CPU = torch.device("cpu")


def rows_with_code(source: Any) -> dict[type, list[tuple[Any, Any]]]:
    """By the class of each Dataset in `source` that runs code, some rows as (Dataset, index)."""
    given = source.values() if isinstance(source, Mapping) else [source]
    if not (sets := [each for each in given if is_indexable(each) and len(each)]):
        return {}
    whole = ConcatDataset[Any](sets)
    found: dict[type, list[tuple[Any, Any]]] = {}
    lasts = {end - 1 for end in whole.cumulative_sizes}
    for row in sorted(lasts.union(_spread(len(whole), _ROWS_LOOKED_AT))):
        if runs_code(whole, row):
            dataset, place = located(whole, row)
            found.setdefault(type(dataset), []).append((dataset, place))
    return found


def check_source(source: Any, *, private: bool) -> Watch:
    """Refuse a Dataset whose reads change one another, or that a copy for each would misread."""
    watch = Watch()
    for kind, rows in rows_with_code(source).items():
        chosen = [rows[place] for place in _spread(len(rows), _ROWS_READ)]
        watch += _check_rows(chosen, kind.__name__, private)
    return watch


def _check_rows(rows: list[tuple[Any, Any]], name: str, private: bool) -> Watch:
    datasets = {id(dataset): dataset for dataset, _ in rows}
    templates = {key: template_of(dataset) for key, dataset in datasets.items()}
    code = [part for template in templates.values() for part in template.code]
    before = Surroundings(code)

    def read(number: int, made: Copy[Any] | None) -> tuple[str, str]:
        dataset, place = rows[number]
        made = made or templates[id(dataset)].copy()
        made.reseed([number])
        with seeded(number, _CPU):
            try:
                example = made.value[place]
            except Exception as error:
                return type(error).__name__, ""
        return digest(example), digest(list(filter(_is_an_id, tree_leaves(example))))

    def in_turn(order: Iterable[int], copies: dict[int, Copy[Any]]) -> _Reads:
        """Each row from a fresh copy, unless its Dataset has one among `copies`."""
        before.rewind()
        found = {number: read(number, copies.get(id(rows[number][0]))) for number in order}
        return [found[number] for number in numbers]

    numbers = list(range(len(rows)))
    first, written = in_turn(numbers, {}), before.changed()
    # Whatever is handed out at first sight goes to another row in one of these orders.
    other = next((n for n in numbers if first[n][1] != first[0][1]), 1)
    orders = [numbers[::-1], *(numbers[n:] + numbers[:n] for n in (other, len(rows) // 2))]
    for again in (in_turn(order, {}) for order in orders[: 3 if written else 1]):
        if again != first:
            dataset, place = rows[next(n for n in numbers if first[n] != again[n])]
            if private:
                refuse(
                    f"One example was read in two ways, so the Dataset {name}",
                    "the Dataset (and clone a row before you change it in place)",
                    before,
                    partial(templates[id(dataset)].copy().value.__getitem__, place),
                )
            break
    else:
        copies = {key: template.copy() for key, template in templates.items()}
        _compare(first, in_turn(numbers, copies), name)
    before.rewind()
    return Watch(tuple(code), frozenset(written))


def _compare(apart: _Reads, together: _Reads, name: str) -> None:
    cause = (
        f"What the Dataset {name} gives for a row depends on the rows that were read before. Each "
        "client or row is read from a fresh copy"
    )
    if [ids for _, ids in apart] != [ids for _, ids in together]:
        raise InputError(
            f"{cause}, so its labels or ids would not agree. Build any vocabulary or map of labels "
            "in its constructor, from public names."
        )
    if apart != together:
        warnings.warn(f"{cause}, so nothing that it keeps reaches another.", stacklevel=1)


def _is_an_id(leaf: Any) -> bool:
    """A whole number, but for a pixel."""
    if isinstance(leaf, Tensor):
        return leaf.dtype in (torch.int64, torch.int32, torch.int16)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind == "i"
    return isinstance(leaf, int)


def _spread(count: int, most: int) -> list[int]:
    places: list[int] = np.unique(np.linspace(0, count - 1, most).astype(np.int64)).tolist()
    return places
