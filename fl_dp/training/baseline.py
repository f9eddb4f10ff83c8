"""Moved to `evaluation`."""

from fl_dp.training.evaluation import train_baseline

__all__ = ["train_baseline"]
