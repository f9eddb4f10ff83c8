"""A node's examples: their public form by its policy, and then the private ones of its file."""

import logging
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.config.schema import Config, FinetuneConfig
from fl_dp.base.errors import InputError, cause_of
from fl_dp.data.array_files import safe_array
from fl_dp.data.description.variables import Variable, cells_in
from fl_dp.data.examples import Examples
from fl_dp.data.keys import COLUMN_TASKS, TOKEN_TASKS, folded
from fl_dp.data.limits import LIMITS, check_archive
from fl_dp.data.source import reading
from fl_dp.data.survey.applying import cells_of
from fl_dp.data.tables.columns import Column, joined
from fl_dp.data.tables.encoding import (
    Number,
    PublicTable,
)
from fl_dp.data.tables.files import FORMATS, format_of
from fl_dp.data.tables.labels import Scale
from fl_dp.data.tables.node_tables import NodeTable, read_node_columns, read_node_table
from fl_dp.data.tables.schema import Schema, read_schema
from fl_dp.data.tables.splines import evenly_spaced
from fl_dp.federation.recipe import Recipe
from fl_dp.flower.nodes.offers import offer_of
from fl_dp.flower.nodes.policy import Policy
from fl_dp.flower.nodes.raw import Fitted, Reading, SurveyedTable, finite_targets
from fl_dp.flower.nodes.text_rows import check_rows, own_form, read_node_texts
from fl_dp.flower.nodes.texts import TextForm
from fl_dp.flower.nodes.units import Units
from fl_dp.training.modelling import builtin_task
from fl_dp.training.models import build_model
from fl_dp.training.network import Network
from fl_dp.training.preparation import Samples, check_model, check_single_example, prepare_network
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.feeds import FedTask

_STAND_INS = 4
# In the terms of a run.
TABLE, READING, FITTED, HELD_OUT, VARIABLES = "table", "reading", "fitted", "held_out", "variables"
TEXT = "text"


@dataclass(frozen=True)
class Form:
    input_shape: tuple[int, ...]
    # "classification", which has `classes`, or a task with so many `targets` for each example.
    labels_as: str
    classes: tuple[str, ...] = ()
    targets: int = 1
    # With one, inputs are whole numbers below it, and not floats.
    vocabulary: int | None = None
    # What makes a table's rows into examples, where they come from one.
    table: PublicTable | None = None
    # For raw data: how the run reads it, and what its survey found, once that is over.
    reading: Reading | None = None
    fitted: Fitted | None = None
    # The share of units that only an evaluation sees.
    held_out: float = 0.0
    # In a description, which has no model: the columns whose cells are read.
    variables: tuple[Variable, ...] = ()
    # For a pretrained model, which then has no `input_shape`.
    text: TextForm | None = None

    @classmethod
    def of_text(cls, text: TextForm) -> "Form":
        return cls((), text.task, text.classes, text=text)

    @classmethod
    def of_raw(cls, reading: Reading, fitted: Fitted | None, labels_as: str) -> "Form":
        """Until there is a `fitted`, a draft stands in, by which every labelled row is usable."""
        offer, used = reading.offer, fitted or reading.draft(labels_as)
        reading.check(used, labels_as)
        if offer.is_table:
            table = SurveyedTable.of_run(reading, used, labels_as)
            form = cls((table.width,), labels_as, table.classes, len(offer.labels), table=table)
        else:
            form = _array_form(offer.shape, labels_as, offer.classes, offer.targets)
        return replace(form, reading=reading, fitted=fitted)

    @property
    def table_digest(self) -> str | None:
        return None if self.table is None or self.reading else self.table.digest

    @property
    def terms(self) -> dict[str, Any]:
        """What a run's terms say of the data."""
        if self.variables:
            return {VARIABLES: [*map(asdict, self.variables)]}
        parts = {READING: self.reading, FITTED: self.fitted, TEXT: self.text}
        stated: dict[str, Any] = {
            key: asdict(part) for key, part in parts.items() if part is not None
        }
        stated = {TABLE: self.table_digest} if self.table_digest else stated
        return stated | ({HELD_OUT: self.held_out} if self.held_out else {})

    @property
    def awaits_survey(self) -> bool:
        return self.reading is not None and self.fitted is None

    @property
    def has_model(self) -> bool:
        return not (self.variables or self.awaits_survey)

    @property
    def target_scale(self) -> Scale:
        if self.fitted is not None:
            return self.fitted.target_scale
        return self.table.target_scale if self.table else ()

    def with_splines(self) -> "Form":
        """Give a schema's numbers the inputs of `model=additive`. A survey places its own knots."""
        if self.table is None or self.reading is not None:
            return self
        fields = (evenly_spaced(f) if type(f) is Number else f for f in self.table.fields)
        table = replace(self.table, fields=(*fields,))
        return replace(self, input_shape=(table.width,), table=table)

    def stand_ins(self) -> Examples:
        """Made-up examples, the same on the server and on every node."""
        generator, rows = torch.Generator().manual_seed(0), torch.arange(_STAND_INS)
        inputs = torch.rand(_STAND_INS, *self.input_shape, generator=generator)
        if self.vocabulary:
            inputs = (inputs > 0.5).long()
            # 0 often pads, and a model may not take an example of nothing else.
            inputs.view(_STAND_INS, -1)[:, 0] = 1
        flags = (rows % 2)[:, None].repeat(1, self.targets).float()
        return Examples(inputs, rows % 2 if self.classes else flags)


