"""The server's side of private preparation on nodes: their offers, the survey, and its data."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fl_dp.base.atomic import expanded
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import Config, DataConfig, validated
from fl_dp.base.errors import InputError, RunError, cause_of
from fl_dp.base.notes import Note
from fl_dp.data.examples import Data, Examples
from fl_dp.data.keys import COLUMN_TASKS, check_roles, folded, listed
from fl_dp.data.limits import check_settings_size
from fl_dp.data.splits import rows_by_name
from fl_dp.data.survey.applying import TooSmall, too_small
from fl_dp.data.survey.survey import Findings
from fl_dp.data.tables.columns import wanted_columns
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.files import is_table, read_table
from fl_dp.data.tables.layouts import lacking
from fl_dp.data.tables.loading import groups_of
from fl_dp.data.tables.node_tables import encoded_rows
from fl_dp.data.tables.splines import with_splines
from fl_dp.experiments.queries import (
    Preparing,
    check_suits_weights,
    survey_queries,
    surveyed,
    takes_one_scale,
    too_few_units,
)
from fl_dp.federation.engines.base import ClientStates
from fl_dp.federation.inquiry import Inquiry, NoAnswer
from fl_dp.flower.nodes.engine import DeployedEngine
from fl_dp.flower.nodes.examples import (
    READING,
    DeployedRecipe,
    Form,
    fitted,
    read_arrays,
    without_faults,
)
from fl_dp.flower.nodes.messages import explained
from fl_dp.flower.nodes.offers import OFFER, Offer
from fl_dp.flower.nodes.raw import Reading
from fl_dp.flower.nodes.roster import Places, Roster
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.combinations import has_gaussian_noise, is_calibrated
from fl_dp.privacy.query_costs import Prices
from fl_dp.privacy.spending import SpendingLog
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import CHECKPOINT, PLACES

_ARRAY_KEYS = {"path", "normalize", "missing", "test_fraction"}
_TABLE_KEYS = _ARRAY_KEYS | {"label", "header", "columns", "decimal", "ignore", "groups"}
_TABLE_KEYS |= {"categorical", "classes", "time", "person", "person_sites"}
_SCALED = "floats that each node has scaled by public constants"
_PUBLIC = {
    "data.schema": "a schema in each policy and as data.schema, which `fl-dp schema` drafts",
    "data.classes": "data.classes",
    _SCALED: _SCALED,
}


def keys_set(config: DataConfig) -> set[str]:
    # Nothing is split or prepared from records here, and stored runs have the old ways of both.
    defaults = vars(DataConfig(name="file", stratify=config.stratify, prepare=config.prepare))
    return {key for key, value in vars(config).items() if value != defaults[key]}


def needs_survey(config: Config, asked: Asked, resumed: Checkpoint | None) -> bool:
    """Whether the nodes' data is raw. Arrays are taken to be scaled, unless the run says so."""
    data = config.data
    if resumed is not None:
        return READING in resumed.preparation
    if data.name != "file" or data.schema is not None or data.text is not None:
        return False
    has_table = bool(data.labels) and (data.path is None or is_table(expanded(data.path)))
    if not (has_table or asked.named.get("data.prepare") == "private"):
        return False
    if data.prepare != "private":
        raise InputError(
            "No node gives the exact statistics of data.prepare=exact. Leave it out, or set "
            "data.schema."
        )
    if not has_table and data.path and is_table(expanded(data.path)):
        raise InputError("data.label is not set. Name the label that the nodes' policies have.")
    for key in sorted(keys_set(data) - (_TABLE_KEYS if has_table else _ARRAY_KEYS)):
        raise InputError(
            f"data.{key} has no use in a deployment on {'tables' if has_table else 'arrays'}, "
            "where data.path has the server's held-out examples. Leave it out."
        )
    if data.groups and data.path is None:
        raise InputError("data.groups are scored on held-out rows. Give them in data.path.")
    return True


def check_no_lost_survey(folder: Path) -> None:
    """Refuse a folder whose survey is in no checkpoint, as no ε stated there would include it."""
    epsilon = None
    with suppress(OSError, ValueError, KeyError, TypeError):
        epsilon = float(json.loads((folder / PLACES).read_bytes())["survey_epsilon"])
    if epsilon is not None and not (folder / CHECKPOINT).exists():
        raise InputError(
            f"The run in {folder} ended before its first checkpoint, and cannot go on. "
            f"{_cost(epsilon)} Start a new run in another folder."
        )


def _cost(epsilon: float) -> str:
    return (
        f"Its survey may have spent ε={epsilon:.3g}. Each node's ledger has what it did "
        "spend, which is nothing if it declined, and no other run's ε does."
    )


