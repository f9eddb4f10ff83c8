"""Reads a node's text, each row by its own cells."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.examples import Records
from fl_dp.data.keys import folded
from fl_dp.data.splits import Mask
from fl_dp.data.tables.columns import codes_of
from fl_dp.data.tables.files import format_of, read_rows
from fl_dp.data.tables.layouts import Wanted
from fl_dp.data.tables.node_tables import by_cell
from fl_dp.data.tables.text_cells import BadCell, as_words, tagged
from fl_dp.data.tables.texts import READERS, cells_for, read_texts, with_roles
from fl_dp.flower.nodes.policy import Policy
from fl_dp.flower.nodes.texts import TextForm
from fl_dp.flower.nodes.units import Units


def own_form(policy: Policy, task: str) -> TextForm:
    if format_of(Path(policy.data or "")) not in ("json lines", "parquet"):
        raise InputError(
            f"A text may have several lines, so one row of {policy.data} could pass for several. "
            "Save it as JSON Lines or Parquet."
        )
    return TextForm.of(_columns(policy), task)


def _columns(policy: Policy) -> DataConfig:
    known: Any = {key: getattr(policy, key) for key in ("text", "label", "classes", "max_length")}
    return DataConfig(name="file", path=policy.data, person=policy.person, **known)


def check_rows(policy: Policy, form: TextForm) -> None:
    """For the operator: read the file as a simulation does, which names the first fault."""
    read_texts([Path(policy.data or "")], _columns(policy), form.task)


def read_node_texts(
    policy: Policy, form: TextForm, *, rows_apart: bool
) -> tuple[Records, Mask, Units]:
    """Read each row by its own cells. One that is unusable is None, which gives no gradient."""
    config = with_roles(_columns(policy), form.task)
    wanted = Wanted(
        [*config.texts, *config.labels, *config.ids], (), 1, not rows_apart, config.texts
    )
    rows: list[Any] = []
    people: list[str] = []
    for batch in read_rows(Path(policy.data or ""), config, wanted):
        table = {folded(column.name): by_cell(column, None) for column in batch}
        cells = [table[folded(name)].text().to_pylist() for name in wanted.names]
        if form.task == "classification":
            named = [(name,) for name in form.classes]
            cells[form.texts] = codes_of(table[folded(config.labels[0])], named).tolist()
        people += cells.pop() if policy.person else []
        rows += [_example(form, row) for row in zip(*cells, strict=True)]
    units = Units.of_people(people, None) if policy.person else Units(len(rows))
    return Records.of(rows), np.array([row is None for row in rows], bool), units


def _example(form: TextForm, cells: tuple[Any, ...]) -> Any:
    texts, label = cells[: form.texts], cells[-1]
    if not all(texts) or (form.task == "classification" and label < 0):
        return None
    with suppress(BadCell):
        if form.task == "tagging":
            return tagged(as_words(texts[0]), label, form.classes)
        read = tuple(map(READERS[cells_for(form.task)], texts))
        inputs = read if form.texts > 1 else read[0]
        return (inputs, label) if form.task == "classification" else inputs
    return None
