"""Reads a user's own Datasets into the `Data` of a run."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError, cause_of, is_out_of_memory
from fl_dp.base.notes import Note
from fl_dp.data.examples import AnyExamples, Data, Examples, Records, each_apart
from fl_dp.data.forms import LABEL_KEYS, as_tensor, flat_if_single, inputs_and_label, stacked_labels
from fl_dp.data.keys import COLUMN_TASKS
from fl_dp.data.limits import check_limit
from fl_dp.data.people import ByPerson
from fl_dp.data.splits import Rows, Units, held_out_name, places_among, rows_by_name, split
from fl_dp.privacy.copying.generators import Generators

# Clients' `TensorDataset`s are joined up to this size. Larger ones may be mapped from a disk.
_MOST_JOINED_BYTES = 2**28
# How many examples of a lazy set show what kind its labels are.
_GLANCE = 64
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


@dataclass(frozen=True)
class Reading:
    """How a run will use its Datasets."""

    lazy: bool = False
    # A built-in task, or "custom".
    task: str = "auto"
    # Whether the task has its own `collate`, which must get the examples as they are.
    collates: bool = False
    # Whether every label is needed before training, as it is to size a built-in model.
    needs_labels: bool = False
    # Whether the labels decide how many outputs the model has.
    sizes_model: bool = False
    # Whose data it is, where each client reads its own. Their random draws then differ.
    client: int = 0
    # Whether a Dataset that is read once is read through one object, and not a copy for each row.
    in_order: bool = False


@dataclass(frozen=True)
class _Gathered:
    examples: AnyExamples
    # Whether reading it is left until it is used.
    lazy: bool = False
    # Each client's rows, where the source is a mapping.
    clients: dict[str, Rows] = field(default_factory=dict)


def from_datasets(train: Any, test: Any, config: DataConfig, how: Reading | None = None) -> Data:
    """Read and split `train` and `test`: each a Dataset, or a mapping of clients to them."""
    how = how or Reading()
    own = _gathered(train, "train_data", how)
    scored = own if test is None else _gathered(test, "test_data", how)
    examples, held_out = own.examples, scored.examples
    if isinstance(examples, Examples) and isinstance(held_out, Examples):
        _check_same_form(examples, held_out)
    whole = how.needs_labels or not own.lazy
    test_labels = None if test is None else _labels(scored, "test_data", how)
    labels = _labels(own, "train_data", how) if whole or test is None else None
    seen = test_labels if labels is None else labels
    everything = replace(how, needs_labels=True)
    if not whole and how.task == "auto" and _may_be_yes_or_no(seen):
        # Amounts that are mostly zero look the same at a glance.
        whole, labels = True, _labels(own, "train_data", everything)
    if scored.lazy and how.task == "auto" and _may_be_yes_or_no(test_labels):
        test_labels = _labels(scored, "test_data", everything)
    classes = _classes({"train_data": labels, "test_data": test_labels}, how.task, config)
    owners = None
    if own.clients:
        owners = np.repeat(np.arange(len(own.clients)), list(map(len, own.clients.values())))
    strata = np.zeros(len(examples), np.int64) if owners is None else owners
    if classes and owners is None and labels is not None and not own.lazy:
        strata = labels.long().reshape(-1).numpy()
    units, has_test = Units(len(examples), owners, tuple(own.clients)), test is not None
    persons = held_persons = None
    if isinstance(train, ByPerson):
        everyone = train.persons(config.person_sites)
        owners = None if everyone.owners is None else everyone.owners[everyone.of_rows]
        units = Units(len(examples), owners, train.sites)
        cut, persons, held_persons = everyone.split(
            train.sites, config, has_test=has_test, source="train_data"
        )
    else:
        cut = split(units, strata, config, has_test=has_test, source="train_data")
    held_clients = scored.clients if cut.held_out is None else {}
    if isinstance(test, ByPerson) and cut.held_out is None:
        held_persons, held_clients = test.persons(config.person_sites), {}
        if held_persons.owners is not None:
            held_clients = rows_by_name(held_persons.owners[held_persons.of_rows], test.sites)
    names, sites = tuple(units.names[client] for client in cut.clients), None
    if owners is not None and held_clients:
        sites = np.full(len(held_out), -1)
        for client, name in enumerate(names):
            sites[held_clients.get(name, [])] = client
    elif owners is not None and cut.held_out is not None and config.split == "rows":
        sites = places_among(owners[cut.held_out], cut.clients)
    if cut.held_out is not None:
        examples, held_out = examples[cut.train], examples[cut.held_out]
    if labels is None:
        labels = test_labels
    elif whole:
        labels = labels[cut.train]
    counted = bool(classes) and how.sizes_model and not config.classes
    return Data(
        examples,
        held_out,
        classes,
        held_out_name(config, has_test=has_test),
        None if owners is None else np.searchsorted(cut.clients, owners[cut.train]),
        (*cut.caveats, *[Note("counted_classes")] * counted),
        labels=labels,
        client_ids=names,
        held_out_clients=held_clients,
        held_out_sites=sites,
        held_out_owners=None if owners is None or cut.held_out is None else owners[cut.held_out],
        test_labels=test_labels,
        persons=persons,
        held_out_persons=held_persons,
    )


def by_number(source: Any, name: str) -> Any:
    """Turn a list of Datasets into a mapping from their positions. Leave any other source."""
    if not isinstance(source, list | tuple):
        return source
    # Hugging Face's are no torch Datasets. An example, too, may have a length and an index.
    are_sets = [isinstance(item, Dataset) or hasattr(item, "column_names") for item in source]
    if any(are_sets) and not all(are_sets):
        raise InputError(
            f"{name}[{are_sets.index(True)}] is a Dataset, and {name}[{are_sets.index(False)}] is "
            "not. Give a list of examples, or a Dataset for each client."
        )
    return dict(enumerate(source)) if any(are_sets) else source


def client_examples(source: Any, name: str, how: Reading) -> AnyExamples:
    """Read one client's examples, now unless `how` is lazy. They may be none, or NaN."""
    if how.lazy:
        return Records.of(_indexable(source, name))
    items = _read_once(source, name, how)
    if how.collates:
        return Records.of(items)
    with suppress(InputError, TypeError, RuntimeError, KeyError):
        if how.task != "custom":
            return _stacked(items, name)
        # A task of the user's own gets just what `default_collate` would give it.
        pair = default_collate(items) if items else None
        if isinstance(pair, list) and [type(part) for part in pair] == [Tensor, Tensor]:
            return Examples(*pair)
    return Records.of(items)


