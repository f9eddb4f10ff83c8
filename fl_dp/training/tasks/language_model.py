"""Moved to `tasks.builtin`."""

from fl_dp.training.tasks.builtin import LanguageModel, logits_of

__all__ = ["LanguageModel", "logits_of"]
