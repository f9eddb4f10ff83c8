"""A node's examples: their public form by its policy, and then the private ones of its file."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from fl_dp.data.examples import Examples
from fl_dp.data.lenient import LenientTable, names_lists, read_leniently
from fl_dp.data.limits import LIMITS
from fl_dp.data.packing import format_suffix
from fl_dp.data.parquet import PARQUET_SUFFIXES
from fl_dp.deployment.array_files import fitted, read_arrays, typed, unusable, without_faults
from fl_dp.deployment.forms import Form, table_form
from fl_dp.deployment.policy import Policy
from fl_dp.errors import InputError, cause_of

_log = logging.getLogger(__name__)

# The label that torch's losses pass over.
_IGNORED = -100
# Their readers look at the whole file to find its columns, so one row can spoil all.
_READ_AS_A_WHOLE = (".xlsx", ".xlsm", ".json")


def node_form(policy: Policy, labels_as: str) -> Form:
    """What the policy says of the examples, for a task that reads `labels_as`."""
    if policy.schema is not None:
        form = table_form(policy.schema, policy.labels, labels_as)
        _check_rows_stay_apart(policy, form)
        return form
    shape = tuple(policy.input_shape or ())
    if labels_as != "classification":
        return Form(shape, labels_as, (), policy.targets or 1, policy.vocabulary)
    if policy.classes is None:
        raise InputError(
            "The policy has no classes, and lists a task that classifies. Set classes, or list "
            "other tasks. A task of your own says how it reads labels in labels_as."
        )
    return Form(shape, labels_as, tuple(map(str, range(policy.classes))), 1, policy.vocabulary)


def checked_examples(policy: Policy, form: Form) -> Examples:
    """All of a node's data, or an error that names its first fault. For its operator's eyes."""
    path = Path(policy.data or "")
    if form.table is None:
        return without_faults(path, _read(policy, form, rows_apart=False)[0], form)
    table = _table(policy, form, rows_apart=False)
    if len(lines := table.rows[table.unusable]):
        raise InputError(
            f"{path}: row {lines[0]} is unusable, as {len(lines):,} in all are. Each needs a label "
            "that the schema lists, a number or nothing where the schema has a range, and a cell "
            f"for each column, in UTF-8, on one line within the limit of "
            f"{LIMITS['bytes in one line']:,} bytes. Correct them, or delete them. If numbers have "
            'decimal commas, set decimal = "comma" in the policy.'
        )
    return _examples_in(table)


def private_examples(policy: Policy, form: Form) -> Examples:
    """What a node trains on. It never raises, because the server would see that it had."""
    try:
        examples, bad = _read(policy, form, rows_apart=policy.protects_examples)
    except Exception as error:
        _log.error("The node has no examples to train on. %s", cause_of(error))
        return form.stand_ins()[:0]
    if bad.any():
        _log.warning("%d rows of %s are unusable, and add nothing.", bad.sum(), policy.data)
        if not policy.protects_examples:
            return typed(examples[~bad], form)
        # The count is public, so the rows stay. Clipping turns a NaN gradient into zero.
        examples.inputs[bad] = 0 if form.vocabulary else torch.nan
        examples.targets[bad] = (_IGNORED if form.vocabulary else 0) if form.classes else torch.nan
    return typed(examples, form)


def _read(policy: Policy, form: Form, *, rows_apart: bool) -> tuple[Examples, Tensor]:
    """Every row, and which are unusable."""
    if form.table is not None:
        table = _table(policy, form, rows_apart=rows_apart)
        return _examples_in(table), torch.from_numpy(table.unusable)
    path = Path(policy.data or "")
    examples = fitted(path, *read_arrays(path, rows_apart=rows_apart), form)
    return examples, unusable(examples, form)


def _table(policy: Policy, form: Form, *, rows_apart: bool) -> LenientTable:
    assert form.table is not None
    path, header = Path(policy.data or ""), policy.header is not False
    return read_leniently(
        path, form.table, header=header, decimal=policy.decimal, rows_apart=rows_apart
    )


def _examples_in(table: LenientTable) -> Examples:
    return Examples(torch.from_numpy(table.inputs), torch.from_numpy(table.targets))


def _check_rows_stay_apart(policy: Policy, form: Form) -> None:
    assert form.table is not None
    suffix = format_suffix(Path(policy.data or ""))
    lists = suffix in PARQUET_SUFFIXES and names_lists(form.table)
    if policy.protects_examples and (lists or suffix in _READ_AS_A_WHOLE):
        raise InputError(
            f"One row of {policy.data} could change how the others are read, which dp_sgd does "
            "not allow. Save it as CSV or JSON Lines."
        )
