"""Models, tasks, algorithms, local training and evaluation."""
