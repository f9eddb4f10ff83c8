"""Moved to `copies` and `layout`."""

from fl_dp.training.copies import Resident
from fl_dp.training.layout import digest_of

__all__ = ["Resident", "digest_of"]