@dataclass(frozen=True)
class DeployedRecipe(Recipe):
    form: Form = field(kw_only=True)


def table_form(
    schema: str, labels: Sequence[str], labels_as: str, unused: Sequence[str] = ()
) -> Form:
    table = PublicTable.of(public_schema(schema), labels, labels_as, unused=unused)
    return Form((table.width,), labels_as, table.classes, len(table.labels), table=table)


def public_schema(path: str) -> Schema:
    if (schema := read_schema(path)).draft:
        raise InputError(
            f"The schema {path} is a draft, whose ranges and categories were taken from data. "
            "Put public ones in their place, and then delete its line draft: true."
        )
    return schema


def labels_as(task: Task | str) -> str:
    name = task if isinstance(task, str) else task.labels_as
    if name in TOKEN_TASKS and not isinstance(task, str):
        raise InputError(f"A node gives a task of your own no text. Change its labels_as={name}.")
    return name if name in (*COLUMN_TASKS, *TOKEN_TASKS) else "classification"


def network_for_node(config: Config, form: Form, task: Task | str) -> tuple[Network, list[str]]:
    """Prepare the network on made-up examples, since real ones could choose a refusal.

    It holds the whole model, so each request loads the frozen tensors too.
    """
    sample = form.stand_ins()
    if isinstance(task, str):
        deviations = [std for _, std in form.target_scale]
        task = builtin_task(form.labels_as, sample.targets, None, form.classes, deviations)
    outputs = 1 if form.labels_as == "survival" else len(form.classes) or form.targets
    model = build_model(config.model, form.input_shape, outputs, config.seed)
    trial = partial(check_model, samples=Samples(sample), config=config, original=model)
    network, found = prepare_network(model, config, task, trial)
    check_single_example(network, sample, "a node's last batch may be one")
    return network, found.warnings


def stand_in_network(config: Config, form: Form) -> Network:
    """Serves to plan and check a run whose survey has yet to find what the model takes."""
    plain = replace(config, model={"name": "linear"}, finetune=FinetuneConfig())
    return network_for_node(plain, _array_form((1,), "classification", 2, 1), "classification")[0]


_LABELS = {
    "classification": "the number of a class, counted from 0",
    "regression": "a finite number",
    "multilabel": "0 or 1",
    "survival": "a time from 0 up, and then 0 or 1",
}


def read_arrays(path: Path, *, rows_apart: bool = False) -> tuple[NDArray[Any], NDArray[Any]]:
    """Read x and y. With `rows_apart`, only shapes and types can pass a limit, and no values."""
    arrays = []
    with reading(path, "an .npz archive with the arrays x and y"), zipfile.ZipFile(path) as archive:
        if not rows_apart:
            check_archive(path)
        for name in "xy":
            with archive.open(f"{name}.npy") as file:
                arrays.append(safe_array(file, f"{path}, array {name},", may_be_empty=True))
    return arrays[0], arrays[1]


