"""The typed settings of a run, and how Hydra composes them."""
