"""The models, tasks and algorithms that a policy lists. A server only chooses among them."""

from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import replace
from typing import Any

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, cause_of
from fl_dp.data.description.variables import Variable
from fl_dp.data.keys import listed
from fl_dp.data.tables.layouts import lacking
from fl_dp.flower.nodes.examples import (
    Form,
    labels_as,
    network_for_node,
    node_form,
    run_form,
    stand_in_network,
)
from fl_dp.flower.nodes.policy import TARGET, Entry, OperatorsFault, Policy, name_of
from fl_dp.flower.nodes.raw import Fitted, Reading
from fl_dp.flower.nodes.texts import TextForm, listed_network
from fl_dp.training.algorithms import Algorithm, reply_layout, requested_algorithm
from fl_dp.training.devices import choose_device
from fl_dp.training.modelling import requested_task
from fl_dp.training.models import BATCH_NORM, architecture
from fl_dp.training.network import Network


def with_listed_work(config: Config, policy: Policy) -> Config:
    """`config` with the policy's own entries in place of the server's, which go no further."""
    asked = architecture(config.model)
    model = _listed("model", asked, policy.models) if policy.text is None else _pretrained(asked)
    return replace(
        config,
        model=model | {BATCH_NORM: config.model.get(BATCH_NORM, "keep")},
        task=_listed("task", config.task or {"name": "classification"}, policy.tasks),
        # Plain training needs no entry: what a server does with the replies, no node can limit.
        algorithm=config.algorithm and _listed("algorithm", config.algorithm, policy.algorithms),
    )


def built_work(
    config: Config,
    policy: Policy,
    reading: Reading | None = None,
    fitted: Fitted | None = None,
    variables: tuple[Variable, ...] = (),
    text: TextForm | None = None,
) -> tuple[Form, Network, Algorithm]:
    """Build the form, network and algorithm for a description, or a `with_listed_work`."""
    if variables:
        form = form_for(policy.tasks[0], policy)
        if form.table is None:
            raise InputError("A description is of a table, and the node holds arrays.")
        if absent := lacking(form.table.needed, [each.name for each in variables]):
            raise InputError(f"The node offers no column {listed(absent)}. Add it to data.ignore.")
        return replace(form, variables=variables), stand_in_network(config, form), Algorithm()
    with operators_own(policy):
        choose_device(config.device)
        task = requested_task(config, None, None)
        form = node_form(policy, labels_as(task))
    if form.text is not None:
        fed = listed_network(config, policy, form.text, text)
        with operators_own(policy):
            reply_layout(algorithm := requested_algorithm(config), fed.network.layout)
        return Form.of_text(fed.form), fed.network, algorithm
    if reading is not None:
        form = run_form(form, reading, fitted)
        if form.awaits_survey:
            return form, stand_in_network(config, form), Algorithm()
    if config.model.get("name") == "additive":
        form = form.with_splines()
    if not any(TARGET in settings for settings in (config.model, config.task, config.algorithm)):
        return form, network_for_node(config, form, task)[0], requested_algorithm(config)
    with operators_own(policy):
        network, algorithm = network_for_node(config, form, task)[0], requested_algorithm(config)
        reply_layout(algorithm, network.layout)
    return form, network, algorithm


def form_for(task: Entry, policy: Policy) -> Form:
    with operators_own(policy):
        built = requested_task(Config(task=settings_of(task)), None, None)
        return node_form(policy, labels_as(built))


def settings_of(entry: Entry) -> dict[str, Any]:
    return {"name": entry} if isinstance(entry, str) else dict(entry)


@contextmanager
def operators_own(policy: Policy) -> Iterator[None]:
    """Run the operator's code in the policy's folder, and keep its errors on the node."""
    try:
        with chdir(policy.folder):
            yield
    except (Exception, SystemExit) as error:
        raise OperatorsFault(cause_of(error)) from error


def _pretrained(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only whether there is dropout. Which model it is, a digest says."""
    if asked.get("name") != "huggingface":
        raise InputError("The node holds text, for the pretrained models that its policy lists.")
    for key in sorted(asked.keys() - {"name", "dropout"}):
        raise InputError(f"The terms set model.{key}. A node loads no model that a run names.")
    return {"name": "huggingface", "dropout": asked.get("dropout") is not False}


def _listed(group: str, asked: Mapping[str, Any], entries: list[Entry]) -> dict[str, Any]:
    known = [settings_of(entry) for entry in entries]
    for settings in known:
        if settings == asked:
            return settings
    allowed = ", ".join(dict.fromkeys(map(name_of, entries))) or "nothing"
    if TARGET not in asked:
        raise InputError(
            f"{group}={asked.get('name')} is against the policy, which allows {allowed}."
        )
    for settings in (s for s in known if TARGET in s and s[TARGET] == asked[TARGET]):
        # Not their values, which may be paths.
        keys = {*settings, *asked}
        others = sorted(k for k in keys if settings.get(k, ...) != asked.get(k, ...))
        raise InputError(
            f"{group}._target_={asked[TARGET]} has other arguments than in the policy: "
            f"{', '.join(others)}. Ask the node's operator for theirs."
        )
    raise InputError(
        f"{group}._target_={asked[TARGET]} is against the policy, which allows {allowed}. A node "
        "imports no code but what its operator has listed."
    )
