"""Moved to `algorithms.base`."""

from fl_dp.training.algorithms.base import (
    clipped_sizes,
    reply_layout,
    requested_algorithm,
    server_side_algorithm,
)

__all__ = ["clipped_sizes", "reply_layout", "requested_algorithm", "server_side_algorithm"]
