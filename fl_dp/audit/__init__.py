"""An empirical test of the claimed ε: canaries, an attack on them, and the statistics."""
