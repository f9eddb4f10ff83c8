"""Hugging Face's models, and LoRA."""
