"""Opt-in remedies, one file each."""
