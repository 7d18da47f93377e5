"""Which addresses belong to spill files, so that no walk or spill takes them for memory."""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache

DISK = "disk"

_ends: dict[int, int] = {}  # by start


def register(start: int, length: int) -> None:
    _ends[start] = start + length
    _bounds.cache_clear()


def forget(start: int) -> None:
    del _ends[start]
    _bounds.cache_clear()


def count() -> int:
    return len(_ends)


def is_mapped(address: int) -> bool:
    return bool(_ends) and bisect_right(_bounds(), address) % 2 == 1


@lru_cache(maxsize=1)
def _bounds() -> list[int]:
    return [bound for span in sorted(_ends.copy().items()) for bound in span]
