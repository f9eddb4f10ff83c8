"""Moved to `modelling`."""

from fl_dp.training.modelling import (
    builtin_task,
    client_task,
    reading_for,
    requested_task,
    task_for,
)

__all__ = ["builtin_task", "client_task", "reading_for", "requested_task", "task_for"]
