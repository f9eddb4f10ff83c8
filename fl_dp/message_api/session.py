"""The server's side of one run of a user's own app: its plan, its nodes and its rounds."""

import json
import time
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from fl_dp.algorithms.choice import requested_algorithm
from fl_dp.config.schema import Config
from fl_dp.core.aggregator import Aggregator, Round
from fl_dp.core.protocol import Reply, declined
from fl_dp.core.simulated import drops_out
from fl_dp.deployment.replies import by_node, refusal_in
from fl_dp.deployment.roster import Roster
from fl_dp.errors import InputError, RunError, cause_of, warn
from fl_dp.message_api import messages
from fl_dp.message_api.enrolment import connected_count, greet
from fl_dp.message_api.terms import agreed_noise, app_plan, seal, terms_of
from fl_dp.message_api.weights import Form
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.guarantee import Guarantees
from fl_dp.privacy.planning import target_adversary, with_cohort
from fl_dp.results.advice import noise_advice, precision_warnings, warnings_for
from fl_dp.results.attendance import Attendance
from fl_dp.results.folder import Row
from fl_dp.results.rows import round_row


class Session:
    """Each round is `open`, then `close` with the replies."""

    def __init__(
        self, config: Config, rounds: int, grid: Grid, initial: ArrayRecord, timeout: float
    ) -> None:
        """`config` is that of the mods, which do not know how many `rounds` are planned."""
        arrays = initial.to_numpy_ndarrays()
        self.form = Form.of(list(initial), arrays, config.finetune.freeze)
        layout, self.warnings = self.form.layout, []
        if (count := config.clients.count) is None:
            count = connected_count(grid, timeout)
            self.warnings.append(
                f"clients.count is not set, so the run has the {count} nodes that were connected "
                "as it began, and no later ones."
            )
        self.config = with_cohort(replace(config, rounds=rounds), count)
        algorithm, noise = requested_algorithm(config), agreed_noise(config, layout.sizes)
        self.plan = plan = app_plan(self.config, layout.sizes, count, noise)
        self.warnings += warnings_for(plan) + noise_advice(self.config, plan, can_mask=False)
        self.aggregator = Aggregator(plan, config.server, layout, arrays, algorithm)
        self.roster = Roster(grid, timeout)
        self.rows: list[Row] = []
        self.attendance: list[Attendance] = []
        # Whether the budgets, or the target, ended the run.
        self.exhausted = False
        self._terms = terms_of(self.config, plan)
        self._opened_at = 0.0

    def enrol(self) -> None:
        self.roster.enrol(self.plan.sampler.population)
        greet(self.roster, self.plan, self.aggregator.run, self._terms)

    def open(self, number: int, model: ArrayRecord) -> tuple[list[int], ConfigRecord]:
        """The nodes to ask, and what to tell their mods."""
        self.forfeit_open_round()
        self._opened_at, roster = time.perf_counter(), self.roster
        try:
            self.aggregator.set_model(self.form.exactly(model))
        except InputError as error:
            raise InputError(f"The model cannot change its form during a run: {error}") from None
        self._check_precision()
        if (current := self.aggregator.begin_round(number)) is None:
            self.exhausted = True
            return [], ConfigRecord()
        wanted = {roster.nodes[client] for client in current.cohort} - roster.unwilling
        online = set(roster.online(wanted, max(self.plan.min_replies, 1)))
        nodes = []
        # Too few would spend their budgets on a round that must be aborted.
        for client in current.cohort if len(online) >= self.plan.min_replies else ():
            if drops_out(self.config, client, number):
                roster.standing[roster.nodes[client]] = (
                    "offline",
                    "dropped out, by clients.dropout.",
                )
            elif roster.nodes[client] in online:
                nodes.append(roster.nodes[client])
        told: dict[str, Any] = current.request.as_config()
        told.pop("state", None)
        return nodes, ConfigRecord(told | {messages.TERMS: json.dumps(self._terms)})

    def close(self, asked: list[Message], received: list[Message], key: str) -> Round:
        """`asked` is in the order of the cohort."""
        aggregator, roster, current = self.aggregator, self.roster, self.aggregator.open_round
        clients = {roster.nodes[client]: client for client in current.cohort}
        replies = by_node(asked, received)
        roster.hear(replies)
        sealed = seal(self.plan, current.request.run, current.request.round)
        for other in () if self.plan.server_adds_noise else received:
            node = other.metadata.src_node_id
            # A message that was sent again has had another release, with new noise.
            again = replies.get(node, other) is not other and other.has_content()
            if again and messages.own_record(other.content).get(messages.SEAL) == sealed:
                aggregator.charge_unanswered(clients[node])
        for node, reply in replies.items():
            if (reason := refusal_in(reply)) is not None:
                aggregator.receive(clients[node], declined(reason))
            elif (release := self._release(node, reply, key, sealed)) is not None:
                aggregator.receive(clients[node], release)
            else:
                # Its release may have reached the SuperLink, or may yet.
                aggregator.charge_unanswered(clients[node])
        aggregator.finish_round()
        # The next update is measured from what the nodes are really sent.
        typed = self.form.typed(aggregator.arrays)
        if not self.form.layout.flatten(typed).isfinite().all():
            raise RunError("The global model overflowed its types. Lower the noise or server.lr.")
        aggregator.set_model(typed)
        self._note(current)
        return current

    def forfeit_open_round(self) -> None:
        if (lost := self.aggregator.round) is not None:
            self.aggregator.forfeit_round()
            self.warnings.append(
                f"Round {lost.request.round} was cut short, and the ε includes it."
            )

    @property
    def spent(self) -> Guarantees:
        return self.plan.spent(self.aggregator.log_with_open_round())

    @property
    def model(self) -> ArrayRecord:
        """What is evaluated and saved: the global model, or its running average."""
        return self.form.record(self.aggregator.final_model())

    def _check_precision(self) -> None:
        """Each round, as weights grow: rounding can undo the noise that a node hides in."""
        layout, dp = self.form.layout, self.plan.dp
        for slot, array in zip(
            layout.slots, layout.released_of(self.aggregator.arrays), strict=True
        ):
            if precision_warnings(self.plan, array):
                cause = (
                    f"The array {slot.name!r} is too coarse, in {array.dtype}, to hold each node's "
                    "noise. Give it a wider type, or raise the noise."
                )
                if dp.has_target and target_adversary(dp) == "public":
                    raise RunError(f"dp.target_epsilon cannot be met against the public. {cause}")
                self.plan = replace(self.plan, summed=False)
                self.warnings.append(f"The public's ε is no smaller than the server's. {cause}")
                warn(self.warnings[-1])

    def _release(self, node: int, reply: Message | None, key: str, sealed: str) -> Reply | None:
        if reply is None or reply.has_error():
            return None
        try:
            release = messages.release_in(reply.content, self.form, key, sealed)
            if not self.form.layout.flatten(release.arrays).isfinite().all():
                raise InputError("its values are not finite.")
        except Exception as error:
            self.roster.note(node, f"sent a reply that is left out: {cause_of(error)}")
            return None
        return release

    def _note(self, ended: Round) -> None:
        self.attendance.append(self.roster.roll_call(ended))
        row = round_row(self.plan, self.aggregator.log, ended, Diagnostics())
        self.rows.append(row | {"seconds": time.perf_counter() - self._opened_at})
