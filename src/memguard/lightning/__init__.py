"""The callback for ``lightning.pytorch`` and ``pytorch_lightning``."""

from memguard.lightning.callback import MemGuard

__all__ = ["MemGuard"]
