"""The terms of a run: what a server tells its nodes, and whether a node's policy allows them."""

import json
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fl_dp.base.config.schema import Config, DataConfig, DpConfig, validated
from fl_dp.base.errors import InputError
from fl_dp.data.description.variables import Variable
from fl_dp.data.keys import folded, listed
from fl_dp.data.limits import LIMITS, check_settings_size
from fl_dp.federation.recipe import Recipe
from fl_dp.flower.nodes.examples import (
    FITTED,
    HELD_OUT,
    READING,
    TABLE,
    TEXT,
    VARIABLES,
    DeployedRecipe,
    Form,
)
from fl_dp.flower.nodes.installed import built_work, with_listed_work
from fl_dp.flower.nodes.policy import Policy
from fl_dp.flower.nodes.raw import Fitted, Reading
from fl_dp.flower.nodes.texts import TextForm
from fl_dp.privacy.choices import MECHANISMS, TRUSTS
from fl_dp.privacy.combinations import NO_DRAWN_COHORTS, draws_cohorts, is_calibrated, noise_key
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import check_encoding, make_plan, standalone_population
from fl_dp.privacy.query import Purpose, Query
from fl_dp.training.algorithms import clipped_sizes, sums, trains_plainly
from fl_dp.training.batch_norm import asked_batch_norm
from fl_dp.training.devices import is_mixed
from fl_dp.training.models import BATCH_NORM, architecture

FORMAT = 1
# In a request's config: the terms as JSON, and the size that the server accounts by.
TERMS, EXAMPLES = "terms", "examples"
# Beside a node's size, its `max_epsilon`.
CAP = "cap"

NO_MIXED_PRECISION = "precision=bfloat16 is for simulation. Nodes take float32 or float64."
NEEDS_BOTH = "A secure sum and dp.trust=distributed go together, and only one was asked."
NO_LEDGER = (
    "Under dp.correlation=blt releases cost more together than apart, so a node's ledger cannot "
    "add them up. Use dp.bands, with dp.correlation=optimised."
)

_ROUNDS, _COLLUDERS = "rounds", "colluders"
# Of all nodes together, where that sets the sampling rate.
_ALL_EXAMPLES = "all_examples"
# Where people are the units, the most sites that the run allows one to be at.
_PEOPLE = "people"
_OF_DATA = (TABLE, TEXT, READING, FITTED, HELD_OUT, VARIABLES, _ALL_EXAMPLES, _PEOPLE)
_SECTIONS = ("seed", "precision", "model", "finetune", "clients", "train", "dp")
# A node's stored state is named by the terms, so their text must not change as keys are added. Any
# key but these is stated only where it is not at its default.
_FIRST_KEYS = {
    "finetune": "weights freeze",
    "clients": "count per_round sampling dropout",
    "train": "epochs batch_size lr momentum optimizer proximal_mu",
    "dp": "mechanism trust clipping_norm clip_scope noise_multiplier laplace_scale delta "
    "target_epsilon target_adversary min_replies adaptive bands secure_rng",
}
_QUERIES, _MOST_QUERIES = "queries", 1000


