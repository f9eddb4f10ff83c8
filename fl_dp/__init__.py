"""A simulator for differentially private federated learning.

Start with `run`, which trains a model and states its ε. For a Flower app, use `PrivateClient` and
`PrivateFedAvg`, or `PrivacyMod` and `PrivateStrategy` around training of your own.

The public names load on first use, so a device that needs only the ledger never imports torch.
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_dp.base.imports import quick_imports

if TYPE_CHECKING:
    from fl_dp.experiments.audit.membership.run import audit_run as audit_run
    from fl_dp.experiments.describing import describe as describe
    from fl_dp.experiments.loop import Stop as Stop
    from fl_dp.experiments.run import run as run
    from fl_dp.federation.client import PrivateClient as PrivateClient
    from fl_dp.federation.strategy import PrivateFedAvg as PrivateFedAvg
    from fl_dp.flower.app.mod import PrivacyMod as PrivacyMod
    from fl_dp.flower.app.strategy import PrivateStrategy as PrivateStrategy
    from fl_dp.privacy.accounting import PrivacyLoss as PrivacyLoss
    from fl_dp.privacy.cohorts import Sampler as Sampler
    from fl_dp.privacy.ledger.values import BudgetExhausted as BudgetExhausted
    from fl_dp.privacy.ledger.values import ClientLedger as ClientLedger
    from fl_dp.privacy.ledger.values import RandomisedResponse as RandomisedResponse
    from fl_dp.privacy.noise import Noise as Noise
    from fl_dp.results.handover.prediction import predict as predict
    from fl_dp.training.algorithms import Algorithm as Algorithm
    from fl_dp.training.batch_norm import with_group_norm as with_group_norm
    from fl_dp.training.tasks.base import Task as Task

_HOMES = {
    "Algorithm": "fl_dp.training.algorithms",
    "BudgetExhausted": "fl_dp.privacy.ledger.values",
    "ClientLedger": "fl_dp.privacy.ledger.values",
    "PrivateClient": "fl_dp.federation.client",
    "Noise": "fl_dp.privacy.noise",
    "PrivacyLoss": "fl_dp.privacy.accounting",
    "PrivacyMod": "fl_dp.flower.app.mod",
    "PrivateStrategy": "fl_dp.flower.app.strategy",
    "PrivateFedAvg": "fl_dp.federation.strategy",
    "RandomisedResponse": "fl_dp.privacy.ledger.values",
    "Sampler": "fl_dp.privacy.cohorts",
    "Stop": "fl_dp.experiments.loop",
    "Task": "fl_dp.training.tasks.base",
    "audit_run": "fl_dp.experiments.audit.membership.run",
    "describe": "fl_dp.experiments.describing",
    "predict": "fl_dp.results.handover.prediction",
    "run": "fl_dp.experiments.run",
    "with_group_norm": "fl_dp.training.batch_norm",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fl_dp' has no attribute {name!r}")
    # Some libraries draw from the caller's generator as they are imported.
    state = random.getstate()
    try:
        with quick_imports():
            return getattr(import_module(_HOMES[name]), name)
    finally:
        random.setstate(state)
