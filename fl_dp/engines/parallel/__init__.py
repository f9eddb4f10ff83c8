"""`engine=parallel`: a process for each core, each with one thread and its own model."""
