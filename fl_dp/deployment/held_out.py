"""The server's own data: the form of the nodes' examples, and any to score the model on."""

from dataclasses import replace

import numpy as np
import torch

from fl_dp.atomic import expanded
from fl_dp.config.schema import Config, DataConfig
from fl_dp.data.examples import Data, Examples
from fl_dp.data.limits import check_limit
from fl_dp.data.loading import load_data
from fl_dp.data.public_table import publicly_scaled
from fl_dp.data.splits import rows_by_name
from fl_dp.data.table_encoding import TableEncoding
from fl_dp.data.table_files import is_table
from fl_dp.data.tables import read_tables
from fl_dp.deployment.array_files import fitted, read_arrays, without_faults
from fl_dp.deployment.forms import Form, table_form
from fl_dp.deployment.policy import TARGET
from fl_dp.errors import InputError
from fl_dp.notes import Note

_CAVEAT = Note("deployed")
_WHAT_IT_TAKES = (
    "In a deployment, data=file takes data.path alone, for an .npz file of held-out examples. For "
    "tables, set data.schema to the public schema that the nodes' policies name."
)
_TABLE_KEYS = {
    "path",
    "schema",
    "label",
    "header",
    "columns",
    "decimal",
    "missing",
    "ignore",
    "groups",
}


def servers_data(config: Config, labels_as: str) -> tuple[Data, Form]:
    if config.data.name == "file" and config.data.schema is not None:
        data, form = _table(config.data, labels_as)
    elif config.data.name == "file":
        data, form = _arrays(config.data, labels_as, own_model=TARGET in config.model)
    else:
        data = load_data(config.data, labels_as)
        shape = tuple(data.tensors("A deployment")[1].inputs.shape[1:])
        form = Form(shape, labels_as, data.classes)
    return replace(data, train=data.train[:0], caveats=(_CAVEAT,)), form


def _arrays(config: DataConfig, labels_as: str, *, own_model: bool) -> tuple[Data, Form]:
    if not config.path or _keys_set(config) - {"path", "missing"}:
        raise InputError(_WHAT_IT_TAKES)
    path = expanded(config.path)
    if is_table(path):
        raise InputError(_WHAT_IT_TAKES)
    inputs, labels = read_arrays(path)
    if not inputs.size:
        raise InputError(f"data.path={config.path} is empty. Give it examples of every class.")
    vocabulary = 2**31 if own_model and inputs.dtype.kind in "iu" else None
    form = Form(inputs.shape[1:], labels_as, vocabulary=vocabulary)
    if labels_as == "classification":
        numbers = labels[np.isfinite(labels)] if labels.dtype.kind in "biuf" else np.zeros(0)
        classes = max(2, int(numbers.max(initial=0)) + 1)
        check_limit("classes", classes, f"data.path={config.path}", "Number the classes from 0.")
        form = replace(form, classes=tuple(map(str, range(classes))))
    elif labels.ndim > 1:
        form = replace(form, targets=max(1, labels.shape[1]))
    examples = without_faults(path, fitted(path, inputs, labels, form), form)
    names = () if form.classes else tuple(f"y{n}" for n in range(form.targets))
    return Data(examples, examples, form.classes, target_names=names), form


def _table(config: DataConfig, labels_as: str) -> tuple[Data, Form]:
    for key in sorted(_keys_set(config) - _TABLE_KEYS):
        raise InputError(
            f"data.{key} has no use in a deployment, where data.path is the server's held-out "
            "table and the schema says how every node reads its own. Leave it out."
        )
    form = table_form(config.schema or "", config.labels, labels_as, config.ignore)
    table, none = form.table, form.stand_ins()[:0]
    assert table is not None
    columns = tuple(table.schema.columns), tuple(table.labels)
    data = Data(
        none,
        none,
        table.classes,
        target_names=table.target_names,
        target_scale=table.target_scale,
        encoding=TableEncoding(table.fields, *columns, config.header, config.decimal, public=True),
    )
    if config.path is None:
        if config.groups:
            raise InputError("data.groups are scored on held-out rows. Give them in data.path.")
        return data, form
    path = expanded(config.path)
    if not path.exists() or not is_table(path):
        raise InputError(
            f"data.path={config.path} is no table. Give one of held-out rows, or leave it out "
            "for a run without scores."
        )
    source = read_tables([path], config, labels_as)
    rows, targets = np.arange(len(source.targets)), source.targets
    if table.target_ranges:
        targets = publicly_scaled(targets, table.target_ranges, 0, table.normalize)
    held_out = Examples(
        torch.from_numpy(source.inputs(rows, 0)[0]), torch.from_numpy(targets).to(none.targets)
    )
    groups = {column: rows_by_name(*named) for column, named in source.groups.items()}
    return replace(data, held_out=held_out, held_out_groups=groups), form


def _keys_set(config: DataConfig) -> set[str]:
    # Nothing is split here, and stored runs have the old way of splitting.
    defaults = vars(DataConfig(name="file", stratify=config.stratify))
    return {key for key, value in vars(config).items() if value != defaults[key]}
