"""Checks of the user's model, task and Dataset before round 1."""
