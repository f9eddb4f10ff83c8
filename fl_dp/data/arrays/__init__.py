"""Arrays: NumPy's archives and LEAF's JSON."""
