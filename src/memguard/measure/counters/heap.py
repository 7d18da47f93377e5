"""malloc's bytes in use, corrected for what its counters get wrong."""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import cache

import psutil

from memguard.measure.counters.kernel import process_counters
from memguard.measure.counters.pools import Pools
from memguard.records.units import MIB

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_WRAP = 1 << 32
_SIGN_EXTENDED = 1 << 62


class Heap:
    def __init__(self) -> None:
        _mallinfo2()  # now: under a memray tracker, opening libc patches every library anew
        self.free = 0  # what it has from the system and does not use. Only glibc says
        self._pools = Pools()
        self._wraps = _has_narrow_counters()
        self._beyond_heap: int | None = None  # the rest of the process's data, at the last reading

    def in_use(self) -> int:
        counted, self.free = _counted()
        self._wraps = self._wraps or not 0 <= counted < _SIGN_EXTENDED
        return self._pools.correct(self._unwrapped(counted) if self._wraps else counted)

    def _unwrapped(self, counted: int) -> int:
        """Before 2.33 glibc counts in 32 bits. The kernel's count says how often that wrapped."""
        data, resident = process_counters("VmData", "RssAnon") or (0, 0)
        expected = resident if self._beyond_heap is None else data - self._beyond_heap
        counted %= _WRAP
        counted += _WRAP * max(0, round((expected - counted) / _WRAP))
        self._beyond_heap = data - counted
        return counted


@cache
def heap_is_counted() -> bool:
    """Whether malloc's counters follow allocations. Under jemalloc or musl they do not.

    On Windows psutil walks the heap without its lock, which is unsafe beside any other thread.
    """
    if not hasattr(psutil, "heap_info") or sys.platform == "win32":
        return False
    for _ in range(3):  # another thread may free memory meanwhile
        before, _ = _counted()
        probe = bytes(8 * MIB)
        if len(probe) // 2 <= (_counted()[0] - before) % _WRAP < _WRAP // 2:
            return True
        del probe
    return False


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


@cache
def _mallinfo2() -> Callable[[], _MallocInfo] | None:
    function = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = _MallocInfo
    return function


def _counted() -> tuple[int, int]:
    """Bytes in use, and free ones. psutil gives only the first."""
    if mallinfo2 := _mallinfo2():
        info = mallinfo2()
        return int(info.uordblks + info.hblkhd), int(info.fordblks)
    heap = psutil.heap_info()
    return int(heap.heap_used + heap.mmap_used), 0


@cache
def _has_narrow_counters() -> bool:
    is_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
    return is_glibc and not hasattr(ctypes.CDLL(None), "mallinfo2")