def stated_terms(recipe: Recipe, form: Form | None = None, *, queries: bool = False) -> str:
    """What a node needs of the config, with the noise already chosen and no path in it.

    Only a query's request states the `queries`, so that they have no say in a round.
    """
    config, plan = recipe.config, recipe.plan
    chosen: dict[str, Any] = {noise_key(config.dp): plan.noise}
    dp = replace(plan.dp, target_epsilon=None, min_replies=plan.min_replies or None, **chosen)
    values = asdict(replace(config, dp=dp, finetune=replace(config.finetune, weights=None)))
    # Only the server uses the strategy, and a node should spend no time on fitting one.
    values["dp"]["correlation"] = "sqrt"
    terms, defaults = {section: values[section] for section in _SECTIONS}, asdict(Config())
    for section, first in _FIRST_KEYS.items():
        for key in defaults[section].keys() - first.split():
            if terms[section][key] == defaults[section][key]:
                del terms[section][key]
    terms["dp"].pop(_COLLUDERS, None)
    # Terms that do not state it allow for none.
    terms["dp"] |= {_COLLUDERS: plan.colluders} if plan.colluders else {}
    terms |= {"noise": config.noise} if plan.skellam else {}
    terms |= {_ALL_EXAMPLES: plan.units} if plan.shares_steps else {}
    if plan.by_person:
        terms[_PEOPLE] = {"person": config.data.person, "person_sites": plan.person_sites}
    terms["model"] = architecture(config.model)
    for key in ("pretrained", "revision") if config.is_pretrained else ():
        terms["model"].pop(key, None)
    # What `auto` came to, which may follow from starting weights that a node does not get.
    if recipe.network.batch_norm not in (None, "keep"):
        terms["model"][BATCH_NORM] = recipe.network.batch_norm
    if config.train.round_schedule != "constant":
        terms[_ROUNDS] = config.rounds
    if config.task not in ({}, {"name": "auto"}, {"name": "classification"}):
        terms["task"] = config.task
    if not trains_plainly(recipe.algorithm):
        terms["algorithm"] = config.algorithm
    if form is not None:
        terms |= form.terms
    if queries:
        terms[_QUERIES] = [asdict(query) for query in plan.queries]
    return json.dumps({"format": FORMAT} | terms)


def lasting_terms(terms: str) -> str:
    """Accepted `terms` as they name what is stored: without what a resumed run may raise or add."""
    values = json.loads(terms)
    left_out = values.pop(_ROUNDS, None), values.get(TEXT, {}).pop("settings", None)
    return terms if left_out == (None, None) else json.dumps(values)


def accepted_recipe(terms: object, policy: Policy) -> DeployedRecipe:
    """The node's own model and plan for `terms`. The server may read any `InputError`."""
    config, data, queries = _read(terms)
    _check_choices(config.dp, policy)
    config = replace(config, data=_people_in(data.get(_PEOPLE), policy))
    if VARIABLES in data:
        recipe = node_recipe(config, policy, variables=_variables_in(data[VARIABLES]))
    else:
        text, raw = _text_in(data, policy), _raw_in(data, policy)
        recipe = node_recipe(with_listed_work(config, policy), policy, *raw, text=text)
        _check_table(data.get(TABLE), recipe.form)
        held_out = validated(DataConfig, {"test_fraction": data.get(HELD_OUT, 0.0)}).test_fraction
        recipe = replace(recipe, form=replace(recipe.form, held_out=held_out))
    plan = replace(recipe.plan, queries=tuple(queries))
    if plan.shares_steps:
        plan = _with_examples(plan, data.get(_ALL_EXAMPLES))
    check_plan(plan, policy)
    return replace(recipe, plan=plan)


def _people_in(stated: object, policy: Policy) -> DataConfig:
    """The policy says what the unit is. A run may only allow for more sites than it does."""
    if policy.person is None:
        if stated is not None:
            raise InputError("The node's policy names no person. Leave out data.person.")
        return DataConfig()
    least, given = policy.person_sites or 1, stated if isinstance(stated, dict) else {}
    sites, is_same = (
        given.get("person_sites"),
        folded(str(given.get("person"))) == folded(policy.person),
    )
    if not is_same or type(sites) is not int or sites < least:
        more = f" data.person_sites={least}" * (least > 1)
        raise InputError(f"The node protects each person. Set data.person={policy.person}{more}.")
    return validated(DataConfig, {"person": policy.person, "person_sites": sites}, "data.")


def _variables_in(stated: object) -> tuple[Variable, ...]:
    if not isinstance(stated, list) or not 0 < len(stated) <= LIMITS["columns"]:
        raise InputError("The terms' variables are not a list of columns.")
    variables = tuple(validated(Variable, each, "variable.") for each in stated)
    if len({folded(each.name) for each in variables}) < len(variables):
        raise InputError("The terms name a variable twice.")
    return variables


