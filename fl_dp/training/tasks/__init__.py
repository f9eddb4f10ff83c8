"""`Task` and the built-in tasks."""
