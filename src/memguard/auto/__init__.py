"""Guarding a program that knows nothing of memguard. Used only below ``memguard run``."""