def _with_examples(plan: PrivacyPlan, count: object) -> PrivacyPlan:
    """Take the server's word for it, since the node is charged for the rate that follows."""
    if type(count) is not int or not 0 < count < 2**48:
        raise InputError("The terms do not say how many examples all nodes hold.")
    sizes = np.zeros_like(plan.client_sizes)
    sizes[0] = count
    return replace(plan, client_sizes=sizes)


def check_query(plan: PrivacyPlan, purpose: Purpose, policy: Policy) -> None:
    """Refuse a query unless the policy allows all with its `purpose`, as a part is of no use."""
    check_allowed("A query's purpose", purpose, policy.queries)
    if purpose in ("recalibration", "baseline") and policy.max_releases is not None:
        raise InputError("The policy has max_releases, and keeps those for training.")
    for query, its_plan in zip(plan.queries, plan.query_plans, strict=True):
        if query.purpose == purpose:
            check_plan(its_plan, policy)


def node_recipe(
    config: Config,
    policy: Policy,
    reading: Reading | None = None,
    fitted: Fitted | None = None,
    variables: tuple[Variable, ...] = (),
    text: TextForm | None = None,
) -> DeployedRecipe:
    """Build a node's recipe, for a `config` that names only the policy's own entries."""
    config = replace(config, dp=replace(config.dp, secure_rng=True, delta=policy.delta))
    config = replace(config, device=policy.device)
    if draws_cohorts(config):
        raise InputError(NO_DRAWN_COHORTS)
    form, network, algorithm = built_work(config, policy, reading, fitted, variables, text)
    sizes = clipped_sizes(algorithm, network.layout, config)
    # The rounds and the model that a server states have no say in a charge.
    planned = replace(config, rounds=Config.rounds, model={})
    plan = make_plan(planned, sizes, standalone_population(config, 0), summed=sums(algorithm))
    return DeployedRecipe(config, plan, network, algorithm, form=form)


def check_plan(plan: PrivacyPlan, policy: Policy) -> None:
    """Refuse a release that the policy does not allow. The server may read the error."""
    _check_choices(plan.dp, policy)
    if not plan.distribution.releases_add_up:
        raise InputError(NO_LEDGER)
    if plan.sampler.poisson:
        raise InputError(
            "A budget would make replies depend on earlier Poisson samples. "
            "Use clients.sampling=cyclic."
        )
    if not plan.effective_noise >= policy.min_noise:
        remedy = "Lower dp.target_epsilon" if plan.query else f"Raise dp.{noise_key(plan.dp)}"
        raise InputError(
            f"The noise is {plan.effective_noise:g} times the sensitivity, and the policy has "
            f"min_noise={policy.min_noise:g}. {remedy}."
        )
    most = policy.max_min_replies
    if plan.trust.needs_secure_sum and most is not None and plan.min_replies > most:
        raise InputError(
            f"The noise is shared among {plan.min_replies} nodes, and the policy has "
            f"max_min_replies={most}. Lower dp.min_replies."
        )
    if plan.sharers > 1 and plan.colluders < (least := policy.least_colluders):
        raise InputError(
            f"The noise allows for {plan.colluders} colluders, and the policy has "
            f"min_colluders={least}. Raise dp.colluders."
        )
    check_encoding(replace(plan, queries=()))


def _check_choices(dp: DpConfig, policy: Policy) -> None:
    check_allowed("dp.trust", dp.trust, policy.trust)
    check_allowed("dp", dp.mechanism, policy.mechanisms)


def check_allowed(key: str, asked: object, allowed: list[Any]) -> None:
    if asked not in allowed:
        raise InputError(
            f"{key}={asked} is against the policy, which allows {', '.join(allowed) or 'nothing'}."
        )


def check_allows_masking(policy: Policy) -> None:
    _check_any("dp.trust", [n for n, t in TRUSTS.items() if t.needs_secure_sum], policy.trust)


def check_allows_public_size(policy: Policy) -> None:
    _check_any("dp", [n for n, m in MECHANISMS.items() if m.sizes_are_public], policy.mechanisms)


