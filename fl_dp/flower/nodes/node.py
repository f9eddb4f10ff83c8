"""What a real SuperNode does with a message.

A refusal follows from the message, the policy and the ledger. Any other error stays in the log.
"""

import fcntl
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import time
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict

from fl_dp.base.atomic import expanded, remove_drafts, replacing
from fl_dp.base.errors import InputError, RunError, cause_of
from fl_dp.base.machine import threads
from fl_dp.base.signals import raise_if_stopped
from fl_dp.data.examples import Examples
from fl_dp.federation.client import PrivateClient
from fl_dp.federation.flower_api import (
    Code,
    FitRes,
    Status,
    fitres_to_recorddict,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
    recorddict_to_fitins,
)
from fl_dp.federation.protocol import DECLINED, NO_EXAMPLES, Reply, Request, declined
from fl_dp.federation.queries import query_reply
from fl_dp.federation.release import Account, Declined, ReleaseSpec, contained
from fl_dp.federation.secure_sum import (
    DECLINES,
    FAILED,
    SUM,
    Masking,
    NoShare,
    check_message_type,
)
from fl_dp.flower.nodes.examples import DeployedRecipe, private_cells, private_examples
from fl_dp.flower.nodes.installed import form_for, operators_own
from fl_dp.flower.nodes.masking import masked_records, site_of
from fl_dp.flower.nodes.messages import (
    EXPIRED,
    FROZEN,
    NOT_READY,
    expire_with,
    explained,
    from_server,
    has_expired,
    has_frozen_part,
    with_own_frozen_part,
)
from fl_dp.flower.nodes.offers import OFFER, offer_of
from fl_dp.flower.nodes.policy import TARGET, OperatorsFault, Policy, check_names_data, read_policy
from fl_dp.flower.nodes.questions import check_question, purpose_of
from fl_dp.flower.nodes.terms import (
    CAP,
    EXAMPLES,
    NEEDS_BOTH,
    TERMS,
    accepted_recipe,
    check_allows_masking,
    check_allows_public_size,
    check_is_raw,
    lasting_terms,
)
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.ledger.history import Sender
from fl_dp.privacy.ledger.releases import Charge, OtherRule, ReleaseLedger
from fl_dp.privacy.ledger.store import key_file
from fl_dp.privacy.ledger.values import BudgetExhausted
from fl_dp.privacy.secure_sum.client import Site
from fl_dp.training.algorithms import trains_plainly
from fl_dp.training.layout import Arrays
from fl_dp.training.local import TINY_STEP, weights_used
from fl_dp.training.outputs import scored

_log = logging.getLogger(__name__)

FORMAT = 1
_HEADER = f"fl-dp state, format {FORMAT}\n".encode()
# A node is not told when a run has ended for good.
RUNS_KEPT = 8

_ExamplesOrReader = Examples | Callable[[], Examples]


@dataclass(frozen=True)
class Visit:
    """Who asks, and the policy and the ledger under which the node answers."""

    policy: Policy
    sender: Sender
    opening: Callable[[], AbstractContextManager[ReleaseLedger]]

    @classmethod
    def unsigned(cls, policy: Policy, context: Context) -> "Visit":
        return cls(policy, Sender(str(context.run_id)), policy.opened_ledger)

    def ledger(self) -> AbstractContextManager[ReleaseLedger]:
        with operators_files():
            return self.opening()

    def account(self, ledger: ReleaseLedger, *, remembers: bool) -> Account:
        """A signed request is answered once, so its release need not be stored."""
        remembers = remembers and self.sender.submitter is None
        epoch = self.policy.epoch(time())
        return Account(ledger, remembers, epoch, recomputes=False, sender=self.sender)


def reply_or_refusal(serve: Callable[[], Message], message: Message) -> Message:
    """The reply of `serve`, or its refusal. The text of any other error stays in the log."""
    try:
        return serve()
    except NoShare as refusal:
        return Message(refusal.error, reply_to=message)
    except Exception:
        _log.exception("Failed to answer.")
        return Message(Error(FAILED, "The cause is in the node's log."), reply_to=message)


