"""Sources of examples, fixed features, and their division among clients."""
