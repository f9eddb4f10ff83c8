"""Moved to `local`."""

from fl_dp.training.local import LocalOptimizer

__all__ = ["LocalOptimizer"]
