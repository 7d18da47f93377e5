"""Nameless files, written once and then mapped copy-on-write.

``mmap.mmap`` would keep a descriptor open for each, so the C library is called directly. A
segment is never closed by hand: every value in it keeps ``Segment.memory`` alive, and the
mapping and the disk space go when the last of them does.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
import shutil
import sys
import tempfile
import weakref
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from memguard.interpreter.atomic import Check, expect
from memguard.records.units import GIB, KIB, MIB, format_bytes
from memguard.runtimes import mapped

SEGMENT_BYTES = 64 * MIB
# A quarter of Linux's default vm.max_map_count.
MOST_SEGMENTS = 16_384
# The user's next checkpoint needs the disk more than a spill does.
DISK_RESERVE = GIB

_FREELY_MADE_SEGMENTS = 1024
_ALIGNMENT = 64
_MADV_PAGEOUT = 21
_MAP_FAILED = ctypes.c_void_p(-1).value
_PYBUF_READ = 0x100

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Segment:
    """A copy on disk of some ``(address, size)`` spans of memory, one at each of ``offsets``."""

    def __init__(self, folder: Path, spans: Sequence[tuple[int, int]]) -> None:
        self.offsets: list[int] = []
        self._size = 0
        for address, size in spans:
            # Vectorised kernels round differently when the alignment changes.
            self.offsets.append(self._size + (address - self._size) % _ALIGNMENT)
            self._size = self.offsets[-1] + size
        _require_room(folder, self._size)
        with tempfile.TemporaryFile(dir=folder, prefix="memguard-", buffering=0) as file:
            for (address, size), offset in zip(spans, self.offsets, strict=True):
                _write(file.fileno(), _view_of(address, size, _PYBUF_READ), offset)
            # A write error that surfaced later would lose the only copy.
            os.fsync(file.fileno())
            self.memory = _map(file.fileno(), self._size)
        self.start = ctypes.addressof(self.memory)

    def expect_copy(self, offset: int, address: int, size: int) -> Check:
        return expect(0, size, partial(_libc().memcmp, self.start + offset, address))

    def page_out(self) -> None:
        """Ask the kernel to reclaim the pages now. Unlike MADV_DONTNEED, this keeps edits."""
        if sys.platform == "linux":
            _libc().madvise(self.start, self._size, _MADV_PAGEOUT)


def smallest_worthwhile() -> int:
    """The bytes that justify one more segment. It rises, so that a long run has maps left."""
    return max(0, mapped.count() - _FREELY_MADE_SEGMENTS) * 4 * KIB


def _require_room(folder: Path, size: int) -> None:
    if mapped.count() >= MOST_SEGMENTS:
        raise OSError(errno.ENOMEM, f"{mapped.count():,} spill files are already mapped")
    if shutil.disk_usage(folder).free < size + DISK_RESERVE:
        raise OSError(errno.ENOSPC, f"under {format_bytes(DISK_RESERVE)} of disk would be left")


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data.nbytes:
        written = os.pwrite(descriptor, data, offset)
        if not written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        data, offset = data[written:], offset + written


def _map(descriptor: int, size: int) -> ctypes.Array[ctypes.c_ubyte]:
    # Private, or a forked worker's edits would reach its parent.
    flags = mmap.MAP_PRIVATE | _no_reserve_flag()
    start = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if start == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    memory = (ctypes.c_ubyte * size).from_address(start)
    mapped.register(start, size)
    # The user's own exit handlers may still read the values.
    weakref.finalize(memory, _unmap, start, size).atexit = False
    return memory


def _unmap(start: int, size: int) -> None:
    mapped.forget(start)
    _libc().munmap(start, size)


@cache
def _no_reserve_flag() -> int:
    """Python names MAP_NORESERVE only from 3.13, and its value depends on the processor."""
    known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return getattr(mmap, "MAP_NORESERVE", 0x4000 if known else 0)


@cache
def _libc() -> Any:
    """The C library, called with the GIL held, as ``atomic.commit`` needs."""
    libc = ctypes.PyDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, integer]
    libc.memcmp.argtypes = [pointer, pointer, size]
    return libc
