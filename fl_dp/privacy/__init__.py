"""Clipping, noise, the plan, accounting and ledgers. Imports neither Flower nor Hydra."""
