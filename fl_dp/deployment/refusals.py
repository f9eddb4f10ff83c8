"""How a node says no. A refusal follows from the message, the policy and the ledger alone."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context, Error, Message

from fl_dp.atomic import expanded
from fl_dp.deployment.expiry import expire_with
from fl_dp.deployment.policy import OperatorsFault, Policy, read_policy
from fl_dp.deployment.replies import NOT_READY, explained
from fl_dp.errors import InputError, cause_of
from fl_dp.flower.secure_sum import DECLINES, FAILED, NoShare
from fl_dp.ledger.releases import Budget, ReleaseLedger

_log = logging.getLogger(__name__)


def guarded(serve: Callable[[], Message], message: Message, context: Context) -> Message:
    """The reply of `serve`, or its refusal. The text of any other error stays in the log."""
    try:
        reply = serve()
    except NoShare as refusal:
        _log.warning("Declined run %d: %s", context.run_id, explained(refusal.error.reason))
        reply = Message(refusal.error, reply_to=message)
    except Exception:
        _log.exception("Failed in run %d.", context.run_id)
        reply = Message(Error(FAILED, "The cause is in the node's log."), reply_to=message)
    expire_with(reply, message)
    return reply


@contextmanager
def public_checks() -> Iterator[None]:
    """Around steps that see nothing private, so the server may hear why one failed."""
    try:
        yield
    except OperatorsFault as fault:
        _log.exception("What the policy lists cannot be used.")
        raise NoShare(DECLINES, NOT_READY) from fault
    except Exception as error:
        raise NoShare(DECLINES, cause_of(error)) from error


@contextmanager
def operators_files() -> Iterator[None]:
    """Around the policy and the ledger, whose paths and faults stay on the node."""
    try:
        yield
    except InputError as error:
        _log.error("%s", error)
        raise NoShare(DECLINES, NOT_READY) from error


def policy_of(context: Context) -> Policy | None:
    if "policy" not in context.node_config:
        return None
    with operators_files():
        return read_policy(expanded(str(context.node_config["policy"])))


def ledger_of(policy: Policy) -> ReleaseLedger:
    budget = Budget(policy.max_epsilon, policy.max_releases, policy.delta)
    with operators_files():
        return ReleaseLedger.open(Path(policy.ledger), budget)
