"""A ``memory_limit`` for tests."""

import mmap
import os

import psutil

from memguard.measure.counters.process import anonymous_rss


def limit_above_now(room):
    return anonymous_rss(psutil.Process()) + room


def untouched_by_malloc(size):
    """New resident memory, however much an earlier test has left free in the heap."""
    block = mmap.mmap(-1, size, **{"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {})
    block[:: mmap.PAGESIZE] = bytes([1]) * (size // mmap.PAGESIZE)
    return block
