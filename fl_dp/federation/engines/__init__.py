"""Where a round's simulated clients run."""
