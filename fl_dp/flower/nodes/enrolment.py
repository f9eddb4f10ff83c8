"""Before any release: whether nodes can take a config, who they are, and their sizes."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from flwr.app import Message, MessageType, RecordDict

from fl_dp.base.config.schema import BudgetConfig, Config
from fl_dp.base.errors import InputError, RunError
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.federation.defaults import with_default_cohort
from fl_dp.flower.consortium.study import Study
from fl_dp.flower.nodes.messages import cap_in, size_in
from fl_dp.flower.nodes.roster import Places, Roster, Submission, how_to_name_nodes, read_places
from fl_dp.flower.nodes.terms import NO_LEDGER, NO_MIXED_PRECISION
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.combinations import (
    NO_DRAWN_COHORTS,
    NO_PERSONAL_MODELS,
    NO_PROJECTION,
    Refusal,
    check_combination,
    draws_cohorts,
)
from fl_dp.results.folder import PLACES
from fl_dp.training.devices import is_mixed

_REFUSALS = (
    Refusal(lambda c: c.clients.count is None, "Set clients.count to the number of SuperNodes."),
    Refusal(
        lambda c: not mechanism_of(c.dp).private, "No node allows dp=none. Choose a mechanism."
    ),
    Refusal(
        lambda c: not c.has_built_in_noise,
        "No node imports noise=custom, or charges its ledger on the word of one. Set noise=auto.",
    ),
    Refusal(
        lambda c: c.data.name == "huggingface",
        "A node downloads nothing, and reads only its own file. Set data=file.",
    ),
    Refusal(
        lambda c: (
            c.is_pretrained != bool(c.data.text) or (c.is_pretrained and c.data.name != "file")
        ),
        "On nodes, model=huggingface and data=file with data.text go together. Each node lists "
        "the model in its policy, and names its own column of text.",
    ),
    Refusal(
        lambda c: c.task.get("name") in TOKEN_TASKS and not c.data.text,
        "On nodes, this task needs data.text and model=huggingface.",
    ),
    Refusal(
        lambda c: bool(c.data.text and c.evaluate.epsilon),
        "Nodes give no private scores of text. Leave evaluate.epsilon out.",
    ),
    Refusal(lambda c: c.projects, NO_PROJECTION),
    Refusal(lambda c: c.dp.buffered, NO_LEDGER),
    Refusal(lambda c: is_mixed(c.precision), NO_MIXED_PRECISION),
    Refusal(
        lambda c: c.features != {"name": "none"},
        "Nodes compute no features. Save them in the data files, and set features=none.",
    ),
    Refusal(
        lambda c: c.clients.sampling == "poisson",
        "A node's budget would make its replies depend on earlier Poisson samples, which the "
        "accounting does not cover. Use clients.sampling=cyclic.",
    ),
    Refusal(lambda c: c.personal.is_on, NO_PERSONAL_MODELS),
    Refusal(draws_cohorts, NO_DRAWN_COHORTS),
    Refusal(
        lambda c: c.clients.dropout > 0,
        "clients.dropout is for simulation. Allow for lost nodes with dp.min_replies.",
    ),
    Refusal(
        lambda c: c.budget != BudgetConfig(),
        "budget.* is for simulation. Each node sets its own budget, in its policy.",
    ),
)


def deployment_record(roster: Roster, places: Places) -> dict[str, Any]:
    names = sorted(map(roster.name, roster.nodes))
    caps = {"caps": places.caps} if places.caps else {}
    return {"sites": names, "submissions": asdict(places)["submissions"]} | caps


def with_count(config: Config, names: Collection[str]) -> Config:
    if config.clients.count not in (None, len(names)):
        raise InputError(
            f"clients.count={config.clients.count}, and the study has {len(names)} sites. Leave it "
            "out, and choose among them with --sites."
        )
    return replace(config, clients=replace(config.clients, count=len(names)))


def _greet(study: Study, roster: Roster, stored: Places | None) -> None:
    study.greet(stored.nodes if stored else None)
    roster.names = study.names | ((stored and stored.names) or {})
    print(f"Run {study.run}, signed by {study.submitter}, at these sites:")
    for site in study.sites.values():
        print(f"  {site.key}  {site.name}", flush=True)


def enrolled(
    roster: Roster, config: Config, folder: Path, submission: Submission
) -> tuple[Places, int]:
    """Fill the roster. Returns its places, and how many of their nodes are online."""
    count = config.clients.count or 0
    stored = read_places(folder, count) if config.resume else None
    study = roster.grid if isinstance(roster.grid, Study) else None
    if config.resume and bool(study) != bool(stored and stored.names):
        raise InputError(
            f"resume: {folder} has no {PLACES} of `fl-dp submit`, which names its sites."
            if study
            else f"resume: {folder} was begun by `fl-dp submit`. Resume it with that."
        )
    if study is not None:
        _greet(study, roster, stored)
    if stored is not None:
        connected = roster.recall(stored.nodes)
    else:
        try:
            roster.enrol(count)
        except RunError as error:
            if not config.resume:
                raise
            raise RunError(
                f"resume: the {count} SuperNodes of the run, and no others, must be online. "
                + how_to_name_nodes(folder)
            ) from error
        connected = roster.nodes
    sizes, caps = {}, {*((stored and stored.caps) or ())}
    if mechanism_of(config.dp).sizes_are_public:
        sizes = _sizes(roster, connected, stored.examples if stored else {}, caps)
    submissions = [*((stored and stored.submissions) or ()), submission]
    known: Any = {"names": roster.names or None, "caps": sorted(caps) or None}
    return Places(roster.nodes, sizes, submissions=submissions, **known), len(connected)


def deployable(config: Config) -> Config:
    for refusal in _REFUSALS:
        if refusal.applies(config):
            raise InputError(refusal.message)
    config = with_default_cohort(config, config.clients.count or 0)
    config = replace(
        config,
        clients=replace(config.clients, sampling="cyclic"),
        dp=replace(config.dp, secure_rng=True),
    )
    check_combination(config)
    return config


def _sizes(
    roster: Roster, connected: list[int], known: dict[int, int], caps: set[float]
) -> dict[int, int]:
    """Ask each node for its size, and add to `caps`. One that gives none stays out of `dp_sgd`."""
    sizes = {node: known.get(node, 0) for node in roster.nodes}
    queries = (Message(RecordDict(), n, MessageType.QUERY) for n in connected if n not in known)
    for node, reply in roster.ask(queries).items():
        if reply is None or reply.has_error():
            continue
        if (size := size_in(reply)) is None:
            roster.note(node, "sent a malformed number of examples.")
        elif not size:
            roster.note(node, "has no examples.", "declined")
        sizes[node] = size or 0
        caps.update(filter(None, [cap_in(reply)]))
    for node in (node for node, size in sizes.items() if not size):
        roster.unwilling.add(node)
        if node in known:
            roster.note(node, "had no examples, or gave no number, when the run began.", "declined")
    if not any(sizes.values()):
        raise roster.failure("No node gave its number of examples, which dp=dp_sgd needs.")
    return sizes
