"""Whole runs, searches for settings and audits."""
