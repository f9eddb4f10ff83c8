"""A deployed run, as the server conducts it. It holds the model and held-out data, and no more."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fl_dp.algorithms.base import sums
from fl_dp.algorithms.choice import clipped_sizes, requested_algorithm
from fl_dp.config.asking import Asked
from fl_dp.config.schema import BudgetConfig, Config
from fl_dp.core.aggregator import Round
from fl_dp.data.examples import Partition
from fl_dp.deployment.engine import BudgetsSpent, DeployedEngine
from fl_dp.deployment.forms import DeployedRecipe, labels_as, tried_network
from fl_dp.deployment.held_out import servers_data
from fl_dp.deployment.places import Places, how_to_name_nodes, read_places
from fl_dp.deployment.replies import size_in
from fl_dp.deployment.roster import Roster
from fl_dp.deployment.terms import NO_LEDGER, NO_MIXED_PRECISION, check_stays_in_range
from fl_dp.errors import InputError, NotTheSameRun, RunError
from fl_dp.flower.secure_sum import check_secure_sum, uses_secure_sum
from fl_dp.idle.rule import heeded
from fl_dp.learning.evaluation import evaluate
from fl_dp.learning.precision import is_mixed
from fl_dp.learning.preflight import explained
from fl_dp.preparation import Setup, check_score_names
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.combinations import NO_PROJECTION, Refusal, check_combination
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.planning import check_can_run, make_plan, with_cohort
from fl_dp.privacy.resolution import check_precision
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import Row, claimed
from fl_dp.results.outcome import Result
from fl_dp.results.resume import kept_noise, kept_strategy, resumed_config
from fl_dp.rounds import Run
from fl_dp.tasks.choice import requested_task

_CUT_SHORT = "may have replied, but the server was stopped during the round."
_REFUSALS = (
    Refusal(lambda c: c.clients.count is None, "Set clients.count to the number of SuperNodes."),
    Refusal(
        lambda c: not mechanism_of(c.dp).private, "No node allows dp=none. Choose a mechanism."
    ),
    Refusal(
        lambda c: c.noise not in ({}, {"name": "auto"}),
        "No node imports noise=custom, or charges its ledger on the word of one. Set noise=auto.",
    ),
    Refusal(
        lambda c: c.is_pretrained or c.data.name == "huggingface" or c.data.text is not None,
        "A node downloads nothing, and reads no text. Deploy a model that its policy lists, on "
        "token ids.",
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
    Refusal(
        lambda c: c.clients.dropout > 0,
        "clients.dropout is for simulation. Allow for lost nodes with dp.min_replies.",
    ),
    Refusal(
        lambda c: c.budget != BudgetConfig(),
        "budget.* is for simulation. Each node sets its own budget, in its policy.",
    ),
)


@dataclass(frozen=True)
class _DeployedSetup(Setup):
    nodes: tuple[int, ...] = ()
    table: str | None = None

    def fingerprint(self) -> str:
        """A resumed run needs the same nodes in the same places, by which its account is kept."""
        plan, layout = self.recipe.plan, self.recipe.network.layout
        described = (plan.digest, layout.shapes, self.nodes, plan.client_sizes.tolist())
        return hashlib.sha256(f"{described!r}{self.table or ''}".encode()).hexdigest()


class _DeployedRun(Run):
    """The budgets are the nodes' own, so only the engine learns that they are spent."""

    def __init__(self, setup: Setup, folder: Path, roster: Roster) -> None:
        super().__init__(setup, folder)
        self._roster = roster

    def _row(self, ended: Round, diagnostics: Diagnostics) -> Row:
        for client in ended.awaited if ended.forfeited else ():
            self._roster.standing[self._roster.nodes[client]] = "unused", _CUT_SHORT
        self._state.attendance.append(self._roster.roll_call(ended))
        return super()._row(ended, diagnostics)

    def _rounds(self, engine: Any, *rest: Any) -> str:
        try:
            return str(engine.ending(super()._rounds(engine, *rest)))
        except BudgetsSpent:
            return "budget_exhausted"