def spread_examples(source: Any) -> list[Any]:
    """Return the first, middle and last example of the first Dataset and of the last."""
    sets = source.values() if isinstance(source, Mapping) else [source]
    filled = [each for each in sets if is_indexable(each) and len(each)]
    ends = filled[:1] + filled[1:][-1:]
    found = []
    for rows, row in ((each, n) for each in ends for n in {0, len(each) // 2, len(each) - 1}):
        # One that cannot be read has no say, and fails by itself in training.
        with suppress(Exception):
            found.append(rows[row])
    return found


def is_labelled(example: Any) -> bool:
    """Tell by its form alone whether it is a pair, or a dict with a label."""
    if not isinstance(example, Mapping):
        return isinstance(example, tuple) and len(example) > 1
    if "input_ids" in example and np.ndim(example.get("labels", 0)):
        raise InputError(
            "An example has several labels, which may be its tokens or its targets. Set "
            "task=language_model, task=tagging, task=multilabel or task=regression."
        )
    return any(key in example for key in LABEL_KEYS)


def stacked(pairs: Any, name: str) -> Examples:
    """Read (input, label) pairs into two tensors. Errors call them `name`."""
    return _stacked(_read_once(pairs, name, Reading()), name)


def labels_in(examples: AnyExamples, name: str, most: int | None = None) -> Tensor:
    """Read the labels of all `examples`, or of `most` that are spread among them."""
    if isinstance(examples, Examples):
        return examples.targets
    rows = np.arange(len(examples))
    labels = []
    for row in rows[:: math.ceil(len(rows) / (most or len(rows)))].tolist():
        where = f"{name}[{row}]"
        try:
            (example,) = examples[row : row + 1].read()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{where} cannot be read: {cause_of(error)}") from error
        labels.append(as_tensor(inputs_and_label(example, where)[1], f"The label of {where}"))
    return flat_if_single(stacked_labels(labels, f"The labels of {name}"))


def _gathered(source: Any, name: str, how: Reading) -> _Gathered:
    if isinstance(source, Mapping):
        gathered = _by_client(source, name, how)
    else:
        gathered = _Gathered(client_examples(source, name, how), how.lazy)
        if not how.lazy:
            _check_finite(gathered.examples, name)
    if not len(gathered.examples):
        raise InputError(f"{name} is empty. Give it at least one example.")
    return gathered


def _by_client(source: Mapping[Any, Any], name: str, how: Reading) -> _Gathered:
    ids = list(map(str, source))
    if not ids or len(set(ids)) < len(ids):
        raise InputError(f"{name} must map ids that differ as text to each client's Dataset.")
    if _SPLIT_NAMES.issuperset(ids):
        raise InputError(
            f"The keys of {name} ({', '.join(ids)}) are splits, not clients. Give one of them as "
            "train_data, and another as test_data."
        )
    datasets = [_indexable(dataset, f"{name}[{key!r}]") for key, dataset in source.items()]
    ends = np.cumsum(list(map(len, datasets)))
    check_limit("rows", int(ends[-1]), name, "Use a sample of it.")
    clients = dict(zip(ids, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    if how.collates or how.lazy or not _are_small_tensor_pairs(datasets):
        return _Gathered(Records.of(ConcatDataset(datasets)), True, clients)
    inputs, labels = (
        torch.cat([d.tensors[part].detach().cpu() for d in datasets]) for part in (0, 1)
    )
    labels = labels if how.task == "custom" else flat_if_single(labels)
    return _Gathered(Examples(inputs, labels), False, clients)


def _are_small_tensor_pairs(datasets: list[Any]) -> bool:
    """Tell whether they can be joined in memory, and read alike in every round."""
    if not all(type(d) is TensorDataset and len(d.tensors) == 2 for d in datasets):
        return False
    forms = {tuple((t.shape[1:], t.dtype, t.layout) for t in d.tensors) for d in datasets}
    size = sum(t.numel() * t.element_size() for d in datasets for t in d.tensors)
    return len(forms) == 1 and size <= _MOST_JOINED_BYTES


def is_indexable(source: Any) -> bool:
    unfit = isinstance(source, IterableDataset | Mapping | str) or hasattr(source, "columns")
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not unfit


def _indexable(source: Any, name: str) -> Any:
    if not is_indexable(source):
        raise InputError(
            f"{name} is read as clients train, so it must be a Dataset or a list, with a length "
            f"and an index. It is of type {type(source).__name__}."
        )
    return source


def _items(source: Any, name: str, how: Reading) -> Iterator[Any]:
    if isinstance(source, DataLoader):
        raise InputError(
            f"{name} is a DataLoader, whose batches would be taken for examples. Give its .dataset."
        )
    # A map-style Dataset need not raise IndexError past its end, so it cannot be iterated.
    if is_indexable(source):
        check_limit("rows", len(source), name, "Use a sample of it.")
        if how.in_order:
            return map(source.__getitem__, range(len(source)))
        return each_apart(source, f"{name} {how.client}")
    if not isinstance(source, Iterable):
        raise InputError(f"{name} must be a Dataset with a length, or a list of (input, label).")
    return iter(source)


def _read_once(source: Any, name: str, how: Reading) -> list[Any]:
    with nullcontext() if how.in_order else Generators(torch.device("cpu")).in_use():
        return _within_limits(_items(source, name, how), source, name)


def _within_limits(read: Iterator[Any], source: Any, name: str) -> list[Any]:
    items: list[Any] = []
    values, sizes = 0, set()
    for item in read:
        # A Dataset may refill one buffer.
        items.append(tree_map(_copied, item, is_leaf=_is_list_of_numbers))
        size = sum(map(_values_in, tree_leaves(items[-1], is_leaf=_is_list_of_numbers)))
        values += size
        sizes.add(size)
        # Examples of one size show the whole long before it fills the memory.
        foreseen = len(sizes) == 1 and len(items) >= 4 and isinstance(source, Sized)
        remedy = "Set data.lazy=true to read it as clients train."
        check_limit("values", size * len(source) if foreseen else values, name, remedy)
    return items


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 8 and isinstance(value[0], int | float)


def _values_in(leaf: Any) -> int:
    return len(leaf) if isinstance(leaf, list) else math.prod(getattr(leaf, "shape", ()))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf


def _stacked(items: list[Any], name: str) -> Examples:
    inputs: list[Tensor] = []
    targets: list[Tensor] = []
    for row, pair in enumerate(items):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{name}[{row}] is not a pair. Give each example as (input, label).")
        for value, part, column in ((pair[0], "input", inputs), (pair[1], "label", targets)):
            column.append(as_tensor(value, f"The {part} of {name}[{row}]"))
            if column[-1].shape != column[0].shape:
                raise InputError(
                    f"The {part} of {name}[{row}] has shape {tuple(column[-1].shape)}, but the "
                    f"first has {tuple(column[0].shape)}. Pad or resize them to one shape."
                )
    if not inputs:
        return Examples(torch.empty(0), torch.empty(0, dtype=torch.int64))
    return Examples(torch.stack(inputs), flat_if_single(torch.stack(targets)))


def _check_finite(examples: AnyExamples, name: str) -> None:
    if isinstance(examples, Records) or not len(examples):
        # Such examples may mark what is missing or masked in ways that only their model knows.
        return
    for part, values in (("input", examples.inputs), ("label", examples.targets)):
        finite = values.isfinite().reshape(len(examples), -1).all(dim=1)
        if not finite.all():
            raise InputError(
                f"The {part} of {name}[{int(finite.int().argmin())}] holds a NaN or an infinity. "
                "Fill it in, or drop that example."
            )


def _check_same_form(train: Examples, test: Examples) -> None:
    forms = [
        " and ".join(
            f"{'float' if values.is_floating_point() else 'integer'} {part} of shape "
            f"{tuple(values.shape[1:])}"
            for part, values in (("inputs", examples.inputs), ("labels", examples.targets))
        )
        for examples in (train, test)
    ]
    if forms[0] != forms[1]:
        raise InputError(
            f"test_data has {forms[1]}, but train_data has {forms[0]}. Prepare both alike."
        )


def _labels(gathered: _Gathered, name: str, how: Reading) -> Tensor | None:
    """Read the labels that are needed. A task of the user's own may have none that we know."""
    glance = gathered.lazy and not how.needs_labels
    if how.task != "custom":
        return labels_in(gathered.examples, name, _GLANCE if glance else None)
    with suppress(InputError):
        return labels_in(gathered.examples, name) if how.needs_labels else None
    return None


def _may_be_yes_or_no(labels: Tensor | None) -> bool:
    if labels is None or not labels.is_floating_point():
        return False
    return bool(((labels == 0) | (labels == 1)).all())


def _classes(labelled: dict[str, Tensor | None], task: str, config: DataConfig) -> tuple[str, ...]:
    """Name the classes. Labels that are no class indices give none but `data.classes`."""
    known = {name: labels for name, labels in labelled.items() if labels is not None}
    stated = config.class_names
    if not known or task in COLUMN_TASKS:
        return stated
    remedy = "Number the classes from 0, or set task=regression."
    for name, labels in known.items():
        single = labels.numel() == len(labels)
        if not single or (labels.is_floating_point() and task != "classification"):
            if stated:
                raise InputError(
                    f"data.classes is set, but a label of {name} is no single class index. Leave "
                    "it out."
                )
            return ()
        if (wrong := labels[(labels < 0) | (labels != labels.long())]).numel():
            raise InputError(f"{name} has the label {wrong[0].item():g}. {remedy}")
        check_limit("classes", int(labels.max()) + 1, name, remedy)
        if stated and labels.max() >= len(stated):
            raise InputError(
                f"{name} has the label {int(labels.max())}, but data.classes states "
                f"{len(stated)} classes, which count from 0. Correct one of them."
            )
    return stated or tuple(
        map(str, range(max(2, *(int(labels.max()) + 1 for labels in known.values()))))
    )