@dataclass(frozen=True)
class _Preparing(Preparing):
    """A resumed run needs the offers too, and the nodes that made them may be gone."""

    reading: Reading = field(kw_only=True)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {READING: asdict(self.reading)}


@dataclass(frozen=True)
class Survey:
    """A run's survey of its nodes: planned from public facts, and then asked once."""

    config: Config
    labels_as: str
    preparing: _Preparing
    # Until it has been asked.
    prices: Prices | None = None
    # What it has cost, if this process asked it.
    epsilon: float | None = None

    @classmethod
    def of(
        cls,
        config: Config,
        labels_as: str,
        roster: Roster,
        sizes: Sequence[int],
        resumed: Checkpoint | None,
        *,
        summed: bool,
    ) -> "Survey":
        if resumed is not None:
            reading = validated(Reading, resumed.preparation[READING])
            done = _Preparing(**vars(Preparing.of(resumed)), reading=reading)
            return cls(config, labels_as, done)
        data, offer = config.data, _agreed(offers_of(roster), config.data)
        if labels_as in COLUMN_TASKS and lacking(data.categorical, data.labels) != data.labels:
            raise InputError("data.categorical names a target, which is a number. Take it out.")
        classes = () if labels_as in COLUMN_TASKS else data.class_names
        reading = Reading(offer, (*data.categorical,), classes, data.normalize, offer.pixels)
        if not reading.outline(labels_as).columns:
            return cls(config, labels_as, _Preparing(reading=reading))
        remedy = "data.schema" if offer.is_table else _SCALED
        with _ways_out(config):
            if not has_gaussian_noise(config):
                raise too_small("Private preparation needs Gaussian noise.", remedy)
            prices = Prices.of(config, sizes, real_server=True, summed=summed)
            if not offer.is_table and takes_one_scale(prices, reading.outline(labels_as)):
                reading = replace(reading, as_one=True)
            outline = reading.outline(labels_as)
            queries = survey_queries(prices, outline, has_target=is_calibrated(config.dp))
            if not queries:
                raise too_few_units(prices, outline, remedy)
        return cls(config, labels_as, _Preparing(queries, reading=reading), prices)

    @property
    def is_open(self) -> bool:
        return self.prices is not None

    def asked(
        self, roster: Roster, draft: DeployedRecipe, places: Places, folder: Path
    ) -> "Survey":
        """Ask the nodes. The `draft` has the run's noise, so that they can judge all of it now."""
        assert self.prices is not None
        plan, queries = draft.plan, self.preparing.queries
        log = replace(SpendingLog.empty(len(roster.nodes)), queries=len(queries))
        epsilon = float(getattr(plan.spent(log), plan.trust.adversary).epsilon)
        replace(places, survey_epsilon=epsilon).save(folder)
        paid = replace(self, prices=None, epsilon=epsilon)
        print(f"Surveying the nodes' data, with {len(queries)} noised queries.", flush=True)
        ask = Inquiry(plan, range(len(queries)), DeployedEngine(roster, draft), ClientStates())
        outline = self.preparing.reading.outline(self.labels_as)
        with paid.stating_its_cost():
            try:
                findings = surveyed(ask, self.prices, queries, outline)
            except NoAnswer as failure:
                raise roster.failure(str(failure)) from None
        return replace(paid, preparing=replace(self.preparing, findings=findings))

    @contextmanager
    def stating_its_cost(self) -> Iterator[None]:
        """Add the survey's ε to an error, since the run then has no result that states it."""
        try:
            with _ways_out(self.config):
                yield
        except (InputError, RunError) as error:
            if self.epsilon is None:
                raise
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(f"{error} The run ends here. {_cost(self.epsilon)}") from error

    def data(self) -> tuple[Data, Form, list[str]]:
        """Return the held-out data, the form and warnings: by the findings, or else by a draft."""
        config, reading, found = self.config.data, self.preparing.reading, None
        additive = self.config.model.get("name") == "additive"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            if not self.is_open:
                findings = self.preparing.findings or Findings()
                check_suits_weights(self.config, findings)
                found = reading.fitted(
                    findings, config, additive=additive, survival=self.labels_as == "survival"
                )
            form = Form.of_raw(reading, found, self.labels_as)
            data = _table(config, reading, form) if form.table else _arrays(config, reading, form)
        if additive and form.table is None:
            data = with_splines(data)
        caveats = (Note("private_preparation"),) * bool(self.preparing.queries)
        data = replace(data, target_scale=form.target_scale, caveats=caveats)
        return data, form, [str(each.message) for each in caught if each.category is UserWarning]


