"""Watching a plain training loop: PyTorch, Fabric, TensorFlow or JAX."""
