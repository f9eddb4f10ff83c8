"""Runs on a real SuperLink and SuperNodes, where each node keeps its own data and rules."""
