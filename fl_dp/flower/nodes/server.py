"""A deployed run, as `fl-dp submit` or a ServerApp conducts it, with held-out data and no more."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from flwr.serverapp import Grid

from fl_dp.base.atomic import expanded
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config, DataConfig
from fl_dp.base.errors import InputError, NotTheSameRun
from fl_dp.base.notes import Note
from fl_dp.data.choice import load_data
from fl_dp.data.examples import AnyExamples, Data, Examples, Partition, Records
from fl_dp.data.keys import check_survival, folded
from fl_dp.data.limits import check_limit
from fl_dp.data.raw import as_records
from fl_dp.data.splits import rows_by_name
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.files import is_table
from fl_dp.data.tables.loading import read_tables
from fl_dp.data.tables.splines import with_splines
from fl_dp.data.tables.texts import read_texts, text_encoding, with_roles
from fl_dp.experiments.closing import closing_queries, leaves_odds_raw
from fl_dp.experiments.loop import Run
from fl_dp.experiments.preparation import Setup, check_score_names
from fl_dp.experiments.queries import (
    Preparing,
    explaining_width,
)
from fl_dp.federation.defaults import (
    Federation,
    model_kind,
    with_rates,
    with_schedule,
)
from fl_dp.federation.inquiry import NoAnswer
from fl_dp.federation.round import Round
from fl_dp.federation.secure_sum import check_secure_sum
from fl_dp.federation.unused_keys import warned_of_unused_keys
from fl_dp.flower.consortium.study import Study
from fl_dp.flower.nodes.engine import BudgetsSpent, DeployedEngine
from fl_dp.flower.nodes.enrolment import deployable, deployment_record, enrolled, with_count
from fl_dp.flower.nodes.examples import (
    DeployedRecipe,
    Form,
    fitted,
    labels_as,
    network_for_node,
    read_arrays,
    stand_in_network,
    table_form,
    without_faults,
)
from fl_dp.flower.nodes.policy import TARGET
from fl_dp.flower.nodes.roster import Roster, Submission, how_to_name_nodes
from fl_dp.flower.nodes.survey import Survey, check_no_lost_survey, keys_set, needs_survey
from fl_dp.flower.nodes.terms import lasting_terms
from fl_dp.flower.nodes.texts import TextForm, fed_network
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.planning import check_can_run, make_plan
from fl_dp.results.checkpoint import Checkpoint, restore_frozen
from fl_dp.results.folder import Row, claimed
from fl_dp.results.outcome import Result
from fl_dp.results.resume import kept_noise, kept_strategy, resumed_config
from fl_dp.training.algorithms import (
    Algorithm,
    check_sends_whole,
    clipped_sizes,
    requested_algorithm,
    sums,
)
from fl_dp.training.evaluation import evaluate
from fl_dp.training.modelling import pinned_base, requested_task
from fl_dp.training.models import build_model
from fl_dp.training.network import Network
from fl_dp.training.preparation import explained
from fl_dp.training.pretrained import PRETRAINED_CAVEAT, Pretrained
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Regression
from fl_dp.training.text_choice import suggested_text_task, with_models_tags

_CAVEAT = Note("deployed")
_WHAT_IT_TAKES = (
    "In a deployment, data=file takes data.path alone, for an .npz file of held-out examples. For "
    "tables, set data.schema to the public schema that the nodes' policies name, or data.label if "
    "they name none."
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
    *("time", "person", "person_sites", "test_fraction"),
}
_TEXT_KEYS = (_TABLE_KEYS - {"schema", "time"}) | {"text", "max_length", "classes"}
# Scoring text is dear, and so many examples show the scores' names.
_TRIED = 16

_CUT_SHORT = "may have replied, but the server was stopped during the round."


def servers_data(config: Config, labels_as: str) -> tuple[Data, Form]:
    if config.data.name == "file" and config.data.schema is not None:
        data, form = _table(config.data, labels_as)
    elif config.data.name == "file":
        data, form = _arrays(config.data, labels_as, own_model=TARGET in config.model)
    else:
        data = load_data(config.data, labels_as)
        shape = tuple(data.tensors("A deployment")[1].inputs.shape[1:])
        form = Form(shape, labels_as, data.classes)
    if config.model.get("name") == "additive":
        data, form = with_splines(data), form.with_splines()
    return replace(data, train=data.train[:0], caveats=()), form


def _arrays(config: DataConfig, labels_as: str, *, own_model: bool) -> tuple[Data, Form]:
    if not config.path or keys_set(config) - {"path", "missing", "test_fraction"}:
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
    for key in sorted(keys_set(config) - _TABLE_KEYS):
        raise InputError(
            f"data.{key} has no use in a deployment, where data.path is the server's held-out "
            "table and the schema says how every node reads its own. Leave it out."
        )
    form = table_form(config.schema or "", config.labels, labels_as, [*config.ignore, *config.ids])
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
    if (path := _held_out_table(config)) is None:
        return data, form
    ids = [name for name in table.schema.columns if folded(name) in map(folded, config.ids)]
    plain = replace(config, person=None, ignore=[*config.ignore, *ids])
    source = read_tables([path], plain, labels_as)
    rows, targets = np.arange(len(source.targets)), table.scaled(source.targets, 0)
    held_out = Examples(
        torch.from_numpy(source.inputs(rows, 0)[0]), torch.from_numpy(targets).to(none.targets)
    )
    groups = {column: rows_by_name(*named) for column, named in source.groups.items()}
    return replace(data, held_out=held_out, held_out_groups=groups), form


def _held_out_table(config: DataConfig) -> Path | None:
    if config.path is None:
        if config.groups:
            raise InputError("data.groups are scored on held-out rows. Give them in data.path.")
        return None
    path = expanded(config.path)
    if not path.exists() or not is_table(path):
        raise InputError(
            f"data.path={config.path} is no table. Give one of held-out rows, or leave it out "
            "for a run without scores."
        )
    return path


@dataclass(frozen=True)
class _DeployedSetup(Setup):
    nodes: tuple[int, ...] = ()
    # What the terms say of the data.
    table: str | None = None

    def fingerprint(self) -> str:
        """Digest the nodes and their places too, since the account is kept by place."""
        plan, layout = self.recipe.plan, self.recipe.network.layout
        described = (plan.digest, layout.shapes, self.nodes, plan.client_sizes.tolist())
        return hashlib.sha256(f"{described!r}{self.table or ''}".encode()).hexdigest()


class _DeployedRun(Run):
    """A run whose budgets are the nodes' own, so that only the engine learns they are spent."""

    def __init__(self, setup: Setup, folder: Path, roster: Roster) -> None:
        super().__init__(setup, folder)
        self._roster = roster

    def _row(self, ended: Round, diagnostics: Diagnostics) -> Row:
        for client in ended.awaited if ended.forfeited else ():
            self._roster.standing[self._roster.nodes[client]] = "unused", _CUT_SHORT
        self._state.attendance.append(self._roster.roll_call(ended))
        return super()._row(ended, diagnostics)

    def _close(self, engine: Any) -> None:
        try:
            super()._close(engine)
        except NoAnswer as failure:
            raise self._roster.failure(str(failure)) from None

    def _rounds(self, engine: Any, *rest: Any) -> str:
        try:
            return str(engine.ending(super()._rounds(engine, *rest)))
        except BudgetsSpent:
            return "budget_exhausted"


