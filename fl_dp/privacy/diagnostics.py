"""Moved to `fl_dp.privacy.clipping`."""

from fl_dp.privacy.clipping import Diagnostics

__all__ = ["Diagnostics"]
