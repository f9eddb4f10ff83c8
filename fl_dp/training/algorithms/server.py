"""Moved to `algorithms.base`."""

from fl_dp.training.algorithms.base import ServerSide

__all__ = ["ServerSide"]
