"""Hugging Face's models, through the libraries of the `hf` extra, which load only when asked."""
