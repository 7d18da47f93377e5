"""The shared core: records in, findings out. It does no I/O and sees no live object."""