def guarded(serve: Callable[[], Message], message: Message, context: Context) -> Message:
    """The same on a SuperNode of Flower's own, with a refusal in the log and in any ledger."""
    reply = reply_or_refusal(serve, message)
    if reply.has_error():
        reason, kind = explained(reply.error.reason), message.metadata.message_type
        _log.warning("Declined run %d: %s", context.run_id, reason)
        # A fault of these files is in the log already.
        with suppress(InputError, RunError):
            if (policy := _named_policy(context)) is not None:
                with policy.opened_ledger() as ledger:
                    ledger.note_refusal(Sender(str(context.run_id)), kind, reason)
    expire_with(reply, message)
    return reply


@contextmanager
def public_checks() -> Iterator[None]:
    """Decline with the cause of any error. Use it only around steps that see nothing private."""
    try:
        yield
    except OperatorsFault as fault:
        _log.exception("What the policy lists cannot be used.")
        raise NoShare(DECLINES, NOT_READY) from fault
    except Exception as error:
        raise NoShare(DECLINES, cause_of(error)) from error


@contextmanager
def operators_files() -> Iterator[None]:
    """Decline without a cause, since the paths and faults of these files stay on the node."""
    try:
        yield
    except InputError as error:
        _log.error("%s", error)
        raise NoShare(DECLINES, NOT_READY) from error


def _named_policy(context: Context) -> Policy | None:
    if "policy" not in context.node_config:
        return None
    return read_policy(expanded(str(context.node_config["policy"])))


def policy_of(context: Context) -> Policy | None:
    """The policy of a SuperNode of Flower's own, which gets no signed requests."""
    with operators_files():
        policy = _named_policy(context)
    if policy is not None and policy.submitters is not None:
        raise NoShare(DECLINES, "Its policy lists submitters, whom only `fl-dp node` can check.")
    return policy


def masking_site(visit: Visit) -> Site:
    """Who the node is in a secure sum, if its policy allows those."""
    with public_checks():
        check_allows_masking(visit.policy)
    with visit.ledger(), operators_files():
        return site_of(visit.policy)


@dataclass(frozen=True)
class KeptState:
    """An algorithm's state on disk, between rounds. It is as private as the data.

    A fault in reading or writing may follow from the data, so it is only logged.
    """

    path: Path

    @classmethod
    def of(cls, ledger: Path, run: str, terms: str) -> "KeptState":
        """Name the file by the run and its terms, since a server names runs as it likes.

        State made from raw gradients then never reaches `dp_sgd`, which clips no update.
        """
        name = hashlib.sha256(json.dumps([run, terms]).encode()).hexdigest()
        return cls(ledger.with_name(f"{ledger.name}.state") / name)

    def read(self) -> bytes:
        try:
            stored = self.path.read_bytes()
        except FileNotFoundError:
            return b""
        except (OSError, MemoryError) as error:
            _log.error("The algorithm starts without its state: %s", error)
            return b""
        if not stored.startswith(_HEADER):
            _log.error("%s is not of format %d, so the algorithm starts anew.", self.path, FORMAT)
            return b""
        return stored.removeprefix(_HEADER)

    def write(self, state: bytes) -> None:
        with contained("The algorithm's state was not saved."):
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            remove_drafts(self.path)
            with replacing(self.path) as file:
                file.write(_HEADER + state)
            others = [path for path in self.path.parent.glob("[0-9a-f]" * 64) if path != self.path]
            others.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
            for path in others[RUNS_KEPT - 1 :]:
                path.unlink()


@contextmanager
def one_release_at_a_time(ledger: Path) -> Iterator[None]:
    """Lock the node: two answers to one request would be charged once, and both leave state."""
    with key_file(ledger).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class _Asked:
    """A request that has passed every check which needs no data."""

    recipe: DeployedRecipe
    spec: ReleaseSpec
    terms: str
    # The number of examples that the server accounts by.
    examples: object

    @property
    def is_tiny(self) -> bool:
        return self.recipe.config.train.batch_size * weights_used(self.recipe.network) < TINY_STEP


def answer(message: Message, context: Context) -> Message:
    return guarded(lambda: _served_unsigned(message, context), message, context)


def _served_unsigned(message: Message, context: Context) -> Message:
    with public_checks():
        check_message_type(message, MessageType.TRAIN, MessageType.QUERY)
    # Not after training as well: how long that takes depends on the data.
    if has_expired(message):
        raise NoShare(DECLINES, EXPIRED)
    with operators_files():
        policy = _policy(context)
    return served(message, context, Visit.unsigned(policy, context))


