"""One pass of a model over a stack of members: DP-SGD's examples, or the fast engine's clients."""
