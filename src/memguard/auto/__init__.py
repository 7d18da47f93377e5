"""Guarding a PyTorch loop that knows nothing of memguard. Used only below ``memguard run``."""