@contextmanager
def _ways_out(config: Config) -> Iterator[None]:
    """Reword a simulation's refusal: no node gives exact statistics."""
    try:
        yield
    except TooSmall as error:
        more = "raise dp.target_epsilon or bring more data"
        if error.finding.startswith("finetune.weights"):
            more = "leave out finetune.weights"
        elif not has_gaussian_noise(config):
            more = "use dp=update_gaussian or dp=dp_sgd"
        elif not mechanism_of(config.dp).clips_examples:
            more = "protect each example, and not each node, with dp=dp_sgd"
        raise InputError(
            f"{error.finding} Either state what is public, with {_PUBLIC[error.key]}, or {more}."
        ) from None


def offers_of(roster: Roster) -> dict[str, Offer]:
    """Ask all that may train. A survey is paid for once, so it begins only if none is missing."""
    asked = [node for node in roster.nodes if node not in roster.unwilling]
    queries = (Message(RecordDict({OFFER: ConfigRecord()}), n, MessageType.QUERY) for n in asked)
    offers = {}
    for node, reply in roster.ask(queries).items():
        if reply is None or reply.has_error():
            continue
        try:
            text: Any = reply.content.config_records[OFFER][OFFER]
            check_settings_size("It", len(text))
            (offer := validated(Offer, json.loads(text))).check()
            offers[roster.name(node)] = offer
        except Exception as error:
            roster.note(node, f"sent a malformed offer: {explained(cause_of(error))}")
    if len(offers) < len(asked):
        raise roster.failure("Not every node said what its data holds, so none was surveyed.")
    return offers


def _agreed(offers: dict[str, Offer], config: DataConfig) -> Offer:
    """Return what the run takes of the first node's offer, which all the others must share."""
    (leader, first), *others = offers.items()
    if [*map(folded, first.labels)] != [*map(folded, config.labels)]:
        raise InputError(
            f"Node {leader} offers {first.described}, and the run has "
            f"{f'data.label={listed(config.labels)}' if config.labels else 'no data.label'}."
        )
    names = [name for offer in offers.values() for name in offer.columns]
    known = list(dict.fromkeys([*names, *config.groups, *config.columns]))
    check_roles(config, known, "the nodes' columns")
    features = lacking(config.ignore, first.features)
    for node, offer in others:
        if not offer.is_like(first):
            raise InputError(
                f"Node {leader} offers {first.described}, and node {node} {offer.described}. "
                "Give their policies the same."
            )
        own = lacking(config.ignore, offer.features)
        if unshared := [*lacking(own, features), *lacking(features, own)]:
            raise InputError(
                f"Only one of the nodes {leader} and {node} offers {listed(unshared)}. Give all "
                "the same columns, or drop that with data.ignore."
            )
    (agreed := replace(first, features=tuple(features))).check()
    return agreed


def _arrays(config: DataConfig, reading: Reading, form: Form) -> Data:
    held_out = none = form.stand_ins()[:0]
    if config.path is not None:
        path = expanded(config.path)
        held_out = without_faults(path, fitted(path, *read_arrays(path), form), form)
    names = () if form.classes else tuple(f"y{n}" for n in range(form.targets))
    encoding = reading.encoding(form.fitted or reading.draft(form.labels_as))
    return Data(none, held_out, form.classes, target_names=names, encoding=encoding)


def _table(config: DataConfig, reading: Reading, form: Form) -> Data:
    table, none, offer = form.table, form.stand_ins()[:0], reading.offer
    assert table is not None
    names = tuple(config.columns) or offer.columns
    names = offer.columns if lacking(names, table.needed) else names
    encoding = TableEncoding(table.fields, names, offer.labels, config.header, config.decimal, True)
    data = Data(none, none, table.classes, target_names=table.target_names, encoding=encoding)
    if config.path is None:
        return data
    path = expanded(config.path)
    if not path.exists():
        raise InputError(f"data.path={config.path} does not exist. Check it, or leave it out.")
    read = read_table(path, config, table.needed if config.header else names)
    columns = wanted_columns(read, [*table.needed, *config.groups], "the run")
    rows = encoded_rows(table, columns)
    kept = ~rows.unusable
    if not kept.all():
        fault = columns[folded(offer.labels[0])].refusal(~kept, "is no label that the run has")
        if form.awaits_survey and not kept.any():
            raise InputError(f"{fault}. Check data.label, data.classes and the task.")
        warnings.warn(f"{fault}, and its row is left out of the scores.", stacklevel=1)
    held_out = Examples(torch.from_numpy(rows.inputs[kept]), torch.from_numpy(rows.targets[kept]))
    groups = {
        name: rows_by_name(*groups_of([columns[folded(name)].take(kept)], reading.is_exact(name)))
        for name in config.groups
    }
    return replace(data, held_out=held_out, held_out_groups=groups)
