"""Ways to execute a round. None of them changes the guarantee."""