def run_deployed(
    grid: Grid | Study,
    config: Config,
    asked: Asked,
    folder: Path,
    timeout: object,
    submission: Submission,
) -> Result:
    """Run `config` on real nodes. `timeout` is the seconds to wait for them or their replies."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"reply-timeout={timeout!r} is not valid. Give a number of seconds.")
    folder = Path(config.resume or folder).absolute()
    check_no_lost_survey(folder)
    idle: list[str] = []
    config = warned_of_unused_keys(resumed_config(config, asked.overrides), asked, idle.append)
    if isinstance(grid, Study) and not config.resume:
        config = with_count(config, grid.names.values())
    config = deployable(config)
    check_can_run(config)
    resumed = Checkpoint.load(folder) if config.resume else None
    task, algorithm = requested_task(config, None, None), requested_algorithm(config)
    check_sends_whole(algorithm, "Real nodes")
    if config.data.labels or config.data.time:
        check_survival(config.data, labels_as(task))
    work = None
    if config.is_pretrained:
        config, work = _text_work(config, task, algorithm, resumed)
    elif not needs_survey(config, asked, resumed):
        work = _tried(config, task, algorithm, *servers_data(config, labels_as(task)))
    with claimed(folder, resuming=config.resume is not None):
        roster = Roster(cast(Grid, grid), timeout)
        places, connected = enrolled(roster, config, folder, submission)
        sizes = [places.examples.get(node, 0) for node in roster.nodes]
        federation = Federation(len(sizes), sizes, model_kind(config), real_server=True)
        config = with_schedule(config, federation)
        planned = partial(_recipe, config, federation, roster, resumed)
        preparing = Preparing()
        if work is None:
            survey = Survey.of(
                config, labels_as(task), roster, sizes, resumed, summed=sums(algorithm)
            )
            if survey.is_open:
                # What can be refused is refused now, while it costs nothing.
                draft = planned(_drafted(config, task, algorithm, survey), survey.preparing)
                survey = survey.asked(roster, draft, places, folder)
                places = replace(places, survey_epsilon=survey.epsilon)
            with survey.stating_its_cost():
                data, form, found = survey.data()
                with explaining_width(survey.preparing, data, own_model=TARGET in config.model):
                    work = _tried(config, task, algorithm, data, form)
            preparing, idle = survey.preparing, [*idle, *found]
        recipe, form = planned(work, preparing), work.form
        names, caveats = tuple(map(roster.name, roster.nodes)), (_CAVEAT, *work.data.caveats)
        no_rows = Partition(np.empty(0, np.int64), np.zeros(len(sizes) + 1, np.int64))
        setup = _DeployedSetup(
            recipe,
            replace(work.data, owner_names=names, caveats=caveats),
            no_rows,
            warnings=(*idle, *work.warnings),
            score_names=work.scores,
            pretrained=work.pretrained,
            preparing=preparing,
            deployment=deployment_record(roster, places),
            nodes=tuple(roster.nodes),
            table=lasting_terms(json.dumps(form.terms))
            if form.reading or form.text
            else form.table_digest,
        )
        try:
            run = _DeployedRun(setup, folder, roster)
        except NotTheSameRun as error:
            nodes = f" The nodes must be the same too. {how_to_name_nodes(folder)}"
            raise InputError(f"{error}{nodes * (not roster.names)}") from None
        # Only now, when a resumed run's checkpoint has vouched for them.
        places.save(folder)
        engine = DeployedEngine(roster, recipe)
        if connected < engine.quorum:
            raise roster.failure(
                f"resume: {connected} of the run's nodes are online, and a round needs "
                f"{engine.quorum}. Start more of them, or start a new run."
            )
        return run.train(nullcontext(engine), lambda row: engine.check_can_go_on(row["round"]))


@dataclass(frozen=True)
class _Work:
    """The server's data, with a network that takes it."""

    data: Data
    form: Form
    network: Network
    algorithm: Algorithm
    scores: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    pretrained: Pretrained | None = None


