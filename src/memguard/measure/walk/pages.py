"""How much of a large block has yet to be written to. Only then does a limit count its pages."""

from __future__ import annotations

import ctypes
import mmap
import sys

from memguard.records.units import GIB, MIB

_SMALLEST_BLOCK = 4 * MIB
_MOST_BYTES = 32 * GIB  # for one walk, at about a millisecond for each GiB
_mincore = ctypes.PyDLL(None).mincore if sys.platform == "linux" else None


class Pages:
    def __init__(self) -> None:
        self._left = _MOST_BYTES

    def unwritten(self, address: int, size: int) -> int:
        """0 also where the system does not say."""
        if _mincore is None or not _SMALLEST_BLOCK <= size <= self._left:
            return 0
        self._left -= size
        start, length = address - address % mmap.PAGESIZE, size - size % mmap.PAGESIZE
        flags = ctypes.create_string_buffer(length // mmap.PAGESIZE)
        has_failed = _mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), flags)
        return 0 if has_failed else flags.raw.count(0) * mmap.PAGESIZE