def fitted(path: Path, inputs: NDArray[Any], labels: NDArray[Any], form: Form) -> Examples:
    """Check the shapes and types of the arrays against `form`, whatever their values."""
    if form.reading is not None:
        encoding = form.reading.encoding(form.fitted or form.reading.draft(form.labels_as))
        inputs = encoding.each_scaled(form.reading.offer.arranged(path, inputs))
    if inputs.dtype.kind not in ("iu" if form.vocabulary else "f") or inputs.ndim < 2:
        remedy = (
            "Save whole numbers, a row for each example, since the policy has a vocabulary."
            if form.vocabulary
            else "Save floats, a row for each example, scaled as the model should see them. Whole "
            "numbers are for a model of your own, with a vocabulary in each node's policy. To have "
            "a run scale them, set raw in each policy, and data.prepare=private in the run."
        )
        raise InputError(f"{path}: x holds {inputs.dtype} of shape {inputs.shape}. {remedy}")
    if not form.classes and labels.ndim == 1:
        labels = labels[:, None]
    wanted = (len(inputs),) if form.classes else (len(inputs), form.targets)
    if labels.dtype.kind not in "biuf" or labels.shape != wanted:
        each = "one class number" if form.classes else f"a row of targets={form.targets} numbers"
        raise InputError(
            f"{path}: y holds {labels.dtype} of shape {labels.shape}. Save {each} for each of the "
            f"{len(inputs):,} inputs."
        )
    if inputs.shape[1:] != form.input_shape:
        raise InputError(
            f"{path}: an input has the shape {list(inputs.shape[1:])}, and the policy has "
            f"input_shape={list(form.input_shape)}. Correct either."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if form.target_scale:
            labels = finite_targets(labels.astype(np.float64), form.target_scale)
        inputs = inputs.astype(np.int64 if form.vocabulary else np.float32, order="C", copy=False)
        labels = labels.astype(np.float64 if form.classes else np.float32, order="C")
    return Examples(torch.from_numpy(inputs), torch.from_numpy(labels))


def without_faults(path: Path, examples: Examples, form: Form) -> Examples:
    """Refuse the file if any example is unusable."""
    if (bad := unusable(examples, form)).any():
        wrong = "negative or beyond the vocabulary" if form.vocabulary else "not finite"
        raise InputError(
            f"{path}: row {int(bad.int().argmax())} has an input that is {wrong}, or a label that "
            f"is not {_LABELS[form.labels_as]}. Correct it, or delete the row."
        )
    return typed(examples, form)


def unusable(examples: Examples, form: Form) -> Tensor:
    """Mark the examples whose inputs or labels do not suit `form`."""
    inputs, labels = examples.inputs.flatten(1), examples.targets
    sound = (inputs >= 0) & (inputs < form.vocabulary) if form.vocabulary else inputs.isfinite()
    if form.classes:
        labelled = (labels >= 0) & (labels < len(form.classes)) & (labels == labels.round())
    elif form.labels_as == "multilabel":
        labelled = ((labels == 0) | (labels == 1)).all(dim=1)
    elif form.labels_as == "survival":
        is_event = (labels[:, -1] == 0) | (labels[:, -1] == 1)
        labelled = is_event & (labels[:, 0] >= 0) & labels[:, 0].isfinite()
    else:
        labelled = labels.isfinite().all(dim=1)
    return ~(labelled & sound.all(dim=1))


def typed(examples: Examples, form: Form) -> Examples:
    return Examples(examples.inputs, examples.targets.long()) if form.classes else examples


_log = logging.getLogger(__name__)

# The label that torch's losses pass over.
_IGNORED = -100


def node_form(policy: Policy, labels_as: str) -> Form:
    """Build the form that the policy states, for a task that reads `labels_as`."""
    if policy.text is not None:
        return Form.of_text(own_form(policy, labels_as))
    _check_rows_stay_apart(policy)
    if policy.schema is not None:
        return table_form(policy.schema, policy.labels, labels_as, [policy.person or ""])
    if policy.is_raw:
        return Form.of_raw(Reading(offer_of(policy)), None, labels_as)
    shape = tuple(policy.input_shape or ())
    form = _array_form(shape, labels_as, policy.class_count, policy.targets or 1)
    return replace(form, vocabulary=policy.vocabulary)


def run_form(own: Form, reading: Reading, fitted: Fitted | None) -> Form:
    """The form of a node's raw data, as a run reads it. `own` is its `node_form`."""
    assert own.reading is not None
    offer = own.reading.offer
    offer.check_covers(reading.offer)
    form = Form.of_raw(reading, fitted, own.labels_as)
    if not isinstance(form.table, SurveyedTable):
        return form
    # A line that repeats the header is no row, so the run's columns must not say which lines do.
    return replace(form, table=form.table.within(offer))


def _array_form(shape: tuple[int, ...], labels_as: str, classes: int | None, targets: int) -> Form:
    if labels_as != "classification":
        return Form(shape, labels_as, (), targets)
    if classes is None:
        raise InputError(
            "The policy has no classes, and lists a task that classifies. Set classes, or list "
            "other tasks. A task of your own says how it reads labels in labels_as."
        )
    return Form(shape, labels_as, tuple(map(str, range(classes))))


def checked_examples(policy: Policy, form: Form) -> Any:
    """Read a node's data for its operator, with an error that names the first fault."""
    path = Path(policy.data or "")
    if form.text is not None:
        check_rows(policy, form.text)
        texts, unusable, units = read_node_texts(policy, form.text, rows_apart=False)
        if unusable.any():
            raise InputError(
                f"{path}: example {unusable.argmax() + 1} is unusable. Give each a line of its "
                f"own, within the limit of {LIMITS['bytes in one line']:,} bytes."
            )
        return units.holding(texts, ~unusable)
    if form.table is None:
        return without_faults(path, _read(policy, form, rows_apart=False)[0], form)
    table = _table(policy, form, rows_apart=False)
    if len(lines := table.rows[table.unusable]):
        of_schema = " that the schema lists, a number or nothing where the schema has a range"
        raise InputError(
            f"{path}: row {lines[0]} is unusable, as {len(lines):,} in all are. Each needs a label"
            f"{of_schema * (form.reading is None)}, and a cell "
            f"for each column, in UTF-8, on one line within the limit of "
            f"{LIMITS['bytes in one line']:,} bytes. Correct them, or delete them. If numbers have "
            'decimal commas, set decimal = "comma" in the policy.'
        )
    units = _units(policy, table)
    if units.codes is not None and len(lines := table.rows[units.codes < 0]):
        raise InputError(
            f"{path}: row {lines[0]} names no person in {policy.person!r}, as {len(lines):,} in "
            "all do. Correct them, or delete them."
        )
    return units.holding(_examples_in(table), ~table.unusable)


def private_examples(
    policy: Policy, form: Form, task: FedTask | None = None, *, held_out: bool = False
) -> Any:
    """Read what a node trains on, or holds out. Never raise, because the server would see it."""
    try:
        if form.text is not None:
            return _private_texts(policy, form.text, task)
        examples, bad, units = _read(policy, form, rows_apart=policy.protects_examples)
    except Exception as error:
        _log.error("The node has no examples to train on. %s", cause_of(error))
        return (form.text or form).stand_ins()[:0]
    if bad.any():
        _log.warning("%d rows of %s are unusable, and add nothing.", bad.sum(), policy.data)
    bad = bad | torch.from_numpy(units.held_out(form.held_out) != held_out)
    if held_out or policy.person or not policy.protects_examples:
        return units.holding(typed(examples, form), ~bad.numpy())
    # The count is public, so the rows stay. Clipping turns a NaN gradient into zero.
    examples.inputs[bad] = 0 if form.vocabulary else torch.nan
    examples.targets[bad] = (_IGNORED if form.vocabulary else 0) if form.classes else torch.nan
    return typed(examples, form)


def _private_texts(policy: Policy, form: TextForm, task: FedTask | None) -> Any:
    texts, bad, units = read_node_texts(policy, form, rows_apart=policy.protects_examples)
    # DP-SGD takes each example alone. Elsewhere one that raises would cost the whole update, which
    # is clipped whichever rows it comes from.
    if task and not policy.protects_examples:
        cause = ""
        for row in np.flatnonzero(~bad):
            try:
                task.encoded(*texts[row : row + 1].read())
            except Exception as error:
                bad[row], cause = True, cause or f"Example {row + 1}: {cause_of(error)}"
        if cause:
            _log.warning("%s", cause)
    if bad.any():
        _log.warning("%d rows of %s are unusable, and add nothing.", bad.sum(), policy.data)
    # Where their count is public, the rows stay.
    return texts if policy.protects_examples and not policy.person else units.holding(texts, ~bad)


def private_cells(policy: Policy, form: Form) -> Any:
    """Read rows as they are written: all for a description, and for a survey those that train."""
    apart, path = policy.protects_examples, Path(policy.data or "")
    columns = node_columns(policy, form, rows_apart=apart) if form.table else {}
    ids = [
        i for part in columns.get(folded(policy.person or ""), ()) for i in part.text().to_pylist()
    ]
    people = Units.of_people(ids, policy.decimal) if policy.person else None
    if form.variables:
        cells = cells_in(form.variables, [columns[folded(each.name)] for each in form.variables])
        return (people or Units(len(cells))).holding(cells, np.ones(len(cells), bool))
    reading = form.reading
    assert reading is not None
    features: Any
    if form.table is None:
        inputs, targets = read_arrays(path, rows_apart=apart)
        bad = unusable(fitted(path, inputs, targets, form), form).numpy()
        features, labels = reading.offer.arranged(path, inputs), []
        targets = targets.reshape(len(inputs), -1).astype(np.float64)
    else:
        features = [columns[folded(name)] for name in reading.offer.features]
        labels = columns[folded(reading.offer.labels[0])]
        targets = np.column_stack(
            [
                joined([form.table.target_values(name, part) for part in columns[folded(name)]])
                for name in form.table.labels
            ]
        )
        bad = np.isnan(targets).any(axis=1)
    outline, rows = reading.outline(form.labels_as), np.arange(len(bad))
    how: Any = {"is_exact": lambda column: reading.is_exact(column.name), "as_one": reading.as_one}
    cells, units = (
        cells_of(outline, features, labels, targets, rows, **how),
        people or Units(len(bad)),
    )
    return units.holding(cells, ~(bad | units.held_out(form.held_out)))


def node_columns(policy: Policy, form: Form, *, rows_apart: bool) -> dict[str, list[Column]]:
    """Read each column of a node's table in parts, by its folded name."""
    assert form.table is not None
    batches = [*read_node_columns(Path(policy.data or ""), form.table, **_how(policy, rows_apart))]
    return {key: [batch[key] for batch in batches] for key in batches[0]}


def _read(policy: Policy, form: Form, *, rows_apart: bool) -> tuple[Examples, Tensor, Units]:
    """Read every row, and mark those that are unusable."""
    if form.table is not None:
        table = _table(policy, form, rows_apart=rows_apart)
        return _examples_in(table), torch.from_numpy(table.unusable), _units(policy, table)
    path = Path(policy.data or "")
    examples = fitted(path, *read_arrays(path, rows_apart=rows_apart), form)
    return examples, unusable(examples, form), Units(len(examples))


def _table(policy: Policy, form: Form, *, rows_apart: bool) -> NodeTable:
    assert form.table is not None
    return read_node_table(Path(policy.data or ""), form.table, **_how(policy, rows_apart))


def _how(policy: Policy, rows_apart: bool) -> dict[str, Any]:
    stated = {"decimal": policy.decimal, "person": policy.person}
    return stated | {"header": policy.header is not False, "rows_apart": rows_apart}


def _units(policy: Policy, table: NodeTable) -> Units:
    if not policy.person:
        return Units(len(table.inputs))
    return Units.of_people(table.persons.tolist(), policy.decimal)


def _examples_in(table: NodeTable) -> Examples:
    return Examples(torch.from_numpy(table.inputs), torch.from_numpy(table.targets))


def _check_rows_stay_apart(policy: Policy) -> None:
    known = FORMATS.get(format_of(Path(policy.data or "")))
    if policy.protects_examples and known and known.read_rows is None:
        raise InputError(
            f"One row of {policy.data} could change how the others are read, which dp_sgd does "
            "not allow. Save it as CSV or JSON Lines."
        )