def _tried(config: Config, task: Task | str, algorithm: Algorithm, data: Data, form: Form) -> _Work:
    network, warnings = network_for_node(config, form, task)
    return _scored(config, _Work(data, form, network, algorithm, (), warnings), data.held_out)


def _scored(config: Config, work: _Work, examples: AnyExamples) -> _Work:
    network = work.network
    with explained(network, examples):
        scores = evaluate(network, network.initial, examples, config.train.batch_size).scores
    check_score_names(list(scores))
    clipped_sizes(work.algorithm, network.layout, config)
    return replace(work, scores=tuple(scores))


def _text_work(
    config: Config, task: Task | str, algorithm: Algorithm, resumed: Checkpoint | None
) -> tuple[Config, _Work]:
    """Return the config with its model's commit, its task and any tags, and the work."""
    if not isinstance(task, str):
        raise InputError("A node gives a task of your own no text. Choose a built-in one.")
    for key in sorted(keys_set(config.data) - _TEXT_KEYS):
        raise InputError(
            f"data.{key} has no use in a deployment, where data.path is the server's held-out "
            "text and each node's policy says how it reads its own. Leave it out."
        )
    config, base = pinned_base(config)
    assert base is not None
    if task == "auto":
        task = suggested_text_task(config, None, base, None) or "classification"
    config = with_models_tags(config, None, base) if task == "tagging" else config
    config = replace(config, task={"name": task})
    fed = fed_network(config, base, TextForm.of(config.data, task))
    if resumed is not None:
        restore_frozen(fed.network.resident, resumed, Path(config.resume or ""))
    data = _held_out_texts(config.data, fed.form)
    work = _Work(data, Form.of_text(fed.form), fed.network, algorithm, (), fed.warnings)
    return config, _scored(config, replace(work, pretrained=fed.pretrained), data.held_out[:_TRIED])