def served(message: Message, context: Context, visit: Visit) -> Message:
    """Answer a query or a request to train that has not expired, or raise `NoShare`."""
    if message.metadata.message_type == MessageType.QUERY:
        return Message(_public_facts(message, visit.policy), reply_to=message)
    train = partial(_train, message, context, visit)
    if SUM in message.content:
        return Message(
            masked_records(message, context, masking_site(visit), train), reply_to=message
        )
    spec, reply = train(None)
    # Nothing frozen is sent.
    parameters = ndarrays_to_parameters(spec.layout.released_of(reply.arrays))
    result = FitRes(Status(Code.OK, ""), parameters, reply.weight, reply.metrics)
    return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)


def _train(
    message: Message, context: Context, visit: Visit, masking: Masking | None
) -> tuple[ReleaseSpec, Reply]:
    """Check a request, and answer it. `masking` is that of the secure sum, if there is one."""
    with public_checks(), threads(1):
        asked = _accepted(message, visit.policy, masking)
    is_evaluation = purpose_of(asked.spec.request, asked.recipe) == "evaluation"
    respond = _paid_reply if asked.recipe.form.has_model and not is_evaluation else _other_reply
    try:
        _check_can_pay_for_all(asked, visit)
        with threads(1) if asked.is_tiny else nullcontext():
            reply = respond(asked, _examples(asked, visit.policy), context.node_id, visit)
    except OtherRule as refusal:
        raise NoShare(DECLINES, str(refusal)) from None
    if DECLINED in reply.metrics:
        raise NoShare(DECLINES, str(reply.metrics[DECLINED]))
    return asked.spec, reply


def _check_can_pay_for_all(asked: _Asked, visit: Visit) -> None:
    """Decline the first query of a description or a fit that could not be finished."""
    recipe, plan = asked.recipe, asked.recipe.plan
    if asked.spec.request.query != 0 or not (recipe.form.variables or recipe.config.is_glm):
        return
    loss = sum((each.ledger_loss(1) for each in plan.query_plans), PrivacyLoss())
    with visit.ledger() as ledger:
        try:
            ledger.check(Charge("all", loss, plan.unit, visit.policy.epoch(time()) or "0"))
        except BudgetExhausted:
            raise NoShare(DECLINES, "Its budget cannot pay for all that is planned.") from None


def _examples(asked: _Asked, policy: Policy) -> _ExamplesOrReader:
    """The examples if their number is public, or else a function that reads them later."""
    read = partial(private_examples, policy, asked.recipe.form, asked.recipe.network.fed_task)
    if not asked.recipe.plan.mechanism.sizes_are_public:
        return read
    if asked.examples != len(examples := read()):
        raise NoShare(DECLINES, "It does not hold the number of examples that the run accounts by.")
    return examples


def _paid_reply(asked: _Asked, examples: _ExamplesOrReader, node: int, visit: Visit) -> Reply:
    path = Path(visit.policy.ledger)
    kept = KeptState.of(path, asked.spec.request.run, lasting_terms(asked.terms))
    with visit.ledger() as ledger, one_release_at_a_time(path):
        # No server asks for a step again, and a run has too many to store.
        account = visit.account(ledger, remembers=not asked.spec.plan.shares_steps)
        before = kept.read()
        asked.recipe.network.containing_faults, seen = _as_exception, Diagnostics()
        client = PrivateClient(
            asked.recipe,
            examples,
            node,
            account=account,
            state=before,
            deployed=True,
            diagnostics=seen,
        )
        reply = client.fit(asked.spec.model, asked.spec.request.as_config())
        if seen.example_error:
            with contained("An example's gradient counted as zero."):
                _log.warning("An example's gradient counted as zero: %s", seen.example_error)
        # Only once it is paid for: under dp_sgd it holds noised gradients.
        if client.state != before and DECLINED not in reply.metrics:
            kept.write(client.state)
    return reply


def _other_reply(asked: _Asked, examples: _ExamplesOrReader, node: int, visit: Visit) -> Reply:
    """Answer from cells or from held-out rows. Of `examples`, only a public number is used."""
    spec, count = asked.spec, 0 if callable(examples) else len(examples)
    if spec.plan.needs_examples and not count:
        return declined(NO_EXAMPLES)
    form, network = asked.recipe.form, asked.recipe.network
    network.containing_faults = _as_exception

    def read() -> Any:
        if not form.has_model:
            return private_cells(visit.policy, form)
        return scored(network, spec.model, private_examples(visit.policy, form, held_out=True))

    stream = partial(spec.plan.stream, "noise", node, spec.request.round)
    with visit.ledger() as ledger, one_release_at_a_time(Path(visit.policy.ledger)):
        # A sketch of words takes megabytes, and no server asks for one again.
        account = visit.account(ledger, remembers=False)
        try:
            return query_reply(spec, read, stream, account=account, examples=count, deployed=True)
        except Declined as refusal:
            return declined(refusal.reason)


