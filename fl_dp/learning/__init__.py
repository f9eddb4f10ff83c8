"""Models, local training and evaluation."""
