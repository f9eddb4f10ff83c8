"""Moved to `kernels`."""

from fl_dp.training.kernels import QuickLayers

__all__ = ["QuickLayers"]
