"""The callback for Hugging Face's ``Trainer``."""

from memguard.transformers.callback import MemGuard

__all__ = ["MemGuard"]
