"""Moved to `local`."""

from fl_dp.training.local import accumulated_gradients, alike_in_length

__all__ = ["accumulated_gradients", "alike_in_length"]
