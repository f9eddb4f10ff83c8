"""Keys that have no effect. `causes` says when, and `rule` what follows."""
