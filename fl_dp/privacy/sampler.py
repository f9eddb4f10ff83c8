"""Moved to `fl_dp.privacy.randomness`."""

from fl_dp.privacy.randomness import Sampler

__all__ = ["Sampler"]
