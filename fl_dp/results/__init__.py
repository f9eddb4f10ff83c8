"""Run folders, checkpoints, reports, and what is handed to outsiders."""
