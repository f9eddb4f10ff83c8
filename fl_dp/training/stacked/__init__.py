"""Trainers that take the steps of many clients at once."""
