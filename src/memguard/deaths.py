"""Telling the errors of a run that is out of memory from all others."""

from __future__ import annotations


def is_out_of_memory(error: BaseException) -> bool:
    """Each library has its own exception for it, and some only say so in words."""
    if isinstance(error, MemoryError):
        return True
    if type(error).__name__ in ("OutOfMemoryError", "ResourceExhaustedError"):
        return True
    words = " ".join(part.lower() for part in error.args if type(part) is str)
    signs = (
        "out of memory",
        "t allocate memory",
        "not enough memory",
        "resource_exhausted",
        "bad_alloc",
    )
    return isinstance(error, RuntimeError) and any(sign in words for sign in signs)
