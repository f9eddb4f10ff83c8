"""Canary attacks that test a claimed ε, and in `membership/` an attack on a finished run."""
