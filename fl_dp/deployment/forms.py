"""What is public about a run's examples, and the network that follows from that alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fl_dp.config.schema import Config
from fl_dp.core.recipe import Recipe
from fl_dp.data.examples import Examples
from fl_dp.data.keys import COLUMN_TASKS
from fl_dp.data.public_table import PublicTable
from fl_dp.data.schema import read_schema
from fl_dp.errors import InputError
from fl_dp.learning.models import build_model
from fl_dp.learning.network import Network
from fl_dp.learning.preflight import check_model, check_single_example
from fl_dp.learning.samples import Samples
from fl_dp.tasks.base import Task
from fl_dp.tasks.choice import builtin_task

_STAND_INS = 4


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

    @property
    def table_digest(self) -> str | None:
        return None if self.table is None else self.table.digest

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
    table = PublicTable.of(read_schema(schema), labels, labels_as, unused=unused)
    if table.schema.draft:
        raise InputError(
            f"The schema {schema} is a draft, whose ranges and categories were taken from data. "
            "Put public ones in their place, and then delete its line draft: true."
        )
    return Form((table.width,), labels_as, table.classes, len(table.labels), table=table)


def labels_as(task: Task | str) -> str:
    name = task if isinstance(task, str) else task.labels_as
    if name == "language_model":
        raise InputError(
            "A node's examples have a label each. Use another task than language_model."
        )
    return name if name in COLUMN_TASKS else "classification"


def tried_network(config: Config, form: Form, task: Task | str) -> tuple[Network, list[str]]:
    """The network, and what to warn of. A trial on real examples would let them choose a refusal.

    It holds the whole model, so each request loads the frozen tensors too.
    """
    sample = form.stand_ins()
    if isinstance(task, str):
        deviations = [std for _, std in form.table.target_scale] if form.table else []
        task = builtin_task(form.labels_as, sample.targets, None, form.classes, deviations)
    outputs = len(form.classes) or form.targets
    model = build_model(config.model, form.input_shape, outputs, config.seed)
    network = Network(model, config, task)
    found = check_model(network, Samples(sample), config, model)
    warnings = found.warnings
    if found.constants:
        network = Network(model, config, task, constants=found.constants)
        check_model(network, Samples(sample), config, model)
        warnings.append(
            f"The buffers {', '.join(found.constants)} did not change in a trial of training, and "
            "are frozen. If they are not constants, write to them at every step."
        )
    network.keep_padding(found.padding)
    check_single_example(network, sample, "a node's last batch may be one")
    return network, warnings
