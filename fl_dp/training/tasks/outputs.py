"""Moved to `tasks.supervised`."""

from fl_dp.training.tasks.supervised import outputs_of, steps_of, weights_in

__all__ = ["outputs_of", "steps_of", "weights_in"]
