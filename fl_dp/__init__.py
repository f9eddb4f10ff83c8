"""A simulator for differentially private federated learning.

The public names load on first use, so a device that needs only the ledger never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_dp.experiment import run as run
    from fl_dp.federation.client import PrivateClient as PrivateClient
    from fl_dp.federation.strategy import PrivateFedAvg as PrivateFedAvg
    from fl_dp.privacy.ledger import BudgetExhausted as BudgetExhausted
    from fl_dp.privacy.ledger import ClientLedger as ClientLedger
    from fl_dp.privacy.randomised_response import RandomisedResponse as RandomisedResponse

_HOMES = {
    "BudgetExhausted": "fl_dp.privacy.ledger",
    "ClientLedger": "fl_dp.privacy.ledger",
    "PrivateClient": "fl_dp.federation.client",
    "PrivateFedAvg": "fl_dp.federation.strategy",
    "RandomisedResponse": "fl_dp.privacy.randomised_response",
    "run": "fl_dp.experiment",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fl_dp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
