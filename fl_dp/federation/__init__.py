"""The Flower client, strategy and apps."""
