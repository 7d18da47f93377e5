"""Which addresses belong to spill files, so that a walk does not count them as memory."""

from __future__ import annotations

import weakref

DISK = "disk"

_ranges: dict[int, int] = {}


def register(mapping: object, start: int, length: int) -> None:
    """Count ``length`` bytes from ``start`` as being on disk for as long as ``mapping`` lives."""
    _ranges[start] = start + length
    weakref.finalize(mapping, _ranges.pop, start, None)


def is_mapped(address: int) -> bool:
    return bool(_ranges) and any(start <= address < end for start, end in _ranges.copy().items())
