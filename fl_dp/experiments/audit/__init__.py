"""Canary attacks that test a claimed ε."""