def _held_out_texts(config: DataConfig, form: TextForm) -> Data:
    none, encoding = Records.of([]), text_encoding(with_roles(config, form.task).texts, form.task)
    data = Data(none, none, form.classes, caveats=(PRETRAINED_CAVEAT,), encoding=encoding)
    if (path := _held_out_table(config)) is None:
        return data
    source = read_texts([path], replace(config, person=None), form.task)
    texts, read_as = source.inputs(np.arange(len(source.targets)), 0)
    held_out = as_records([*texts], torch.from_numpy(source.targets))
    groups = {column: rows_by_name(*named) for column, named in source.groups.items()}
    return replace(data, held_out=held_out, held_out_groups=groups, encoding=read_as)


def _drafted(config: Config, task: Task | str, algorithm: Algorithm, survey: Survey) -> _Work:
    """Try the run before its survey, as far as it does not hang on what that will find."""
    data, form, _ = survey.data()
    fits_any = isinstance(task, str) and not (TARGET in config.model or config.finetune.weights)
    if fits_any or form.table is None:
        return _tried(config, task, algorithm, data, form)
    build_model(config.model, form.input_shape, 2, config.seed)
    return _Work(data, form, stand_in_network(config, form), algorithm)


def _recipe(
    config: Config,
    federation: Federation,
    roster: Roster,
    resumed: Checkpoint | None,
    work: _Work,
    preparing: Preparing,
) -> DeployedRecipe:
    """Choose the rates, the queries and the noise. What a survey found sets only the first."""
    network, algorithm, sizes = work.network, work.algorithm, federation.sizes
    is_own = TARGET in config.model or config.is_pretrained
    obstacle = "a model of your own is never altered after training" if is_own else None
    queries = preparing.queries + closing_queries(
        config,
        network,
        sizes,
        preparing.queries,
        resumed,
        obstacle=obstacle,
        real_server=True,
        summed=sums(algorithm),
    )
    kind = type(network.task)
    regression, raw_odds = issubclass(kind, Regression), leaves_odds_raw(kind, network, queries)
    size = sum(network.layout.sizes)
    config = with_rates(config, federation, size, regression=regression, raw_odds=raw_odds)
    plan = make_plan(
        config,
        clipped_sizes(algorithm, network.layout, config),
        sizes,
        kept_noise(config, resumed),
        names=tuple(map(roster.name, roster.nodes)),
        summed=sums(algorithm),
        kept_strategy=kept_strategy(resumed),
        real_server=True,
        queries=queries,
    )
    check_secure_sum(plan)
    # Any real node may fail or decline, so the planned ε cannot count on a full cohort.
    plan = replace(plan, planned_replies=max(plan.min_replies, 1))
    form = replace(work.form, held_out=config.data.test_fraction * bool(config.evaluate.epsilon))
    return DeployedRecipe(config, plan, network, algorithm, form=form)
