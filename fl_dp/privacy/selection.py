"""Moved to `fl_dp.privacy.accounting`."""

from fl_dp.privacy.accounting import SHAPE, Search

__all__ = ["SHAPE", "Search"]
