"""Another name for `fl_dp.data.encoding`."""

from fl_dp.data.encoding import encoding_from

__all__ = ["encoding_from"]
