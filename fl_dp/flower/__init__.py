"""Federations that Flower runs: real nodes, and a user's own app."""
