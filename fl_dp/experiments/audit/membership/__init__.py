"""Membership inference on a finished run's model. Start at `run.py`."""
