"""Moved to `fl_dp.privacy.ledger.values`."""

from fl_dp.privacy.ledger.values import RandomisedResponse

__all__ = ["RandomisedResponse"]