def _check_any(key: str, suitable: list[str], allowed: list[Any]) -> None:
    if set(suitable).isdisjoint(allowed):
        check_allowed(key, " or ".join(suitable), allowed)


def _text_in(data: dict[str, Any], policy: Policy) -> TextForm | None:
    if policy.text is None and TEXT in data:
        raise InputError("The node's policy names no text, and so lists no pretrained model.")
    if policy.text is not None and TEXT not in data:
        raise InputError("The node holds text. Set data.text, and model=huggingface.")
    return validated(TextForm, data[TEXT], f"{TEXT}.") if TEXT in data else None


def _raw_in(data: dict[str, Any], policy: Policy) -> tuple[Reading | None, Fitted | None]:
    if data.keys() & {READING, FITTED}:
        check_is_raw(policy)
    if not policy.is_raw:
        return None, None
    if READING not in data:
        raise InputError(
            "The node's arrays are raw, and the run does not scale them. Add data.prepare=private."
            if policy.raw
            else "The node's table has no schema. Set data.label, and leave out data.schema."
        )
    fitted = validated(Fitted, data[FITTED], f"{FITTED}.") if FITTED in data else None
    return validated(Reading, data[READING], f"{READING}."), fitted


def check_is_raw(policy: Policy) -> None:
    if policy.text is not None:
        raise InputError("The node holds text, of which there is no survey. Set data.text.")
    if not policy.is_raw:
        raise InputError(
            "The node reads its table by a schema, and the run has no data.schema. Set that."
            if policy.schema
            else "The node's arrays are scaled already. Give data.path an .npz file of the same "
            "form, and leave out data.prepare."
        )


def _check_table(asked: object, form: Form) -> None:
    if asked == form.table_digest:
        return
    if form.table is None:
        raise InputError("The run has a data.schema, and the node holds arrays and no table.")
    raise InputError(
        f"The node reads a table of {form.table.width} inputs with the label "
        f"{listed(list(form.table.labels))}, and the run has "
        f"{'another schema or label' if asked else 'no data.schema'}. Give both the same schema, "
        "with its columns in the same order, and the same label."
    )


def _needed_by(values: dict[str, Any]) -> list[str]:
    train = values.get("train")
    return [_ROUNDS] if isinstance(train, dict) and "round_schedule" in train else []


def _read(terms: object) -> tuple[Config, dict[str, Any], list[Query]]:
    """The config, what is said of the data, and the queries."""
    check_settings_size("The terms", len(terms) if isinstance(terms, str) else 0)
    try:
        values = json.loads(terms) if isinstance(terms, str) else None
    except ValueError:
        values = None
    if not isinstance(values, dict) or values.pop("format", None) != FORMAT:
        raise InputError(f"The terms are not JSON of format {FORMAT}. Use one version of fl-dp.")
    data = {key: values.pop(key) for key in _OF_DATA if key in values}
    queries = values.pop(_QUERIES, [])
    if not isinstance(queries, list) or len(queries) > _MOST_QUERIES:
        raise InputError(f"The terms' queries are not a list of at most {_MOST_QUERIES:,}.")
    for key in sorted(
        values.keys() - {*_SECTIONS, "task", "algorithm", "noise", *_needed_by(values)}
    ):
        raise InputError(f"The terms set {key}, which is not a server's to choose.")
    if isinstance(values.get("dp"), dict):
        values["dp"].setdefault(_COLLUDERS, 0)
    config = validated(Config, values)
    if not config.has_built_in_noise:
        raise InputError("A node imports no noise that a run names.")
    asked_batch_norm(config)
    if config.finetune.weights is not None:
        raise InputError("A node opens no file that a run names.")
    if config.dp.correlation != "sqrt":
        raise InputError("The terms set dp.correlation, which a node does not fit.")
    if is_mixed(config.precision):
        raise InputError(NO_MIXED_PRECISION)
    if is_calibrated(config.dp):
        raise InputError("The terms must state the noise, and not a target for ε.")
    return config, data, [validated(Query, query, "query.") for query in queries]
