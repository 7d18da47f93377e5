"""Watching a plain training loop: PyTorch, Fabric, TensorFlow or JAX."""

from memguard.loop.block import Watch, watch

__all__ = ["Watch", "watch"]
