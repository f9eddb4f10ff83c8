"""The trial of a user's Dataset, before anything is read from it."""

import warnings
from collections.abc import Mapping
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

    def read(number: int, made: Copy[Any] | None = None) -> tuple[str, str]:
        dataset, place = rows[number]
        made = made or templates[id(dataset)].copy()
        made.reseed([number])
        with seeded(number, _CPU):
            try:
                example = made.value[place]
            except Exception as error:
                return type(error).__name__, ""
        return digest(example), digest(list(filter(_is_an_id, tree_leaves(example))))

    def alone(number: int, made: Copy[Any] | None = None) -> tuple[str, str]:
        before.rewind()
        return read(number, made)

    numbers = range(len(rows))
    first = list(map(alone, numbers))
    before.rewind()
    in_turn = list(map(read, reversed(numbers)))[::-1]
    written = before.changed()
    if in_turn != first:
        dataset, place = rows[next(n for n in numbers if first[n] != in_turn[n])]
        if private:
            refuse(
                f"One example was read in two ways, so the Dataset {name}",
                "the Dataset (and clone a row before you change it in place)",
                before,
                partial(templates[id(dataset)].copy().value.__getitem__, place),
            )
    else:
        copies = {key: template.copy() for key, template in templates.items()}
        _compare(first, [alone(n, copies[id(rows[n][0])]) for n in numbers], name)
    before.rewind()
    return Watch(tuple(code), frozenset(written))


def _compare(apart: list[tuple[str, str]], together: list[tuple[str, str]], name: str) -> None:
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
