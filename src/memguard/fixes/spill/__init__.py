"""Moving a holder's CPU tensors and arrays to memory-mapped files, with every value kept."""

from memguard.fixes.spill.spiller import Spiller

__all__ = ["Spiller"]
