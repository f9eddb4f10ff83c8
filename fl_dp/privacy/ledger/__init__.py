"""Budgets on disk, which a client enforces on itself."""