def run_deployed(
    grid: Grid, config: Config, overrides: Sequence[str], folder: Path, timeout: object
) -> Result:
    """As `experiment.execute`. `timeout` is the wait, in seconds, for nodes or their replies."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"reply-timeout={timeout!r} is not valid. Give a number of seconds.")
    idle: list[str] = []
    asked = Asked(overrides, "nodes")
    config = _deployable(heeded(resumed_config(config, overrides), asked, idle.append))
    check_can_run(config)
    folder = Path(config.resume or folder).absolute()
    task, algorithm = requested_task(config, None, None), requested_algorithm(config)
    data, form = servers_data(config, labels_as(task))
    network, warnings = tried_network(config, form, task)
    with explained(network, data.held_out):
        scores = tuple(
            evaluate(network, network.initial, data.held_out, config.train.batch_size).scores
        )
    check_score_names(list(scores))
    clipped = clipped_sizes(algorithm, network.layout, config)
    with claimed(folder, resuming=config.resume is not None):
        roster = Roster(grid, timeout)
        places, connected = _enrolled(roster, config, folder)
        sizes = [places.examples.get(node, 0) for node in roster.nodes]
        data = replace(data, owner_names=tuple(map(str, roster.nodes)))
        plan = make_plan(
            config,
            clipped,
            sizes,
            kept_noise(config),
            names=data.owner_names,
            summed=sums(algorithm),
            kept_strategy=kept_strategy(Checkpoint.load(folder) if config.resume else None),
            real_server=True,
        )
        check_secure_sum(plan)
        if uses_secure_sum(plan):
            check_precision(plan, network.layout.flatten(network.initial).numpy())
            check_stays_in_range(plan, network.layout.released_of(network.initial))
        # Any real node may fail or decline, so the planned ε cannot count on a full cohort.
        plan = replace(plan, planned_replies=max(plan.min_replies, 1))
        recipe = DeployedRecipe(config, plan, network, algorithm, form=form)
        no_rows = Partition(np.empty(0, np.int64), np.zeros(len(sizes) + 1, np.int64))
        setup = _DeployedSetup(
            recipe,
            data,
            no_rows,
            warnings=(*idle, *warnings),
            score_names=scores,
            nodes=tuple(roster.nodes),
            table=form.table_digest,
        )
        try:
            run = _DeployedRun(setup, folder, roster)
        except NotTheSameRun as error:
            raise InputError(
                f"{error} The nodes must be the same too. {how_to_name_nodes(folder)}"
            ) from None
        # Only now, when a resumed run's checkpoint has vouched for them.
        places.save(folder)
        engine = DeployedEngine(roster, recipe)
        if connected < engine.quorum:
            raise roster.failure(
                f"resume: {connected} of the run's nodes are online, and a round needs "
                f"{engine.quorum}. Start more of them, or start a new run."
            )
        return run.train(nullcontext(engine), lambda row: engine.check_can_go_on(row["round"]))


def _enrolled(roster: Roster, config: Config, folder: Path) -> tuple[Places, int]:
    """Fill the roster. Returns its places, and how many of their nodes are online."""
    count = config.clients.count or 0
    stored = read_places(folder, count) if config.resume else None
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
    sizes = {}
    if mechanism_of(config.dp).sizes_are_public:
        sizes = _sizes(roster, connected, stored.examples if stored else {})
    return Places(roster.nodes, sizes), len(connected)


def _deployable(config: Config) -> Config:
    for refusal in _REFUSALS:
        if refusal.applies(config):
            raise InputError(refusal.message)
    config = with_cohort(config, config.clients.count or 0)
    config = replace(
        config,
        clients=replace(config.clients, sampling="cyclic"),
        dp=replace(config.dp, secure_rng=True),
    )
    check_combination(config)
    return config


def _sizes(roster: Roster, connected: list[int], known: dict[int, int]) -> dict[int, int]:
    """`dp_sgd` accounts by each node's number of examples, so one that gives none stays out."""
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
    for node in (node for node, size in sizes.items() if not size):
        roster.unwilling.add(node)
        if node in known:
            roster.note(node, "had no examples, or gave no number, when the run began.", "declined")
    if not any(sizes.values()):
        raise roster.failure("No node gave its number of examples, which dp=dp_sgd needs.")
    return sizes
