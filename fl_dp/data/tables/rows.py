"""Another name for `fl_dp.data.tables.loading`."""

from fl_dp.data.tables.loading import dropped_caveat

__all__ = ["dropped_caveat"]
