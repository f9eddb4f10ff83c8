"""`Algorithm` and the built-in algorithms."""
