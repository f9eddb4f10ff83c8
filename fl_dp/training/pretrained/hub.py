"""Moved to `pretrained.model`."""

from fl_dp.training.pretrained.model import Base

__all__ = ["Base"]
