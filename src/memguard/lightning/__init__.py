"""The callback for ``lightning.pytorch`` and ``pytorch_lightning``."""

from memguard.lightning import packages  # noqa: F401  (first, since it says what to install)
from memguard.lightning.callback import MemGuard

__all__ = ["MemGuard"]
