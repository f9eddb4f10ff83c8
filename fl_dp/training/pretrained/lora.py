"""Moved to `pretrained.model`."""

from fl_dp.training.pretrained.model import adapter_files

__all__ = ["adapter_files"]
