"""Giving the allocators' free memory back to the system."""

from __future__ import annotations

import psutil

from memguard import runtimes
from memguard.fixes.base import Attempt
from memguard.measure.counters.heap import heap_is_counted
from memguard.records import HOST


def trim_heap() -> None:
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def can_trim(device: str) -> bool:
    return device != HOST or (hasattr(psutil, "heap_trim") and heap_is_counted())


def trim() -> Attempt:
    trim_heap()
    for runtime in runtimes.loaded():
        runtime.release_cache()
    return Attempt(True, "gave free heap pages and cached device blocks back")
