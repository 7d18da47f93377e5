"""The callback for Keras 3, on any backend, and for ``tf.keras``."""

from memguard.keras.callback import MemGuard

__all__ = ["MemGuard"]