@contextmanager
def _as_exception() -> Iterator[None]:
    """Turn an exit or a Rust library's panic into an error, which costs only one gradient."""
    try:
        yield
    except Exception:
        raise
    except BaseException as error:
        raise_if_stopped()
        raise RunError(f"The code raised {error!r}.") from error


def _accepted(message: Message, policy: Policy, masking: Masking | None) -> _Asked:
    asked = recorddict_to_fitins(message.content, keep_input=True)
    config, arrays = dict(asked.config), parameters_to_ndarrays(asked.parameters)
    recipe = accepted_recipe(config.get(TERMS), policy)
    arrays = _accepted_model(recipe, config, arrays) if recipe.form.has_model else []
    request = Request.from_config(config)
    if request.query is not None:
        check_question(request, recipe, policy)
    elif not recipe.form.has_model:
        raise InputError("The terms do not say what the survey found, so there is no model.")
    elif request.state and not trains_plainly(recipe.algorithm):
        request = replace(request, state=from_server(request.state))
    if request.query is None and recipe.plan.shares_steps != (request.step is not None):
        raise InputError("Steps are asked one by one where their noise is shared, and only there.")
    spec = recipe.spec(request, arrays)
    plan = spec.plan
    if request.plan != plan.digest:
        raise InputError("The server planned another release than its terms describe.")
    if plan.trust.needs_secure_sum != (masking is not None):
        raise InputError(NEEDS_BOTH)
    if masking is not None:
        masking.check_carries(spec)
    return _Asked(recipe, spec, str(config[TERMS]), config.get(EXAMPLES))


def _accepted_model(recipe: DeployedRecipe, config: dict[str, Any], arrays: Arrays) -> Arrays:
    network, layout = recipe.network, recipe.network.layout
    wanted = layout.released_of(network.initial) if FROZEN in config else network.initial
    if [(a.shape, a.dtype) for a in arrays] != [(a.shape, a.dtype) for a in wanted]:
        model, form = recipe.config.model, recipe.form
        labels = f"classes={len(form.classes)}" if form.classes else f"targets={form.targets}"
        raise InputError(
            "The weights do not have the shapes and types of "
            f"model={model.get(TARGET) or model['name']} for "
            f"input_shape={list(form.input_shape)} and {labels}."
        )
    if FROZEN in config:
        arrays = with_own_frozen_part(network, arrays, config[FROZEN])
    # A frozen mask may well hold infinities.
    if not all(np.isfinite(array).all() for array in layout.released_of(arrays)):
        raise InputError("The weights are not finite.")
    return arrays


def _public_facts(message: Message, policy: Policy) -> RecordDict:
    if OFFER in message.content:
        return _offer(policy)
    return _frozen_part(message, policy) if FROZEN in message.content else _size(policy)


def _offer(policy: Policy) -> RecordDict:
    with public_checks():
        check_is_raw(policy)
        with operators_own(policy):
            offer = offer_of(policy)
    return RecordDict({OFFER: ConfigRecord({OFFER: json.dumps(asdict(offer))})})


def _size(policy: Policy) -> RecordDict:
    """Tell the number of units, which is public if the policy allows `dp_sgd`, and the cap."""
    with public_checks():
        check_allows_public_size(policy)
        # The number is the same for every task.
        form = form_for(policy.tasks[0], policy)
    size = len(private_examples(policy, form))
    return RecordDict({EXAMPLES: ConfigRecord({EXAMPLES: size, CAP: policy.max_epsilon})})


def _frozen_part(message: Message, policy: Policy) -> RecordDict:
    with public_checks():
        query = message.content.config_records[FROZEN]
        network = accepted_recipe(query[TERMS], policy).network
        return RecordDict({FROZEN: ConfigRecord({FROZEN: has_frozen_part(network, query[FROZEN])})})


def _policy(context: Context) -> Policy:
    if (policy := policy_of(context)) is None:
        raise InputError("This SuperNode has no policy. Add --node-config 'policy=\"PATH\"'.")
    check_names_data(policy)
    return policy
